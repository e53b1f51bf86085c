"""Normalization of the non-standard schemas that common tools generate into standard JSON Schema."""

import re
from contextlib import suppress
from math import inf
from typing import Any
from urllib.parse import quote, unquote

from grammars import lossless_json
from grammars.errors import SchemaError, format_pointer
from grammars.schema import specs
from grammars.schema.document import Node, SchemaDocument
from grammars.schema.specs import Spec

_ABSENT_IF_NULL = (specs.ANY_CONSTRAINT | specs.ANNOTATIONS | specs.DEFINITIONS) - {"const", "default"}
_INFINITE_BOUNDS = {"minimum": -inf, "exclusiveMinimum": -inf, "maximum": inf, "exclusiveMaximum": inf}
_MAY_REJECT_NULL = frozenset({"allOf", "oneOf", "not", "if", *specs.REFERENCES})
_METADATA = frozenset({"type", "name", "description", "strict"})
_FLAGS = {"true": True, "false": False}
_FRAGMENT_SAFE_CHARS = "/?:@!$&'()*+,;="
_FRAGMENT = re.compile(rf"(?:[\w.~{_FRAGMENT_SAFE_CHARS}-]|%[0-9a-fA-F]{{2}})*+", re.ASCII)


def unwrap_schema(schema: Any) -> Any:
    """Extract `schema` from OpenAI's `{name, schema, strict}` wrapper and from an enclosing `response_format`."""
    for key in ("json_schema", "schema"):
        wraps = isinstance(schema, dict) and isinstance(schema.get(key), dict) and schema.keys() - {key} <= _METADATA
        if wraps and schema.get("type", "json_schema") == "json_schema":
            description = {"description": schema["description"]} if schema.get("description") else {}
            schema = description | schema[key]
    return schema


def repair_schema(schema: Any) -> None:
    """Normalize `schema` in place. Unrecognized errors are left for the validator to report."""
    document = SchemaDocument(schema, specs.get_declared_spec(schema) or Spec.V2020)
    targets = [(node, _resolve_target(document, node)) for node, key in document.iter_references() if key == "$ref"]
    nodes = [node for node in document.nodes.values() if isinstance(node.raw, dict)]
    for node in nodes:  # parents come first, so they read their properties' `required` flags before removal
        _drop_empty_keywords(node.raw)
        _normalize_required(node)
    containers = {node: _apply_nullable(node.raw) for node in nodes}
    moved = any(container is not node.raw for node, container in containers.items())
    pointers = _index_pointers(schema) if moved else {}
    for node, target in targets:
        address, _, fragment = str(node.keywords["$ref"]).partition("#")
        if target is None or not fragment.startswith("/"):
            continue
        resource = document.get_resource(target if address else node)
        start, end = (pointers.get(id(part.raw), part.pointer) for part in (resource, target))
        pointer = end.removeprefix(start)
        if not _FRAGMENT.fullmatch(fragment) or (pointer != unquote(fragment) and not address):
            containers[node]["$ref"] = f"{address}#{quote(pointer, safe=_FRAGMENT_SAFE_CHARS)}"


def _resolve_target(document: SchemaDocument, node: Node) -> Node | None:
    """Resolve the `$ref` of `node`, also accepting an unescaped definition name."""
    with suppress(SchemaError):
        return document.resolve_reference(node)
    if found := re.fullmatch(r"#/(\$defs|definitions)/(.+)", str(node.keywords["$ref"]), re.DOTALL):
        return document.nodes.get(document.get_resource(node).pointer + format_pointer(found.groups()))
    return None


def _index_pointers(schema: Any) -> dict[int, str]:
    """Map the `id` of each container in `schema` to its current JSON Pointer."""
    pending = [("", schema)]
    for pointer, part in pending:
        steps = part.items() if isinstance(part, dict) else enumerate(part)
        pending += [(pointer + format_pointer([step]), item) for step, item in steps if isinstance(item, dict | list)]
    return {id(part): pointer for pointer, part in pending}


def _drop_empty_keywords(raw: dict[str, Any]) -> None:
    """Remove null keywords, infinite bounds, and defaults or examples that are not valid JSON from `raw`."""
    for key, value in list(raw.items()):
        if (value is None and key in _ABSENT_IF_NULL) or (key in _INFINITE_BOUNDS and value == _INFINITE_BOUNDS[key]):
            del raw[key]
        elif key in ("default", "examples", "example"):
            try:
                lossless_json.dumps(value, allow_nan=False)
            except ValueError:
                del raw[key]
    if raw.get("properties") == []:  # PHP and Lua serialize an empty map as []
        raw["properties"] = {}
    if isinstance(types := raw.get("type"), list):
        raw["type"] = ["null" if name is None else name for name in types]


def _normalize_required(node: Node) -> None:
    """Merge the `required` of `node` and its properties' `required` flags into one list of unique names."""
    raw = node.raw
    properties = raw["properties"] if isinstance(raw.get("properties"), dict) else {}
    value = raw.get("required", [])
    if isinstance(value, str) and value not in properties and (value in _FLAGS or "," in value or not value):
        value = [] if value in _FLAGS else [name.strip() for name in value.split(",") if name.strip()]
    names = [value] if isinstance(value, str) else [] if isinstance(value, bool) or value == {} else value
    if not isinstance(names, list):
        return
    if isinstance(properties.get("required"), list):  # misplaced inside `properties`
        names = names + properties.pop("required")
    flags = {name: part.get("required") for name, part in properties.items() if isinstance(part, dict)}
    flagged = [name for name, flag in flags.items() if flag is True or flag == "true"]
    names = [name for name in names + flagged if name is not None]
    if not all(isinstance(name, str) for name in names):
        raw["required"] = names
    elif names:
        raw["required"] = list(dict.fromkeys(names))
    elif raw.get("required") != [] or node.spec is Spec.V4:
        raw.pop("required", None)


def _apply_nullable(raw: dict[str, Any]) -> dict[str, Any]:
    """Allow null where `nullable` or `type` declares it. Return the object that now contains the constraints."""
    flags = [raw.pop(key) for key in ("nullable", "x-nullable") if raw.get(key) is True]
    if flags and not _MAY_REJECT_NULL.isdisjoint(raw):
        constraints = {key: raw.pop(key) for key in list(raw) if key in specs.ANY_CONSTRAINT}
        raw["anyOf"] = [constraints, {"type": "null"}]
        return constraints
    types = [raw["type"]] if isinstance(raw.get("type"), str) else raw.get("type")
    if flags and isinstance(types, list) and "null" not in types:
        raw["type"] = [*types, "null"]
    if flags and isinstance(raw.get("anyOf"), list) and {"type": "null"} not in raw["anyOf"]:
        raw["anyOf"].append({"type": "null"})
    if flags or (isinstance(types, list) and "null" in types):
        if raw.get("const") is not None and "enum" not in raw:
            raw["enum"] = [raw.pop("const")]
        if isinstance(raw.get("enum"), list) and None not in raw["enum"]:
            raw["enum"].append(None)
    return raw
