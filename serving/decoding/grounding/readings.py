"""Result types of the number and date parsers. A reading is one possible value of a literal."""

from datetime import date
from decimal import Decimal
from enum import IntEnum
from typing import NamedTuple

from serving.decoding.grounding.text import Span


class Support(IntEnum):
    """The evidence rank of a reading in the document. A lower value means stronger evidence."""

    CERTAIN = 0
    AMBIGUOUS = 1  # no convention disambiguates it
    WRONG = 2  # a known misreading, such as a dropped sign
    OVERPRECISE = 3  # has a day or year that is absent from the literal


class Match(NamedTuple):
    """A candidate source literal for a value of the reply."""

    span: Span
    support: Support
    alternatives: tuple[Decimal | date, ...] = ()  # the literal's other valid readings, the most likely first
    is_fragment: bool = False  # the value is only part of the literal, as 120 is of `2 120`
    is_rescaled: bool = False  # the value has the literal's digits, so it may also be a computed multiple
    is_money: bool = False
