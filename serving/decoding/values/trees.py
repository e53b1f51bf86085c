"""Traversal and comparison of JSON values, and queries on the subschemas that describe them."""

import unicodedata
from collections.abc import Hashable, Iterator
from decimal import Decimal
from typing import Any

from grammars.errors import JsonPath, format_pointer
from grammars.schema.subschemas import Schemas, get_subschemas, iter_property_subschemas

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def iter_leaves(value: object, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    """Yield `(path, leaf)` for each scalar and each empty container in `value`."""
    if isinstance(value, dict | list) and value:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_leaves(child, (*path, key))
    else:
        yield path, value


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def get_json_type(value: object) -> str:
    return next((name for python_type, name in _JSON_TYPES.items() if isinstance(value, python_type)), "null")


def get_pointer_pattern(path: JsonPath) -> str:
    """Return the JSON Pointer of `path`, with `*` for each array index."""
    return format_pointer("*" if isinstance(segment, int) else segment for segment in path)


def get_comparison_key(value: Any) -> Hashable:
    """Return a key that ignores letter case, repeated whitespace and number formatting."""
    if isinstance(value, dict):
        return frozenset((key, get_comparison_key(member)) for key, member in value.items())
    if isinstance(value, list):
        return ("array", *map(get_comparison_key, value))
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFC", value).casefold().split())
    return Decimal(repr(value)) if is_number(value) else ("literal", value)  # in Python, `True == 1`


def split_pointer(pointer: str) -> list[str]:
    return [segment.replace("~1", "/").replace("~0", "~") for segment in pointer.split("/")[1:]]


def get_schema_types(schemas: Schemas) -> set[str]:
    """Return the JSON types that `schemas` declare or enumerate, or an empty set if the type is unconstrained."""
    types: set[str] = set()
    for schema in schemas:
        declared = schema.get("type", ["object"] * ("properties" in schema))
        types.update([declared] if isinstance(declared, str) else declared, ["null"] * (schema.get("nullable") is True))
        types.update(map(get_json_type, get_enum_values([schema])))
    return types


def get_enum_values(schemas: Schemas) -> list[Any]:
    enums = ([schema["const"]] if "const" in schema else schema.get("enum", ()) for schema in schemas)
    return [value for enum in enums for value in enum]


def is_choice(root: Any, path: JsonPath) -> bool:
    schemas = get_subschemas(root, path)
    return bool(get_enum_values(schemas)) or "boolean" in get_schema_types(schemas)


def has_nullable_field(root: Any) -> bool:
    return any("null" in get_schema_types(schemas) for schemas in iter_property_subschemas(root))


def is_tuple(schemas: Schemas) -> bool:
    return any("prefixItems" in schema or isinstance(schema.get("items"), list) for schema in schemas)
