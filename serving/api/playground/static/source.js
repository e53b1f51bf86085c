// Displays the input text, marking the spans that values were copied from.

import { $, createElement, setChildren } from "./dom.js";
import { formatInline } from "./json.js";

const CONTEXT_CHARS = 160; // kept on each side of a span when a long unmarked segment is elided

// `input` is the body's `input` node. For named fields, span offsets index the values joined with line feeds.
export function renderSpans(input, { spans = {}, pages = {} }) {
  const getText = (node) => (node.text?.[0] === '"' ? JSON.parse(node.text) : formatInline(node));
  const source = input.open ? input.members.map(([, value]) => getText(value)).join("\n") : getText(input);
  const characters = Array.from(source); // the server counts code points, and JavaScript UTF-16 units
  const spanEntries = Object.entries(spans);
  // Spans may overlap, so the text is split at every boundary, and each segment lists the pointers that cover it.
  const boundaries = [...new Set([0, characters.length, ...Object.values(spans).flat()])].sort((a, b) => a - b);
  const segments = boundaries.slice(1).flatMap((stop, index) => {
    const start = boundaries[index];
    const sliceText = (from, to) => characters.slice(from, to).join("").replaceAll("\f", "\n");
    const pointers = spanEntries.filter(([, [from, to]]) => from <= start && stop <= to).map(([pointer]) => pointer);
    const title = pointers.map((pointer) => pointer + (pages[pointer] ? `, on page ${pages[pointer]}` : "")).join("\n");
    if (pointers.length) return Object.assign(createElement("mark", "", sliceText(start, stop)), { pointers, title });
    if (stop - start < 4 * CONTEXT_CHARS) return sliceText(start, stop);
    const after = start ? sliceText(start, start + CONTEXT_CHARS) : "";
    return [after, createElement("span", "gap", "⋯"), stop < characters.length ? sliceText(stop - CONTEXT_CHARS, stop) : ""];
  });
  setChildren($("source"), segments);
  $("source-section").hidden = !spanEntries.length;
}

// Hovering over or focusing a value highlights its span, and vice versa.
function highlightSpans({ target }) {
  const getPointers = (node) => node?.pointers ?? (node ? [node.dataset.pointer] : []);
  const activePointers = getPointers(target.closest("mark, .has-span"));
  for (const node of $("value-panel").querySelectorAll("mark, .has-span")) {
    node.classList.toggle("highlighted", getPointers(node).some((pointer) => activePointers.includes(pointer)));
  }
}

for (const type of ["pointerover", "pointerleave", "focusin"]) $("value-panel").addEventListener(type, highlightSpans);
