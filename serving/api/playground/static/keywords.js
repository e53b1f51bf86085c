// Looks up schema keywords by JSON Pointer. The result only explains a response, so it may over-approximate.

const unescapeToken = (token) => token.replaceAll("~1", "/").replaceAll("~0", "~");
export const resolvePointer = (value, pointer) =>
  pointer.split("/").slice(1).reduce((parent, token) => parent?.[unescapeToken(token)], value);

// Return every value of `keyword` in the subschemas that may apply at `pointer`.
export function findKeywordValues(root, pointer, keyword) {
  let schemas = expandSubschemas(root, [root]);
  for (const token of pointer.split("/").slice(1).map(unescapeToken)) {
    schemas = expandSubschemas(root, schemas.map((schema) => getChildSchema(schema, token)));
  }
  return schemas.filter((schema) => keyword in schema).map((schema) => schema[keyword]);
}

function getChildSchema({ properties, prefixItems, items, additionalProperties }, token) {
  const item = Array.isArray(items) ? items[token] : items;
  return properties?.[token] ?? prefixItems?.[token] ?? item ?? additionalProperties;
}

function expandSubschemas(root, schemas) {
  const visited = new Set(schemas); // iteration also visits the elements added during it, each once
  for (const schema of visited) {
    const refTarget = schema?.$ref?.startsWith?.("#") ? resolvePointer(root, schema.$ref.replaceAll("%20", " ")) : null;
    for (const branch of [refTarget, schema?.allOf, schema?.anyOf, schema?.oneOf].flat()) visited.add(branch);
  }
  return [...visited].filter((schema) => schema && typeof schema === "object");
}
