"""Parsing of a reply's number, date and time leaves, and serialization of their corrections."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import cache

from grammars import Contract, lossless_json
from grammars.errors import JsonPath, format_pointer
from grammars.schema.value_constraints import ValueConstraints
from serving.decoding.grounding.fields import FieldSpec, build_field_spec
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.normalization import list_number_spellings
from serving.decoding.grounding.numbers import parse_number
from serving.decoding.values.scanner import Cursor, Utf8

_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?)(?:Z|[-+][\d:]+)?)?")
_DECIMAL_STRING = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?", re.ASCII)
_MAX_LEAF_BYTES = 4000
_MAX_TUPLE_LENGTH = 16  # later items of a list share one `FieldSpec`


@dataclass(slots=True)
class Leaf:
    path: JsonPath
    start: int  # byte offset in the reply, including any quotes
    stop: int
    field: FieldSpec
    text: str  # without quotes
    is_string: bool
    value: Decimal | date | None = None  # None for a time of day or a code
    time_of_day: time | None = None
    is_unparseable: bool = False  # it is a `Decimal` string that `Decimal` rejects, such as 1.689,00

    @property
    def pointer(self) -> str:
        return format_pointer(self.path)

    @property
    def row_path(self) -> JsonPath:
        """The path of the innermost list item that contains this leaf, or an empty path outside a list."""
        depth = max((depth for depth, step in enumerate(self.path, 1) if isinstance(step, int)), default=0)
        return self.path[:depth]

    @property
    def needs_rewrite(self) -> bool:
        """Whether a client would fail to parse this `Decimal`, or would drop one of its digits."""
        return self.is_unparseable or (self.field.is_decimal and not self.is_string and _loses_digits(self.text))

    def serialize_value(self, value: Decimal | date, constraints: ValueConstraints) -> str | None:
        """Return JSON for `value` that `constraints` allow in place of this leaf."""
        if isinstance(value, date):
            candidates = [json.dumps(value.isoformat() + self.text[10:])]
        else:
            candidates = list_number_spellings(value)[:: -1 if self.field.number_format.is_integer else 1]
            quoted = [f'"{spelling}"' for spelling in list_number_spellings(value, with_cents=True)]
            if not self.field.is_decimal:
                candidates = quoted if self.is_string else candidates
            elif constraints.rejects_value(lossless_json.loads(candidates[0])):  # numeric bounds also apply to a string
                return None
            elif (self.is_string or _loses_digits(candidates[0])) and not constraints.verbatim:
                candidates = quoted + candidates
        return next((text for text in candidates if not constraints.rejects_value(lossless_json.loads(text))), None)


class LeafParser:
    def __init__(self, contract: Contract, index: InputIndex) -> None:
        self._index = index
        self._build_field_spec: Callable[[JsonPath], FieldSpec] = cache(
            lambda path: build_field_spec(contract.schema, path)
        )

    def get_field_spec(self, path: JsonPath) -> FieldSpec:
        shared_path = tuple(min(step, _MAX_TUPLE_LENGTH) if isinstance(step, int) else step for step in path)
        return self._build_field_spec(shared_path)

    def parse_leaf(self, cursor: Cursor, reply: Utf8) -> Leaf | None:
        """Parse the value that ends at `cursor`. Return None unless it is a number, a date, a time or a code."""
        json_text = reply[cursor.start : cursor.offset]
        if len(json_text) > _MAX_LEAF_BYTES or not re.search(rb"\d|\xef\xbc", json_text):  # or full-width digits
            return None
        field = self.get_field_spec(path := cursor.path)
        leaf = Leaf(path, cursor.start, cursor.offset, field, json_text.decode(), json_text.startswith(b'"'))
        with suppress(ValueError, ArithmeticError):
            leaf.text = json.loads(leaf.text) if leaf.is_string else leaf.text
            if not leaf.is_string or (field.string_format == "decimal" and _DECIMAL_STRING.fullmatch(leaf.text)):
                leaf.value = Decimal(leaf.text)
            elif iso_date := _ISO_DATE.fullmatch(leaf.text):
                leaf.value = date.fromisoformat(iso_date[1])
                leaf.time_of_day = time.fromisoformat(iso_date[2]) if iso_date[2] else None
            elif field.string_format == "time":
                leaf.time_of_day = time.fromisoformat(leaf.text).replace(tzinfo=None)
            elif field.is_decimal:
                values = parse_number(leaf.text, self._index.get_conventions(field.conventions), allow_unit=False)
                leaf.value, leaf.is_unparseable = next(iter(values), None), True
        return leaf if leaf.value is not None or leaf.time_of_day is not None or field.string_format == "code" else None


def _loses_digits(number: str) -> bool:
    """Return whether a JSON parser that reads `number` as a float drops a digit, such as the last of 76.40."""
    return not number.lstrip("-").isdigit() and str(Decimal(repr(float(number)))) != str(Decimal(number))
