// The Value tab and the status line: partial values while streaming, then the result with its metadata.

import { $, createElement, setChildren } from "./dom.js";
import * as errors from "./errors.js";
import { formatIndented, getMember, parseTree } from "./json.js";
import { buildNotes } from "./notes.js";
import * as source from "./source.js";
import { loadState, saveState } from "./store.js";
import * as value from "./value.js";

let request = null; // the snapshot of the request whose response is displayed
let displayedValue = null; // partial or complete
let status = { state: "", message: "", details: [] };
let isStale = false;
let animationFrame = 0;

export const isEmpty = () => !displayedValue && $("error").hidden;
export const getText = () => (displayedValue ? formatIndented(displayedValue) : $("error").innerText);

export function resetView() {
  request = null;
  isStale = false;
  saveState("reply", null);
  clearValue();
  for (const id of ["error", "reasoning-section", "source-section", "notes-section"]) $(id).hidden = true;
  for (const id of ["reasoning", "notes"]) $(id).replaceChildren();
  $("welcome").hidden = false;
  setStatus("", "");
}

export function startRequest(snapshot) {
  resetView();
  request = snapshot;
  $("welcome").hidden = true;
  setStatus("busy", "Reading the text…", JSON.parse(request.body).split ? ["a long text can take minutes"] : []);
}

// Handlers by server-sent event name. Each receives the event's JSON text.
export const eventHandlers = {
  partial(json) {
    displayedValue = getMember(parseTree(json), "data");
    cancelAnimationFrame(animationFrame);
    animationFrame = requestAnimationFrame(() => value.renderValue(displayedValue));
    setStatus("busy", "Writing…");
  },

  reasoning(json) {
    $("reasoning-section").hidden = false;
    $("reasoning").append(JSON.parse(json).text);
    setStatus("busy", "Thinking…");
  },

  retry(json) {
    clearValue();
    appendNote({ message: `The model was asked again: ${JSON.parse(json).problems.join("; ")}` });
  },

  result(json, seconds) {
    const reply = JSON.parse(json);
    const notes = buildNotes(reply, request);
    clearValue();
    displayedValue = getMember(parseTree(json), "data");
    value.renderValue(displayedValue, reply, notes);
    source.renderSpans(getMember(parseTree(request.body), "input"), reply);
    notes.forEach(appendNote);
    $("reasoning").textContent = reply.reasoning ?? "";
    $("reasoning-section").hidden = !reply.reasoning;
    const needsReview = reply.needs_review || notes.some(({ loss }) => loss);
    setStatus(needsReview ? "needs-review" : "valid", needsReview ? "Valid, but needs review" : "✓ Valid", formatStats(reply, seconds));
    saveState("reply", { asked: request, json, seconds });
  },
};

// Clear the partial value, so that it is not mistaken for the result.
export function showError(error, retryWithOption) {
  clearValue();
  setChildren($("error"), errors.renderError(error, request, retryWithOption));
  $("error").hidden = false;
  setStatus("failed", "No value");
}

export function showStopped() {
  setStatus("needs-review", "Stopped", ["the value is unfinished, and has not been validated"]);
}

// A response is stale while the form's request body differs from the one that produced it.
export function updateStaleness(getSnapshot) {
  isStale = request !== null && getSnapshot().body !== request.body;
  renderStatus();
}

function clearValue() {
  cancelAnimationFrame(animationFrame);
  displayedValue = null;
  $("value").replaceChildren();
}

function appendNote({ pointer, message, loss }) {
  const subject = pointer === undefined ? [] : [pointer ? createElement("code", "", pointer) : "The value", " "];
  $("notes-section").hidden = false;
  $("notes").append(createElement("li", loss ? "loss" : "", ...subject, message));
}

function formatStats({ usage, attempts, model, backend }, seconds) {
  const cached = usage.cached_tokens ? ` (${usage.cached_tokens} cached)` : "";
  return [
    `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`,
    `${usage.prompt_tokens} tokens in${cached}, ${usage.completion_tokens} out`,
    ...(attempts > 1 ? [`${attempts} attempts`] : []),
    `${model} on ${backend}`,
  ];
}

function setStatus(state, message, details = []) {
  status = { state, message, details };
  renderStatus();
}

function renderStatus() {
  const showsStale = isStale && status.state !== "busy";
  const { state, message, details } = showsStale ? { state: "stale", message: "Old reply", details: ["the request has changed since"] } : status;
  $("status-label").className = state;
  if ($("status-label").textContent !== message) $("status-label").textContent = message; // a screen reader announces each change
  $("status-details").textContent = details.join("  ·  ");
  $("value-panel").classList.toggle("stale", showsStale);
}

const saved = loadState("reply");
if (saved) {
  startRequest(saved.asked);
  eventHandlers.result(saved.json, saved.seconds);
}
