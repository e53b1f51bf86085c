// Renders an error with the labels of the page's controls in place of API parameter names, and a retry button.

import { createElement } from "./dom.js";
import { toJsonLiteral } from "./json.js";
import { findKeywordValues } from "./keywords.js";

const TITLES = {
  value_conflict: "The text conflicts with the schema",
  output_limit: "The value is unfinished",
  validation_failed: "No attempt gave a valid value",
  unsupported_schema: "The schema cannot be used",
  context_length_exceeded: "The text is too long for the model",
  invalid_api_key: "This server needs an API key",
  overloaded: "The server is busy",
};
const ON_LIMIT_HINT = ', or set on_limit to "close"';

// `retryWithOption` is called with the id of the checkbox to enable for the retry.
export function renderError(error, request, retryWithOption) {
  const body = error.body ?? {};
  const createRetryButton = (label, checkboxId) =>
    Object.assign(createElement("button", "", label), { onclick: () => retryWithOption(checkboxId) });
  const title = createElement("strong", "", TITLES[body.code] ?? "That did not work");
  const heading = createElement("div", "row", title, ...(body.code ? [createElement("code", "hint", body.code)] : []));
  if (body.code === "value_conflict") {
    return [heading, ...renderConflict(body, request), createRetryButton("Force to fit", "force")];
  }
  const canTruncate = error.message.endsWith(ON_LIMIT_HINT);
  const message = error.message.replace(ON_LIMIT_HINT, ", or choose “Shorten to fit”.").replace("max_tokens", "Max tokens");
  return [
    heading,
    createElement("p", "", body.code === "invalid_api_key" ? "Enter one with the “API key” button above." : formatSentence(message)),
    ...(canTruncate ? [createRetryButton("Shorten to fit", "close")] : []),
    ...renderAttempts(body),
  ];
}

// A message that starts with a name from the schema keeps its case.
const formatSentence = (message) => message.replace(/^schema: /, "").replace(/^(?=(?:the|no|too|in) )./, (letter) => letter.toUpperCase());

function renderConflict({ text, pointer, keyword }, request) {
  const [limit] = findKeywordValues(JSON.parse(request.schema), pointer, keyword);
  const rule = createElement("code", "", limit === undefined ? keyword : `${toJsonLiteral(keyword)}: ${toJsonLiteral(limit)}`);
  return [
    createElement("p", "", `The text gives “${text}” for `, createElement("code", "", pointer || "the value"), ", but ", rule, " forbids it."),
    createElement("p", "", "Any value that fits would be false. Widen the schema or allow null there, or force a value anyway."),
  ];
}

function renderAttempts({ text, attempts = text ? [{ text }] : [] }) {
  return attempts.flatMap((attempt, index) => [
    createElement("p", "hint", attempts.length > 1 ? `Attempt ${index + 1}: ${attempt.problems.join("; ")}` : "The model wrote:"),
    createElement("pre", "code", attempt.text),
  ]);
}
