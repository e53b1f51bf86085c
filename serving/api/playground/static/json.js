// Lossless JSON. `JSON.parse` would round long numbers, and move integer-like keys to the front.

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s{}[\],:"]+/g;
const CLOSING_BRACKETS = { "{": "}", "[": "]" };
const MAX_LINE_WIDTH = 76;

// Parse valid JSON into a tree: {text} for a leaf, and {open, members: [[key, node]]} for an object or an array.
export function parseTree(text) {
  const tokens = text.match(TOKEN);
  let index = 0;
  const parseNode = () => {
    const open = tokens[index++];
    // Strings are re-encoded, which leaves only the escapes that Python and JSON interpret identically.
    if (!CLOSING_BRACKETS[open]) return open[0] === '"' ? createLeaf(JSON.parse(open)) : { text: open };
    const members = [];
    while (tokens[index] !== CLOSING_BRACKETS[open]) {
      const key = open === "{" ? JSON.parse(tokens[(index += 2) - 2]) : members.length;
      members.push([key, parseNode()]);
      if (tokens[index] === ",") index++;
    }
    index++;
    return { open, members };
  };
  return parseNode();
}

// Validate and parse user input. `name` identifies the form field in the error message.
export function parseUserJson(text, name) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON. ${error.message}`);
  }
  return parseTree(text);
}

export const createLeaf = (value) => ({ text: toJsonLiteral(value) });
export const createObject = (members) => ({ open: "{", members });
export const getMember = (node, name) => node.members.find(([key]) => key === name)?.[1];
export const getClosingBracket = (node) => CLOSING_BRACKETS[node.open];

// Invisible characters are escaped too: they could reorder or break a line of the curl or the Python.
export const toJsonLiteral = (value) =>
  JSON.stringify(value).replace(
    /[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

// Format `node` on one line. `literals` overrides the text of true, false and null.
export function formatInline(node, literals = {}) {
  if (!node.open) return literals[node.text] ?? node.text;
  return node.open + node.members.map(([key, child]) => formatKey(node, key) + formatInline(child, literals)).join(", ") + getClosingBracket(node);
}

// Format `node` with indentation, keeping a subtree on one line if it fits in MAX_LINE_WIDTH.
export function formatIndented(node, { literals = {}, indentUnit = "  " } = {}, indent = "", keyPrefix = "") {
  const line = formatInline(node, literals);
  if (!node.members?.length || indent.length + keyPrefix.length + line.length <= MAX_LINE_WIDTH) return line;
  const childIndent = indent + indentUnit;
  const lines = node.members.map(([key, child]) => {
    const name = formatKey(node, key);
    return childIndent + name + formatIndented(child, { literals, indentUnit }, childIndent, name);
  });
  return `${node.open}\n${lines.join(",\n")}\n${indent}${getClosingBracket(node)}`;
}

const formatKey = (node, key) => (node.open === "{" ? `${toJsonLiteral(key)}: ` : "");
