"""JSON parsing and serialization that preserve numbers with more precision than a float."""

import json
import math
import re
import secrets
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any, Self

_SENTINEL = secrets.token_hex(16)  # never exposed, so no input can contain it
_SENTINEL_STRING = re.compile(f'"{_SENTINEL}([^"]+)"')
_NO_TRAPS = Context(traps=[])  # an exponent that overflows a Decimal gives NaN, which compares unequal


class LongNumber(float):
    """A float whose `repr` is its source text, so that `Decimal(str(number))` is exact."""

    __slots__ = ("_text",)
    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = str(text)
        return number

    def __repr__(self) -> str:
        return self._text


def parse_float(text: str) -> float:
    """Parse `text` as a float, or as a `LongNumber` if a float would not round-trip."""
    nearest = float(text)
    return nearest if repr(nearest) == text or Decimal(repr(nearest)) == Decimal(text, _NO_TRAPS) else LongNumber(text)


def to_fraction(number: float | Decimal) -> Fraction:
    """Convert `number` by its decimal representation, not its binary floating-point value."""
    return Fraction(number) if isinstance(number, int) else Fraction(str(number))


def is_in_float_range(text: str) -> bool:
    """Return whether the number `text` neither overflows nor underflows a float."""
    nearest = float(text)
    return math.isfinite(nearest) and not (nearest == 0 and re.match(r"[-0.]*[1-9]", text))


def loads(text: str | bytes) -> Any:
    return _DECODER.decode(text if isinstance(text, str) else text.decode())


def dumps(value: Any, **options: Any) -> str:
    """Serialize `value`. `json.dumps` has no float hook, so each `LongNumber` passes through as a sentinel string."""
    value = _map_long_numbers(value, lambda number: f"{_SENTINEL}{number!r}")
    return _SENTINEL_STRING.sub(r"\1", json.dumps(value, ensure_ascii=False, **options))


def convert_to_decimals(value: Any) -> Any:
    """Copy `value`, replacing each `LongNumber` with a `Decimal` so that comparisons are exact."""
    return _map_long_numbers(value, lambda number: Decimal(repr(number)))


def quote_long_numbers(text: str) -> str:
    """Return the JSON `text` with each number that exceeds float precision converted to a string."""
    value = loads(text)
    return text if (quoted := _map_long_numbers(value, repr)) == value else dumps(quoted)


def _map_long_numbers(value: Any, convert: Callable[[LongNumber], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_long_numbers(member, convert) for key, member in value.items()}
    if isinstance(value, list):
        return [_map_long_numbers(item, convert) for item in value]
    return convert(value) if isinstance(value, LongNumber) else value


_DECODER = json.JSONDecoder(parse_float=parse_float)
