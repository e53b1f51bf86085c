// Entry point: connects the request form and the response panel to the server.

import { $, dispatchInputEvent } from "./dom.js";
import * as grammar from "./grammar.js";
import { formatInline, createLeaf, createObject } from "./json.js";
import * as key from "./key.js";
import * as reply from "./reply.js";
import * as request from "./request.js";
import * as schemas from "./schemas.js";
import * as server from "./server.js";
import * as text from "./text.js";
import * as views from "./views.js";
import "./theme.js";

const RUN_SHORTCUT = /Mac|iPhone|iPad/.test(navigator.platform) ? "⌘ ↵" : "Ctrl ↵";

let activeController = null; // the AbortController of the request in flight
let showsAuthError = false; // whether the displayed response is an authentication error
let listingFailed = false;

async function runGeneration() {
  if (activeController || !text.validateInput()) return;
  const { signal } = setRunning(new AbortController());
  const startTime = performance.now();
  showsAuthError = false;
  reply.startRequest(request.takeSnapshot());
  views.selectView("value");
  $("reply").scrollIntoView({ block: "nearest" });
  try {
    const body = formatInline(createObject([...request.getBodyMembers(), ["stream", createLeaf(true)]]));
    for await (const [name, json] of server.streamGeneration(body, signal)) {
      reply.eventHandlers[name]?.(json, (performance.now() - startTime) / 1000);
      views.refreshView();
    }
  } catch (error) {
    if (signal.aborted) reply.showStopped();
    else reply.showError(error, retryWithOption);
    if ((showsAuthError = key.isAuthError(error))) key.openDialog();
  } finally {
    setRunning(null);
    refreshPage();
  }
}

function retryWithOption(checkboxId) {
  $(checkboxId).checked = true;
  dispatchInputEvent($(checkboxId));
  $("run").focus({ preventScroll: true });
  $("request").requestSubmit();
}

// While it shows Stop, the button is not a submit button, so implicit submission and form validation ignore it.
function setRunning(controller) {
  $("run").type = controller ? "button" : "submit";
  $("run-label").textContent = controller ? "Stop" : "Generate";
  $("run-keys").textContent = controller ? "Esc" : RUN_SHORTCUT;
  $("stop").hidden = !controller;
  return (activeController = controller);
}

function handleRunClick(event) {
  const isRepeat = event.detail > 1; // the second click of a double click
  if (activeController || isRepeat) event.preventDefault();
  if (!isRepeat) activeController?.abort();
}

function refreshPage() {
  request.saveSettings();
  reply.updateStaleness(request.takeSnapshot);
  views.refreshView();
}

async function loadModelsAndTasks() {
  listingFailed = false;
  try {
    const [models, tasks] = await Promise.all([server.sendRequest("/v1/models"), server.sendRequest("/v1/tasks")]);
    request.setModelOptions((await models.json()).data);
    const removedTask = schemas.updateTasks(await tasks.text());
    showNotice(removedTask && `This server no longer has the task “${removedTask}”. Its schema is kept as your own, without its prompt.`);
  } catch (error) {
    listingFailed = !key.isAuthError(error);
    showNotice(listingFailed ? `The tasks and the models could not be listed. ${error.message}` : "This server needs an API key.", true);
    if (!listingFailed) return key.openDialog();
  }
  refreshPage();
  grammar.compileSchema();
}

function showNotice(message, canRetry = false) {
  $("notice").hidden = !message;
  $("notice-message").textContent = message ?? "";
  $("reconnect").hidden = !canRetry;
}

$("request").addEventListener("submit", (event) => {
  event.preventDefault();
  if (listingFailed) loadModelsAndTasks();
  runGeneration();
});
$("request").addEventListener("input", () => listingFailed && loadModelsAndTasks());
for (const id of ["run", "stop"]) $(id).addEventListener("click", handleRunClick);
$("reconnect").addEventListener("click", loadModelsAndTasks);
document.addEventListener("input", refreshPage);
document.addEventListener("keydown", (event) => {
  if (event.isComposing || key.isOpen()) return; // Enter and Esc belong to the input method, as when typing Chinese
  if (event.key === "Escape") activeController?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    if (!activeController) $("request").requestSubmit();
  }
});
key.onAccepted(() => {
  if (showsAuthError) reply.resetView();
  loadModelsAndTasks();
});

setRunning(null);
refreshPage();
loadModelsAndTasks();
