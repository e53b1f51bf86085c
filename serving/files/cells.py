"""Conversion between JSON values and the text of table cells."""

import re
from contextlib import suppress
from itertools import chain
from typing import Any

from grammars import lossless_json
from grammars.schema.subschemas import Schemas
from serving.decoding.grounding.numbers import format_number, parse_number
from serving.decoding.grounding.times import iter_iso_spellings
from serving.decoding.values import trees
from serving.types.inputs import parse_json

_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff]*[-=+@－＝＋＠]")  # East Asian spreadsheets accept fullwidth signs
_NUMBER = re.compile(r"[-+]?[0-9.,]*[0-9]([eE][-+]?[0-9]+)?%?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # thousands or decimals, depending on the locale
_LITERALS = {"true": True, "yes": True, "false": False, "no": False, "null": None}
_EXPECTED_SYNTAX = {
    "array": 'a JSON array, such as ["a", "b"]',
    "object": 'a JSON object, such as {"a": 1}',
    "number": "a number with no units or thousands separators, such as 1234.5",
    "integer": "an integer with no separators or units, such as 1234",
    "boolean": "true or false",
}
_DATE, _TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d\S*"
_DATETIME_FORMATS = {  # format: (pattern, example)
    "date": (_DATE, "2026-01-31"),
    "time": (_TIME, "09:30:00"),
    "date-time": (f"{_DATE}T{_TIME}", "2026-01-31T09:30:00"),
}


def format_cell(value: Any) -> str:
    """Serialize `value`, prefixing an apostrophe if a spreadsheet would evaluate it as a formula."""
    text = "" if value is None else value if isinstance(value, str) else lossless_json.dumps(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `format_cell` adds."""
    return cell[1:] if cell.startswith("'") and format_cell(cell[1:]) == cell else cell


def parse_cell(cell: str, schemas: Schemas) -> Any:
    """Parse `cell` as a type that `schemas` allow, or raise `ValueError` with the expected syntax."""
    types, text = trees.get_schema_types(schemas), cell.strip()
    if "number" in types:
        types.add("integer")
    for choice in trees.get_enum_values(schemas):
        if isinstance(choice, str) and trees.get_comparison_key(choice) == trees.get_comparison_key(text):
            return text if text in trees.get_enum_values(schemas) else choice
    if not text and "null" in types:
        return None
    stored = getattr(cell, "stored", [None])[0]  # the stored value of a workbook's 15% or 00417
    with suppress(ValueError):
        if trees.is_number(stored) and text.endswith("%"):
            value = stored
        elif text.lower() in _LITERALS:
            value = _LITERALS[text.lower()]
        else:
            value = parse_json(text if "string" in types else _normalize_number(text))
        is_integral_float = type(value) is float and value.is_integer()
        if is_integral_float and "number" not in types and not _AMBIGUOUS_NUMBER.fullmatch(text):
            value = int(value)
        if not isinstance(value, str) and (not types or trees.get_json_type(value) in types):
            return value
    formats = {str(schema.get("format")) for schema in schemas if "string" in trees.get_schema_types([schema])}
    if len(formats) == 1 and formats <= _DATETIME_FORMATS.keys():
        return _parse_datetime(str(text), *_DATETIME_FORMATS[formats.pop()])
    if "string" in types or not types:
        return str(text)
    expected = next((syntax for name, syntax in _EXPECTED_SYNTAX.items() if name in types), "null")
    raise ValueError(f"cannot parse {text!r}: expected {expected}")


def _parse_datetime(text: str, pattern: str, example: str) -> str:
    """Convert `text` to ISO 8601. Spreadsheets save dates and times in the format of their locale."""
    for candidates in chain([[text]], iter_iso_spellings(text)):
        if matches := sorted({candidate for candidate in candidates if re.fullmatch(pattern, candidate)}):
            if len(matches) > 1:
                raise ValueError(f"{text!r} is ambiguous: expected {' or '.join(matches)}")
            return matches[0]
    raise ValueError(f"cannot parse {text!r}: expected ISO 8601, such as {example}")


def _normalize_number(text: str) -> str:
    """Return `text` as a JSON number if it is an unambiguous number, and unchanged otherwise."""
    values = parse_number(text, allow_unit=False)
    return format_number(values[0]) if len(values) == 1 else text
