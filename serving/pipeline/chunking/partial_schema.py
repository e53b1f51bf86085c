"""The per-chunk schema. A required field that is absent from a chunk would force a hallucinated value."""

from typing import Any

from grammars.schema.subschemas import resolve_reference
from serving.decoding.values.trees import is_tuple

_WHOLE_VALUE_KEYWORDS = ("minItems", "contains", "minContains", "maxContains", "minProperties")
_DOCUMENT_KEYWORDS = ("$schema", "$id", "id", "$anchor", "$defs", "definitions")
_OUTER_KEYWORDS = (*_DOCUMENT_KEYWORDS, "description", "title")
_NULL = {"type": "null"}


def build_partial_schema(root: Any) -> Any:
    """Return `root` with nullable fields and lists that may be empty. List item schemas are unchanged."""
    builder = _PartialSchemaBuilder(root)
    relaxed = builder.relax_schema(root)
    while builder.pending:
        name, definition = builder.pending.pop()
        relaxed["$defs"] = relaxed.get("$defs", {}) | {name: builder.relax_schema(definition)}
    return relaxed


class _PartialSchemaBuilder:
    """Copies a definition before relaxing it, since a list's items may refer to it too."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._names: dict[str, str] = {}  # of the copies, by the reference to the original
        self.pending: list[tuple[str, Any]] = []

    def relax_schema(self, schema: Any) -> Any:
        if not isinstance(schema, dict) or schema.get("type") == "null":
            return schema
        relaxed = {keyword: value for keyword, value in schema.items() if keyword not in _WHOLE_VALUE_KEYWORDS}
        if "$ref" in schema and self._is_composite(schema):
            return relaxed | {"$ref": f"#/$defs/{self._copy_definition(schema['$ref'])}"}
        if "properties" in schema:
            properties = {name: self.relax_schema(each) for name, each in schema["properties"].items()}
            return relaxed | {"properties": properties}
        if _is_container(schema):
            return relaxed
        if "allOf" in schema:
            return relaxed | {"allOf": [*map(self.relax_schema, schema["allOf"])]}
        union = next((keyword for keyword in ("anyOf", "oneOf") if keyword in schema), None)
        if union and "type" not in schema:
            branches = [self.relax_schema(each) if self._is_composite(each) else each for each in relaxed.pop(union)]
            return relaxed | {"anyOf": branches + [_NULL] * (_NULL not in branches)}
        if "null" in schema.get("type", ()) and None in schema.get("enum", [None]):
            return relaxed
        outer = {keyword: value for keyword, value in schema.items() if keyword in _OUTER_KEYWORDS}
        inner = {keyword: value for keyword, value in schema.items() if keyword not in _OUTER_KEYWORDS}
        return outer | {"anyOf": [inner, _NULL]}

    def _copy_definition(self, reference: str) -> str:
        if reference not in self._names:
            self._names[reference] = name = f"Partial{len(self._names) + 1}"
            definition = resolve_reference(self._root, reference)
            copy = {keyword: definition[keyword] for keyword in definition if keyword not in _DOCUMENT_KEYWORDS}
            self.pending.append((name, copy))
        return self._names[reference]

    def _is_composite(self, schema: Any) -> bool:
        if isinstance(schema, dict) and "$ref" in schema:
            schema = resolve_reference(self._root, schema["$ref"])
        return isinstance(schema, dict) and ("properties" in schema or _is_container(schema))


def _is_container(schema: dict[str, Any]) -> bool:
    return any(kind in schema.get("type", ()) for kind in ("array", "object")) and not is_tuple([schema])
