// The schema editor and its preset menu: the server's tasks, the examples, and the user's schemas.

import { $, dispatchInputEvent } from "./dom.js";
import { examples } from "./examples.js";
import { formatIndented, formatInline, createLeaf, getMember, parseTree, parseUserJson } from "./json.js";
import { loadState, saveState } from "./store.js";

const presets = new Map(); // {schema, task, description, input}, by option value
const saved = loadState("schemas");
const userSchemas = saved?.own ?? [""];

export const getSelectedPreset = () => presets.get($("preset").value);

// Return the body's `schema` or `task` member.
export function getSchemaMember() {
  if (getSelectedPreset().task) return ["task", createLeaf(getSelectedPreset().task)];
  if (!$("schema").value.trim()) throw new Error("Paste a JSON Schema, or choose a task or an example.");
  return ["schema", parseUserJson($("schema").value.trim(), "The schema")];
}

// `json` is the response body of /v1/tasks. Return the selected task's name if the server no longer lists it.
export function updateTasks(json) {
  const tasks = getMember(parseTree(json), "data").members.map(([, node]) => {
    const { id, description } = JSON.parse(formatInline(node));
    return { task: id, description, schema: formatIndented(getMember(node, "schema")) };
  });
  const { task } = getSelectedPreset();
  const isRemoved = task && !tasks.some((listed) => listed.task === task);
  if (isRemoved) saveAsUserSchema();
  renderTaskOptions(tasks);
  if (getSelectedPreset().task) showPreset();
  return isRemoved ? task : null;
}

function renderTaskOptions(tasks) {
  const { value } = $("preset");
  $("tasks").replaceChildren(...tasks.map((task) => createOption(`task:${task.task}`, task.task, task)));
  $("tasks").hidden = !tasks.length;
  $("preset").value = value;
}

function renderUserOptions() {
  const getLabel = (index) => `Your own schema${index ? ` ${index + 1}` : ""}`;
  $("own").replaceChildren(...userSchemas.map((schema, index) => createOption(`own:${index}`, getLabel(index), { schema, index })));
}

function createOption(value, label, preset) {
  presets.set(value, preset);
  return new Option(label, value);
}

// Editing an example or a task creates a new user schema, so it never overwrites an existing one.
function saveAsUserSchema() {
  const emptyIndex = userSchemas.findIndex((schema) => !schema.trim());
  const index = getSelectedPreset().index ?? (emptyIndex < 0 ? userSchemas.length : emptyIndex);
  userSchemas[index] = $("schema").value;
  renderUserOptions();
  $("preset").value = `own:${index}`;
  renderPresetInfo();
}

function showPreset() {
  $("schema").value = getSelectedPreset().schema || $("schema").value; // an empty user schema inherits the displayed one
  renderPresetInfo();
}

function renderPresetInfo() {
  const { task, description } = getSelectedPreset();
  $("about").textContent = description ?? "";
  $("about").hidden = !description;
  $("read-only").hidden = !task;
  $("read-only").classList.remove("refused");
  $("schema").readOnly = Boolean(task);
  saveState("schemas", { own: userSchemas, value: $("preset").value, shown: $("schema").value, task, description });
}

function flagReadOnlyEdit({ type, key = "", ctrlKey, metaKey }) {
  const isEdit = type === "paste" || (/^(.|Backspace|Delete|Enter)$/u.test(key) && !ctrlKey && !metaKey);
  if (isEdit && $("schema").readOnly) $("read-only").classList.add("refused");
}

for (const [name, { schema, input }] of Object.entries(examples)) {
  $("examples").append(createOption(`example:${name}`, name, { schema: formatIndented(parseTree(JSON.stringify(schema))), input }));
}
renderUserOptions();
// Keep the saved task selected until /v1/tasks responds, since that request may be slow or fail.
if (saved?.task) renderTaskOptions([{ task: saved.task, description: saved.description, schema: saved.shown }]);
$("preset").value = presets.has(saved?.value) ? saved.value : $("examples").firstChild.value;
$("schema").value = saved?.shown ?? "";
showPreset();

$("preset").addEventListener("input", showPreset);
$("schema").addEventListener("input", saveAsUserSchema);
for (const type of ["paste", "keydown"]) $("schema").addEventListener(type, flagReadOnlyEdit);
$("edit-copy").addEventListener("click", () => {
  dispatchInputEvent($("schema"));
  $("schema").focus();
});
