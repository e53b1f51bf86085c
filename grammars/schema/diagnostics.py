"""Actionable messages for malformed schemas. The validator reports only the violated meta-schema rule."""

import re
from difflib import get_close_matches
from typing import Any

from grammars import lossless_json
from grammars.errors import SchemaError
from grammars.lexemes import formats
from grammars.schema import specs

_EXAMPLE = '{"type": "string"}'
_MAX_PREVIEW_CHARS = 60
_TYPE_ALIASES = (
    dict.fromkeys(["str", "text", "char", "varchar"], "string")
    | dict.fromkeys(["int", "long", "int32", "int64", "bigint"], "integer")
    | dict.fromkeys(["float", "double", "decimal", "real", "numeric"], "number")
    | dict.fromkeys(["list", "tuple", "set"], "array")
    | dict.fromkeys(["dict", "map", "record"], "object")
    | {"bool": "boolean", "none": "null", "nil": "null"}
)
_COUNT_KEYWORDS = [bound + noun for bound in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")]
_EXPECTED_VALUES = (
    dict.fromkeys(specs.ONE_SCHEMA, f"a schema, such as {_EXAMPLE}")
    | dict.fromkeys(specs.SCHEMA_LISTS - {"items"}, f"a list of one or more schemas, such as [{_EXAMPLE}]")
    | dict.fromkeys(specs.SCHEMA_MAPS, f'an object that maps names to schemas, such as {{"name": {_EXAMPLE}}}')
    | dict.fromkeys(_COUNT_KEYWORDS, "a non-negative integer")
    | dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], "a number")
    | {"multipleOf": "a number above 0", "uniqueItems": "true or false", "required": "a list of property names"}
    | {"enum": 'a list of the allowed values, such as ["a", "b"]'}
)
_TYPE_NAME = re.compile(rf"<?(?:{'|'.join(specs.TYPES)}|str|int|float|bool|list|dict)(?:\[\])?>?", re.IGNORECASE)
_EXTENSION = re.compile(r"\$|[xX]-|_|//|(?:nullable|example|discriminator|components|definitions)$")


def describe_non_schema(value: Any) -> str:
    example = f'{{"type": "{value}"}}' if value in specs.TYPES else _EXAMPLE
    return f"{_format_preview(value)} is not a JSON Schema: write an object, such as {example}"


def describe_keyword_error(keyword: str, path: list[str | int], value: Any) -> str | None:
    """Describe the invalid `value` at `path` under `keyword`. Return None to keep the validator's message."""
    if keyword == "type":
        return _describe_type_error(value)
    if path and keyword in (specs.SCHEMA_LISTS | specs.SCHEMA_MAPS) - {"dependencies"}:
        return describe_non_schema(value)
    expected = _EXPECTED_VALUES.get(keyword)
    return f"expected {expected}, not {_format_preview(value)}" if expected else None


def _describe_type_error(value: Any) -> str:
    choices = f"the types are {', '.join(specs.TYPES)}"
    if not isinstance(value, str):
        return f"expected a type name or a list of unique type names, not {_format_preview(value)}: {choices}"
    name = value[:_MAX_PREVIEW_CHARS].lower()
    if name in formats.PATTERNS:
        return f'{_format_preview(value)} is not a type: write "type": "string", "format": "{name}"'
    suggestion = _TYPE_ALIASES.get(name) or next(iter(get_close_matches(name, specs.TYPES, n=1)), None)
    hint = f' (did you mean "{suggestion}"?)' if suggestion else ""
    return f"{_format_preview(value)} is not a type{hint}: {choices}"


def _format_preview(value: Any) -> str:
    text = lossless_json.dumps(value, default=float)
    return text if len(text) <= _MAX_PREVIEW_CHARS else f"{text[:_MAX_PREVIEW_CHARS]}…"


def reject_sample_value(schema: Any) -> None:
    """Raise `SchemaError` if `schema` looks like a sample instance: it has data fields and no constraint keywords."""
    if not isinstance(schema, dict) or "$schema" in schema:
        return
    constraints = [key for key, value in schema.items() if _is_constraint(key, value)]
    fields = [key for key, value in schema.items() if key not in constraints and _is_field(key, value)]
    if constraints == ["type"] and schema["type"] != "object":  # {"name": "string", "type": "string"}
        fields, constraints = [key for key in fields if key not in specs.ANNOTATIONS and _is_type_name(schema[key])], []
    if fields and not constraints:
        example = f'{{"type": "object", "properties": {{"{fields[0][:40]}": {{"type": "string"}}}}}}'
        raise SchemaError(f"expected a JSON Schema, not a sample value: write, for example, {example}", "schema")


def _is_constraint(key: str, value: Any) -> bool:
    if key == "type":
        names = value if isinstance(value, list) else [value]
        return bool(value) and all(name in (*specs.TYPES, None) for name in names)
    if key == "format":
        return isinstance(value, str) and value in formats.PATTERNS
    return key in specs.ANY_CONSTRAINT and specs.has_expected_type(key, value) and not _is_type_name(value)


def _is_field(key: str, value: Any) -> bool:
    if key in ("title", "description", "id"):
        return _is_type_name(value) or not isinstance(value, str | None)
    known = key in specs.ANY_CONSTRAINT or key in specs.ANNOTATIONS or _EXTENSION.match(key)
    return not known and not specs.suggest_keyword(key, value)


def _is_type_name(value: Any) -> bool:
    return isinstance(value, str) and _TYPE_NAME.fullmatch(value) is not None
