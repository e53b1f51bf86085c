// The response panel's tabs, and the button that copies the visible one.

import { $, initTabs } from "./dom.js";
import * as reply from "./reply.js";
import * as request from "./request.js";
import * as server from "./server.js";
import * as snippets from "./snippets.js";

const SNIPPET_BUILDERS = { curl: snippets.buildCurlSnippet, python: snippets.buildPythonSnippet };
let activeView;

const getVisibleText = () => (activeView === "value" ? reply.getText() : $(activeView).textContent);

export const selectView = initTabs($("tabs"), (name) => {
  activeView = name;
  refreshView();
});

export function refreshView() {
  if (activeView in SNIPPET_BUILDERS) $(activeView).textContent = buildSnippet();
  $("copy").disabled = activeView === "value" ? reply.isEmpty() : !$(activeView).textContent;
}

function buildSnippet() {
  try {
    return SNIPPET_BUILDERS[activeView](server.baseUrl, request.getBodyMembers(), Boolean(server.savedKey.get()));
  } catch (error) {
    return `# ${error.message.replace(/\s+/g, " ")}`;
  }
}

async function copyVisibleText() {
  let label = "Copied";
  try {
    await navigator.clipboard.writeText(getVisibleText());
  } catch {
    // The Clipboard API is unavailable on a page served over plain HTTP.
    getSelection().selectAllChildren(activeView === "value" && !$("error").hidden ? $("error") : $(activeView));
    label = "Selected";
  }
  $("copy").textContent = label;
  setTimeout(() => ($("copy").textContent = "Copy"), 1200);
}

$("copy").addEventListener("click", copyVisibleText);
