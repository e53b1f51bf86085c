// The API key dialog. A key is stored only after the server has accepted it.

import { $ } from "./dom.js";
import * as server from "./server.js";

export const isAuthError = (error) => error.body?.code === "invalid_api_key";
export const isOpen = () => $("key-dialog").open;

export function openDialog() {
  $("change-key").hidden = false;
  $("key").value = $("key-problem").textContent = "";
  if (!isOpen()) $("key-dialog").showModal();
}

export function onAccepted(listener) {
  $("key-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const key = $("key").value.trim();
    try {
      await server.sendRequest("/v1/models", { key });
    } catch (error) {
      $("key-problem").textContent = isAuthError(error) ? "The server refused that key." : error.message;
      return $("key").select();
    }
    server.savedKey.set(key);
    $("key").value = "";
    $("key-dialog").close();
    listener();
  });
}

$("change-key").hidden = !server.savedKey.get();
$("change-key").addEventListener("click", openDialog);
$("key-cancel").addEventListener("click", () => $("key-dialog").close());
