"""Model inputs: a text, or named fields such as the columns of a row."""

import json
import math
import unicodedata
from decimal import Decimal
from typing import Any

from pydantic_core import from_json, to_jsonable_python

from grammars import lossless_json

Input = str | dict[str, Any]


def format_as_text(value: Any) -> Any:
    """Serialize containers, booleans and None as JSON instead of Python literals."""
    return lossless_json.dumps(value) if isinstance(value, dict | list | bool | None) else value


def get_input_text(input: Input) -> str:
    """Return the source text from which values are extracted."""
    return input if isinstance(input, str) else "\n".join(str(format_as_text(value)) for value in input.values())


def is_blank(value: Any) -> bool:
    """Return whether `value` has no content. Field names and invisible characters do not count."""
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return all(char.isspace() or unicodedata.category(char) in ("Cc", "Cf") for char in value)
    return value is None


def parse_json(text: str) -> Any:
    """Parse `text` without rounding numbers. NaN, which Python writes for a missing value, becomes null."""
    from_json(text)  # rejects lone surrogates and deep nesting, which `json` accepts
    return json.loads(
        text, parse_float=lossless_json.parse_float, parse_constant=lambda name: to_json_value(float(name))
    )


def to_json_value(value: Any) -> Any:
    """Convert `value`, which may contain decimals or dates, as `parse_json` does. Raise `ValueError` on failure."""
    if isinstance(value, dict):
        return {key: to_json_value(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [*map(to_json_value, value)]
    if isinstance(value, lossless_json.LongNumber | str | int | None):
        return value
    if not isinstance(value, float | Decimal):
        return to_jsonable_python(value)
    if not Decimal(value).is_finite():
        if math.isnan(value):
            return None
        raise ValueError(f"JSON cannot represent infinity, got {value}")
    return float(value) if isinstance(value, float) else lossless_json.loads(str(value))
