"""The keywords of each JSON Schema draft, and detection of misspelled keywords."""

import re
from difflib import get_close_matches
from enum import IntEnum
from typing import Any

from grammars.cache import cache_per_owner


class Spec(IntEnum):
    V4 = 4
    V6 = 6
    V7 = 7
    V2019 = 2019
    V2020 = 2020

    @property
    def uri(self) -> str:
        if self <= Spec.V7:
            return f"http://json-schema.org/draft-0{self}/schema#"
        return f"https://json-schema.org/draft/{'2019-09' if self is Spec.V2019 else '2020-12'}/schema"

    @property
    def identifier(self) -> str:
        """The keyword that sets a schema's URI."""
        return "id" if self is Spec.V4 else "$id"


_URI = re.compile(r"json-schema\.org/(?:draft-0([467])|draft/(2019|2020))")

VERBATIM = "x-verbatim"
TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")

# Keywords grouped by value type. `items` and `dependencies` also have list forms.
ONE_SCHEMA = frozenset(
    {"additionalProperties", "additionalItems", "items", "contains", "propertyNames", "not", "if", "then", "else"}
    | {"unevaluatedProperties", "unevaluatedItems"}
)
SCHEMA_LISTS = frozenset({"allOf", "anyOf", "oneOf", "prefixItems", "items"})
DEFINITIONS = frozenset({"$defs", "definitions"})
SCHEMA_MAPS = frozenset({"properties", "patternProperties", "dependencies", "dependentSchemas"}) | DEFINITIONS
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_NUMERIC = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"}
    | {"minItems", "maxItems", "minProperties", "maxProperties"}
)
_V4 = _NUMERIC | {"type", "enum", "pattern", "format", "items", "additionalItems", "uniqueItems", "required", VERBATIM}
_V4 |= {"properties", "patternProperties", "additionalProperties", "dependencies"}
_V4 |= {"allOf", "anyOf", "oneOf", "not", "$ref"}
_V6 = _V4 | {"const", "contains", "propertyNames"}
_V7 = _V6 | {"if", "then", "else"}
_RECENT = _V7 | {"dependentRequired", "dependentSchemas", "minContains", "maxContains"}
_RECENT |= {"unevaluatedProperties", "unevaluatedItems"}
CONTENT = frozenset({"contentEncoding", "contentMediaType"})  # assertions in drafts 6 and 7 alone

CONSTRAINTS = {
    Spec.V4: _V4,
    Spec.V6: _V6 | CONTENT,
    Spec.V7: _V7 | CONTENT,
    Spec.V2019: _RECENT | {"$recursiveRef"},
    Spec.V2020: (_RECENT - {"additionalItems"}) | {"prefixItems", "$dynamicRef"},
}
ANY_CONSTRAINT = frozenset().union(*CONSTRAINTS.values()) - CONTENT
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "contentSchema", "id"}
    | {"$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment", "$vocabulary", *CONTENT}
)

_BY_LETTERS = {re.sub("[^a-z]", "", keyword.lower()): keyword for keyword in ANY_CONSTRAINT if keyword[0] != "$"}
_VALUE_TYPES: dict[str, type | tuple[type, ...]] = (
    dict.fromkeys(ONE_SCHEMA, (dict, bool))
    | dict.fromkeys(SCHEMA_MAPS, dict)
    | dict.fromkeys(SCHEMA_LISTS - {"items"} | {"enum", "required"}, list)
    | dict.fromkeys(_NUMERIC, (int, float))
    | {"pattern": str, "format": str, "type": str, "uniqueItems": bool, VERBATIM: bool}
)


def get_declared_spec(schema: Any) -> Spec | None:
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    return min(find_specs(uri), default=None) if isinstance(uri, str) else None


def find_specs(text: str) -> list[Spec]:
    return [Spec(int(old or recent)) for old, recent in _URI.findall(text)]


def suggest_keyword(key: str, value: Any) -> str | None:
    """Return the keyword that the unknown `key` probably misspells, if `value` has that keyword's type."""
    keyword = _find_nearest_keyword(key)
    return keyword if keyword and has_expected_type(keyword, value) else None


def has_expected_type(keyword: str, value: Any) -> bool:
    return isinstance(value, _VALUE_TYPES.get(keyword, object))


@cache_per_owner
def _find_nearest_keyword(key: str) -> str | None:
    if not key[:1].isalpha():
        return None  # prefixes as in "_format" and "//pattern" disable a keyword on purpose
    letters = re.sub("[^a-z]", "", key.lower())
    if letters in _BY_LETTERS:
        return _BY_LETTERS[letters]
    similar = [known for known in _BY_LETTERS if known[0] == letters[:1] and abs(len(known) - len(letters)) <= 2]
    close = get_close_matches(letters, similar, n=1, cutoff=0.85) if len(letters) > 4 else []
    return _BY_LETTERS[close[0]] if close else None
