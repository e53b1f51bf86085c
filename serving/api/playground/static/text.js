// The input text area, and document upload by drag and drop or file picker.

import { $, dispatchInputEvent } from "./dom.js";
import { examples } from "./examples.js";
import { createLeaf, parseUserJson } from "./json.js";
import * as schemas from "./schemas.js";
import * as server from "./server.js";
import { loadState, saveState } from "./store.js";

const MAX_FILE_BYTES = 64 * 2 ** 20; // the server rejects larger files in any configuration, so they are not sent
const TOO_LARGE = "is too large to send to this server. Read it with “strictserve extract --file”, or raise limits.body_bytes.";

const saved = loadState("text");
let openedDocument = saved?.opened; // {name, unreadPages, replaced}, until the text is edited
let lastFile = null; // kept to upload it again with another encoding
let uploadController = null;

export const getUnreadPages = () => openedDocument?.unreadPages ?? [];

export function getInputNode() {
  const hasNamedFields = schemas.getSelectedPreset().task && $("fields").checked;
  return hasNamedFields ? parseUserJson($("input").value, "The text") : createLeaf($("input").value);
}

// Reject an empty input, from which a model could only hallucinate a value.
export function validateInput() {
  if ($("input").value.trim()) return true;
  showInputError("Type or paste a text first, or open a document.");
  $("input").focus();
  return false;
}

async function openFile(file, encoding = "utf-8") {
  uploadController?.abort();
  const { signal } = (uploadController = new AbortController());
  lastFile = file;
  showInputError("");
  renderFileStatus(`Reading ${file.name}…`);
  try {
    if (file.size > MAX_FILE_BYTES) throw new Error(`${file.name} ${TOO_LARGE}`);
    const body = JSON.stringify({ name: file.name, data: await readAsBase64(file), encoding });
    const { text, unread_pages } = await (await server.sendRequest("/v1/text", { body, signal })).json();
    $("fields").checked = false;
    setText(text, { name: file.name, unreadPages: unread_pages, replaced: openedDocument?.replaced ?? $("input").value });
  } catch (error) {
    if (signal.aborted) return;
    renderFileStatus();
    if (error.body?.param === "encoding") showInputError(`${file.name} is not ${encoding.toUpperCase()} text.`, true);
    else showInputError(error.body?.code === "too_large" ? `${file.name} ${TOO_LARGE}` : error.message);
  }
}

function readAsBase64(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split("base64,")[1] ?? "");
    reader.onerror = () => reject(new Error(`${file.name} cannot be opened. Choose one file, not a folder.`));
    reader.readAsDataURL(file);
  });
}

function setText(text, sourceDocument) {
  $("input").value = text;
  saveText(sourceDocument);
  dispatchInputEvent($("request"));
}

function saveText(sourceDocument) {
  uploadController?.abort();
  openedDocument = sourceDocument;
  saveState("text", { text: $("input").value, opened: openedDocument });
  showInputError("");
  renderFileStatus();
}

function renderFileStatus(progressMessage) {
  const unread = getUnreadPages().length ? ` Pages that are scans were not read: ${getUnreadPages().join(", ")}.` : "";
  $("file-name").textContent = progressMessage ?? (openedDocument ? `This is the text of ${openedDocument.name}.${unread}` : "");
  $("file-note").hidden = !progressMessage && !openedDocument;
  $("close-file").hidden = Boolean(progressMessage);
}

function showInputError(message, isEncodingError = false) {
  $("input-problem").textContent = message;
  $("encoding").hidden = !isEncodingError;
  $("encoding").value = "";
}

// Fill in the preset's example input, without overwriting the user's own text.
function applyPresetInput() {
  const { value } = $("input");
  const isEmptyOrExample = !value || Object.values(examples).some((example) => example.input === value);
  if (isEmptyOrExample && schemas.getSelectedPreset().index === undefined) setText(schemas.getSelectedPreset().input ?? "");
}

function handleDrag(event) {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault(); // otherwise the browser navigates to the file
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type !== "drop") return;
  const { files } = event.dataTransfer;
  if (files.length === 1) openFile(files[0]);
  else showInputError("Drop one file at a time. For a folder of them, use “strictserve batch”.");
}

$("input").value = saved?.text ?? schemas.getSelectedPreset().input ?? "";
renderFileStatus();

$("input").addEventListener("input", () => saveText());
$("preset").addEventListener("input", applyPresetInput);
$("pick").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", () => {
  if ($("file").files.length) openFile($("file").files[0]);
  $("file").value = ""; // so that the same file can be picked again
});
$("encoding").addEventListener("change", () => openFile(lastFile, $("encoding").value));
$("close-file").addEventListener("click", () => setText(openedDocument.replaced));
for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, handleDrag);
