// Renders a JSON value, one line per leaf, with its intervention tags and confidence.

import { $, createElement, setChildren } from "./dom.js";
import { getClosingBracket, toJsonLiteral } from "./json.js";

export function renderValue(value, { confidence = {}, spans = {} } = {}, notes = []) {
  const notesByPointer = Map.groupBy(notes, ({ pointer }) => pointer);
  const rows = [];
  for (const { depth, parts, pointer } of iterateLines(value, "", 0, [], "")) {
    const row = createElement("div", "line", createElement("span", "", ...parts));
    rows.push(row);
    row.style.setProperty("--depth", depth);
    if (pointer === undefined) continue;
    row.dataset.pointer = pointer;
    const rowNotes = notesByPointer.get(pointer) ?? [];
    const badges = [...new Map(rowNotes.map((note) => [note.tag, note])).values()].map(createTag);
    if (Object.hasOwn(confidence, pointer) && !rowNotes.some(({ loss }) => loss)) badges.push(createConfidenceBar(confidence[pointer]));
    if (badges.length) row.append(createElement("span", "badges", ...badges));
    if (Object.hasOwn(spans, pointer)) {
      row.classList.add("has-span");
      row.tabIndex = 0;
    }
  }
  setChildren($("value"), rows);
}

function* iterateLines(node, pointer, depth, label, comma) {
  if (!node.members?.length) {
    const text = node.text ?? node.open + getClosingBracket(node);
    yield { depth, pointer, parts: [...label, createElement("span", text[0] === '"' ? "string" : "scalar", text), comma] };
    return;
  }
  yield { depth, pointer, parts: [...label, node.open] };
  for (const [index, [key, child]] of node.members.entries()) {
    const token = String(key).replaceAll("~", "~0").replaceAll("/", "~1");
    const name = node.open === "{" ? [createElement("span", "key", toJsonLiteral(key)), ": "] : [];
    yield* iterateLines(child, `${pointer}/${token}`, depth + 1, name, index + 1 < node.members.length ? "," : "");
  }
  yield { depth, parts: [getClosingBracket(node), comma] };
}

const createTag = (note) => Object.assign(createElement("span", note.loss ? "tag loss" : "tag", note.tag), { title: `This ${note.message}` });

function createConfidenceBar(probability) {
  const percent = `${Math.floor(probability * 100)}%`;
  const level = probability < 0.4 ? "low" : probability < 0.75 ? "fair" : "high";
  const bar = createElement("span", `confidence-bar ${level}`, createElement("span", "", probability < 0.01 ? "<1%" : percent));
  bar.style.setProperty("--fill", percent);
  bar.title = `The model gave this a probability of ${probability.toPrecision(3)}. It can be sure and wrong.`;
  return bar;
}
