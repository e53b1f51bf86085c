// Describes a response's interventions to the user. A note is {pointer, tag, message, loss}.

import { toJsonLiteral } from "./json.js";
import { findKeywordValues, resolvePointer } from "./keywords.js";

const MAX_SENTENCE_CHARS = 200; // the server may truncate this far before maxLength, or at half of it

// [tag, is lossy, message formatter] by intervention kind. `original` is the model's original value, quoted.
const KINDS = {
  respelt: ["respelt", false, (original) => `is ${original}, respelt to fit the schema and the text.`],
  quote_escaped: ["quote kept", false, () => "holds a quotation mark that would have ended it early."],
  deduplicated: ["repeats dropped", false, () => "had repeated items dropped, since its items must be unique."],
  repaired: ["repaired", false, () => "had its JSON syntax mended. No value was changed."],
  reasoning_cut: ["reasoning cut", false, () => "was begun when the model's budget for reasoning ran out."],
  nulled: ["left empty", true, (original) => `is null, because the schema does not allow ${original}. Or the text gives only part of it.`],
  overridden: ["forced", true, (original) => `was forced to fit the schema, in place of ${original}. It may be false.`],
  dropped: ["item dropped", true, (original) => `leaves out ${original}, which the model judged to be of another kind.`],
  ambiguous: ["ambiguous", true, (original, alternatives) => `may also be read as ${alternatives.join(" or ")}.`],
  ungrounded: ["not in the text", true, () => "is not a number or date that the text states. It may be made up."],
  span_restarted: ["second choice", true, (original) => `is the model's second choice, as the text lacks ${original}.`],
};

export function buildNotes(reply, request) {
  const notes = [
    ...reply.interventions.map((intervention) => ({ pointer: intervention.pointer, ...describeIntervention(intervention, reply, request) })),
    ...Object.entries(reply.disagreements ?? {}).map(describeDisagreement),
  ];
  if (request.unreadPages.length) {
    notes.push({ loss: true, message: `Pages that are scans were not read: ${request.unreadPages.join(", ")}.` });
  }
  if (reply.needs_review && !notes.some(({ loss }) => loss)) {
    notes.push({ loss: true, message: "The model was less sure of a value than this task's min_confidence allows." });
  }
  return [...new Map(notes.map((note) => [`${note.pointer} ${note.message}`, note])).values()];
}

function describeIntervention({ kind, pointer, wanted: original, alternatives = ["something else"] }, reply, request) {
  if (kind === "shortened") return { loss: true, ...describeTruncation(pointer, resolvePointer(reply.data, pointer), request) };
  const [tag, loss, formatMessage] = KINDS[kind] ?? [kind, Boolean(reply.needs_review), () => `was changed: ${kind}.`];
  return { tag, loss, message: formatMessage(original === undefined ? "what the model wanted" : `“${original}”`, alternatives) };
}

// The server reports "shortened" for three causes, which are distinguished by the value and its schema.
function describeTruncation(pointer, value, request) {
  const getKeywordValues = (keyword) => findKeywordValues(JSON.parse(request.schema), pointer, keyword);
  const { on_limit, task } = JSON.parse(request.body);
  const tokenLimitClause = on_limit ? ", or the token limit" : "";
  if (Array.isArray(value) && getKeywordValues("maxItems").includes(value.length)) {
    return { tag: "shortened", message: `stops at its maxItems of ${value.length}. There was more to list.` };
  }
  const length = typeof value === "string" ? Array.from(value).length : 0;
  const maxLength = getKeywordValues("maxLength").find((limit) => length >= limit - Math.min(limit >> 1, MAX_SENTENCE_CHARS) && length <= limit);
  if (maxLength) return { tag: "shortened", message: `was cut to fit its maxLength of ${maxLength}${tokenLimitClause}.` };
  if (!on_limit && !task) return { tag: "shortened", message: "was cut to fit its schema." };
  const isFreeText = length > 1 && !["enum", "const", "format"].some((keyword) => getKeywordValues(keyword).length);
  if (isFreeText || (value && typeof value === "object" && Object.keys(value).length)) {
    return { tag: "cut short", message: "was ended early, to fit the token limit." };
  }
  return { tag: "placeholder", message: "is a placeholder, not an answer: the token limit was reached first." };
}

function describeDisagreement([pointer, [kept, ...others]]) {
  const otherValues = others.map(({ value }) => toJsonLiteral(value)).join(", ");
  const message = `differs between the parts of this long text. ${toJsonLiteral(kept.value)} was kept, and not ${otherValues}.`;
  return { pointer, tag: "parts disagree", loss: true, message };
}
