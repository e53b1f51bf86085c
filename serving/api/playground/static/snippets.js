// Renders the request as curl or Python code. `fields` are the body's members, each written as a literal.

import { formatIndented, formatInline, createObject, toJsonLiteral } from "./json.js";

const PYTHON = { literals: { true: "True", false: "False", null: "None" }, indentUnit: "    " };

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function buildCurlSnippet(baseUrl, fields, hasApiKey) {
  return [
    `curl ${quoteForShell(`${baseUrl}/v1/generate`)}`,
    "-H 'Content-Type: application/json'",
    ...(hasApiKey ? ['-H "Authorization: Bearer $STRICTSERVE_API_KEY"'] : []),
    `--data-raw ${quoteForShell(formatIndented(createObject(fields), {}, "  "))}`,
  ].join(" \\\n  ");
}

export function buildPythonSnippet(baseUrl, fields, hasApiKey) {
  const [[target, schema], [, input], ...settings] = fields;
  const options = settings.map(([name, value]) => `, ${name}=${formatInline(value, PYTHON.literals)}`).join("");
  const name = input.open ? "fields" : "text";
  return `import serving

${target} = ${formatIndented(schema, PYTHON)}
${name} = ${formatIndented(input, PYTHON)}

${hasApiKey ? "# The key is read from STRICTSERVE_API_KEY.\n" : ""}with serving.Client(${toJsonLiteral(baseUrl)}) as client:
    reply = client.reply(${target}, ${name}${options})
print(reply.data)`;
}
