// Builds the request body from the schema, the input text and the settings.

import { $ } from "./dom.js";
import { formatInline, createLeaf, createObject } from "./json.js";
import * as schemas from "./schemas.js";
import { loadState, saveState } from "./store.js";
import * as text from "./text.js";

const SPLIT_THRESHOLD_CHARS = 1000; // the server still does not split a longer text that fits the model's context
const PERSISTED_CONTROL_IDS = ["model", "temperature", "max-tokens", "fields", "close", "force", "confidence"];

const getValueProperty = (id) => ($(id).type === "checkbox" ? "checked" : "value");

// Return the body's members: the schema or the task, the input, then the settings that are set.
export function getBodyMembers() {
  const input = text.getInputNode();
  const settings = {
    model: $("model").value || undefined,
    temperature: $("temperature").valueAsNumber,
    max_tokens: $("max-tokens").valueAsNumber,
    on_limit: $("close").checked ? "close" : undefined,
    on_conflict: $("force").checked ? "force" : undefined,
    confidence: $("confidence").checked || undefined,
    split: (!input.open && $("input").value.length > SPLIT_THRESHOLD_CHARS) || undefined,
  };
  const definedSettings = Object.entries(settings).filter(([, value]) => value !== undefined && !Number.isNaN(value));
  return [schemas.getSchemaMember(), ["input", input], ...definedSettings.map(([name, value]) => [name, createLeaf(value)])];
}

// Capture the state needed to explain the response later. If the form is invalid, `body` holds the error message.
export function takeSnapshot() {
  const context = { schema: $("schema").value.trim(), unreadPages: text.getUnreadPages() };
  try {
    return { ...context, body: formatInline(createObject(getBodyMembers())) };
  } catch (error) {
    return { ...context, body: JSON.stringify({ error: error.message }) };
  }
}

export function setModelOptions(models) {
  const { value } = $("model");
  // With no model named, a task uses its own.
  const options = models.length > 1 ? models.map(({ id }) => new Option(id, id)) : [];
  $("model").replaceChildren(new Option(options.length ? "Default model" : models[0].id, ""), ...options);
  $("model").value = options.some((option) => option.value === value) ? value : "";
}

export function saveSettings() {
  $("fields-choice").hidden = !schemas.getSelectedPreset().task;
  saveState("settings", Object.fromEntries(PERSISTED_CONTROL_IDS.map((id) => [id, $(id)[getValueProperty(id)]])));
}

const saved = loadState("settings") ?? {};
if (saved.model) $("model").append(new Option(saved.model, saved.model));
for (const id of PERSISTED_CONTROL_IDS) if (id in saved) $(id)[getValueProperty(id)] = saved[id];
