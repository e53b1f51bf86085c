// Compiles the schema as it is typed, for the Grammar tab and the schema diagnostics.

import { $, createElement, setChildren } from "./dom.js";
import { formatInline, createObject } from "./json.js";
import * as schemas from "./schemas.js";
import * as server from "./server.js";
import * as views from "./views.js";

const DEBOUNCE_MS = 400;

let compileController = null;
let debounceTimer = 0;

export async function compileSchema() {
  clearTimeout(debounceTimer);
  compileController?.abort();
  const { signal } = (compileController = new AbortController());
  try {
    const response = await server.sendRequest("/v1/grammar", { body: formatInline(createObject([schemas.getSchemaMember()])), signal });
    renderGrammar(await response.json());
  } catch (error) {
    if (signal.aborted) return;
    $("grammar").textContent = "";
    $("deferred").textContent = error.message;
    showDiagnostic($("schema").value.trim() && !isUnrelatedToSchema(error) ? error.message.replace(/^schema: /, "") : "", true);
  }
  views.refreshView();
}

// An error without `param`, such as a missing API key or an unreachable server, is not caused by the schema.
const isUnrelatedToSchema = (error) => error instanceof server.ServerError && !error.body.param;

function renderGrammar({ gbnf, deferred, warnings }) {
  const deferredKeywords = deferred.map(({ keyword, pointer }) => `${keyword} at ${pointer || "the root"}`);
  setChildren($("grammar"), gbnf.split(/^([\w-]+)(?= ::=)/m).map((text, index) => (index % 2 ? createElement("span", "key", text) : text)));
  $("deferred").textContent = deferredKeywords.length
    ? `This GBNF cannot say these, so they are enforced apart from it: ${deferredKeywords.join(", ")}.`
    : "The model can write only what this GBNF allows.";
  showDiagnostic(warnings.join(" "), false);
}

function showDiagnostic(message, isError) {
  $("schema-problem").textContent = message;
  $("schema-problem").classList.toggle("warning", !isError);
  $("schema").ariaInvalid = isError && Boolean(message);
}

$("preset").addEventListener("change", compileSchema);
$("schema").addEventListener("input", () => {
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(compileSchema, DEBOUNCE_MS);
});
