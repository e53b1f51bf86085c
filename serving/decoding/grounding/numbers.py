"""Number parsing for `InputIndex`, `Guard`, evaluation labels and spreadsheet cells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import product
from typing import Literal, TypeVar

from serving.decoding.grounding import numerals
from serving.decoding.grounding.affixes import Affixes, Sign, parse_affixes
from serving.decoding.grounding.conventions import NO_CONVENTIONS, Conventions
from serving.decoding.grounding.lexicon import load_lexicon
from serving.decoding.grounding.readings import Match, Support
from serving.decoding.grounding.text import NO_BREAK_SPACE, Span, fold_characters, get_line_span

T = TypeVar("T")
_Options = list[tuple[T, Support]]  # candidates for one component of a reading, best first

CERTAIN, AMBIGUOUS, WRONG = Support.CERTAIN, Support.AMBIGUOUS, Support.WRONG
NUMERAL = re.compile(
    rf"(?=[\d.])(?:(?P<compound>{numerals.CJK_COMPOUND})"
    r"|(?P<cents>\d{1,6}€\d\d(?![\d.,]?\d))"
    rf"|(?P<fraction>\d{{1,9}}(?: \d/\d\d?(?![\d/.])| ?[{numerals.VULGAR_FRACTIONS}]| and a half))"
    rf"|(?:(?<!\d[./:-])[1-9]\d{{0,2}}(?: \d{{3}}){{1,6}}(?:[.,]\d+)?(?![.,/:]?\d)"
    rf"|\d+(?:[.,'_{NO_BREAK_SPACE}]\d+)*+|(?<![\w.)])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?![^\W_]))?)"
)
# Western groups of three, Indian groups of two, and a fraction.
_GROUPED = re.compile(r"(?:[1-9]\d{0,2}(?P<group>\D)(?:\d{3}(?P=group))*|[1-9]\d?,(?:\d\d,)+)\d{3}(?:[.,]\d+)?")
_PER_SHARE = re.compile(r"(?i)\beps\b|per share|je aktie|每股")  # a heading's scale does not apply
_MIN_SHIFT_DIGITS = 2  # with fewer significant digits, a value resembles a literal by chance


@dataclass(frozen=True, slots=True)
class NumberFormat:
    """The unit, sign and type constraints of a numeric field."""

    exponents: frozenset[int] = frozenset()  # its unit, as 6 for millions and -2 for cents
    sign: Literal["", "absolute", "directed", "signed"] = ""  # `directed`: a discount or loss; the sign is optional
    is_integer: bool = False


PLAIN_FORMAT = NumberFormat()


def parse_digits(digits: str) -> dict[str, Decimal]:
    """Map each decimal separator under which `digits` is valid to the parsed value. The key '' means either."""
    mantissa, _, exponent = digits.lower().partition("e")
    separators, suffix = re.findall(r"\D", mantissa), f"e{exponent}" if exponent else ""
    if not separators:
        return {"": Decimal(digits)}
    values, last = {}, separators[-1]
    is_grouped = _GROUPED.fullmatch(mantissa) is not None
    if last in ".," and separators.count(last) == 1 and (is_grouped or len(separators) == 1):
        integer, _, fraction = mantissa.rpartition(last)
        values[last] = Decimal(f"{''.join(filter(str.isdigit, integer))}.{fraction}{suffix}")
    if is_grouped and len(set(separators)) == 1 and mantissa[-4] == last and not exponent:
        values[{".": ",", ",": "."}.get(last, "")] = Decimal("".join(filter(str.isdigit, mantissa)))
    return values


def get_digit_key(digits: str) -> str:
    """Return the significant digits, which every reading and misreading of a numeral shares."""
    return "".join(filter(str.isdigit, digits.lower().partition("e")[0])).strip("0")


def split_numeral(digits: str) -> Iterator[tuple[int, str]]:
    """Yield the offset and text of each fragment that spaces or commas may separate, as in a table row or a list."""
    separator = " " if " " in digits else ","
    if separator in digits:
        yield from ((match.start(), match[0]) for match in re.finditer(f"[^{separator}]+", digits))
        if separator == " " and digits.count(" ") > 1:
            yield digits.index(" ") + 1, digits.partition(" ")[2]


class NumberLiteral:
    """A numeral of a folded text. Its affixes are parsed only when a value is compared with it."""

    def __init__(self, text: str, span: Span, values: dict[str, Decimal]) -> None:
        self.text, self.span, self.values = text, span, values

    @classmethod
    def from_match(cls, match: re.Match[str]) -> "NumberLiteral":
        """Parse a match of `NUMERAL`. `values` is empty if the separators are invalid, as in 1.2.3."""
        if match["compound"]:
            values = {"": numerals.parse_cjk_numeral(match[0])}
        elif match["cents"]:
            values = {"": Decimal(match[0].replace("€", "."))}
        elif match["fraction"]:
            values = {} if (value := numerals.parse_fraction(match[0])) is None else {"": value}
        else:
            values = parse_digits(match[0])
        return cls(match.string, match.span(), values)

    @cached_property
    def affixes(self) -> Affixes:
        return parse_affixes(self.text, self.span)

    @property
    def digits(self) -> str:
        return self.text[self.span[0] : self.span[1]]

    @property
    def _last_group_width(self) -> int:
        """The count of digits after the last separator, or 0 if there is none."""
        groups = re.split(r"\D", self.digits)
        return len(groups[-1]) if len(groups) > 1 else 0

    def get_readings(
        self, conventions: Conventions, number_format: NumberFormat = PLAIN_FORMAT
    ) -> dict[Decimal, Support]:
        """Map each reading and misreading to its `Support` under `conventions`, in descending order of likelihood."""
        readings: dict[Decimal, Support] = {}
        for (value, first), (exponent, second), (sign, third) in product(
            *self._get_reading_options(conventions, number_format)
        ):
            reading, support = _compose_value(value, exponent, sign), max(first, second, third)
            readings[reading] = min(support, readings.get(reading, WRONG))
        return readings

    def match_value(self, value: Decimal, conventions: Conventions, number_format: NumberFormat) -> Match | None:
        """Compare `value`, which has this literal's significant digits, with its readings."""
        readings = self.get_readings(conventions, number_format)
        is_rescaled = value not in readings
        if is_rescaled and not self._may_be_decimal_shift(value, number_format):
            return None
        support = readings.get(value, WRONG)
        others = [reading for reading, other in readings.items() if other < WRONG and reading != value]
        if self.affixes.sign in (Sign.POSITIVE, Sign.OPTIONAL):  # negating an unsigned literal is not a valid reading
            others = [reading for reading in others if reading >= 0]
        if support is WRONG and (certain := [reading for reading in others if readings[reading] is CERTAIN]):
            others = certain[:1]
        span, is_money = (
            (self.affixes.start, self.affixes.stop),
            self.affixes.has_currency or self._last_group_width == 2,
        )
        return Match(span, support, tuple(others) if support else (), is_rescaled=is_rescaled, is_money=is_money)

    def _may_be_decimal_shift(self, value: Decimal, number_format: NumberFormat) -> bool:
        """Return whether `value` may be this literal with a shifted decimal point, excluding unit conversions."""
        has_unit = self.affixes.is_weak_magnitude or (self.affixes.unit and not self.affixes.exponent)
        if has_unit or self.affixes.is_code or number_format.exponents:
            return False
        if self.affixes.exponent and len(get_digit_key(self.digits)) >= _MIN_SHIFT_DIGITS:
            return True
        head, *groups = re.split(r"\D", self.digits)
        is_plain = re.fullmatch(r"\d*\.?\d+|.*[^\d.,'\s].*", self.digits)
        return not is_plain and abs(value) in (Decimal(head + "".join(groups)), Decimal(f"{head}.{''.join(groups)}"))

    def _get_reading_options(
        self, conventions: Conventions, number_format: NumberFormat
    ) -> tuple[_Options[Decimal], _Options[int], _Options[int]]:
        return (
            self.get_separator_options(conventions, number_format),
            self._get_exponent_options(conventions, number_format),
            self._get_sign_options(conventions, number_format),
        )

    def get_separator_options(self, conventions: Conventions, number_format: NumberFormat) -> _Options[Decimal]:
        if len(self.values) < 2:
            return [(value, CERTAIN) for value in self.values.values()]
        point, comma = self.values["."], self.values[","]
        if separator := conventions.decimal_separator:
            return [(point, CERTAIN), (comma, WRONG)] if separator == "." else [(comma, CERTAIN), (point, WRONG)]
        fractional, grouped = sorted((point, comma))
        likely, affixes = conventions.likely_decimal_separator, self.affixes
        # Amounts and counts do not have 3 decimals, except for fuel prices and forms such as "$1.125 million".
        is_whole = number_format.is_integer or affixes.has_currency
        if "," in self.digits:
            is_grouped = likely != "," or (is_whole and not affixes.exponent)
            return [(grouped, CERTAIN if is_grouped else AMBIGUOUS), (fractional, AMBIGUOUS)]
        if affixes.exponent and likely == ".":
            return [(fractional, CERTAIN), (grouped, AMBIGUOUS)]
        if is_whole and likely == "," and not affixes.exponent:
            return [(grouped, CERTAIN), (fractional, AMBIGUOUS)]
        return [(fractional, AMBIGUOUS), (grouped, AMBIGUOUS)][:: -1 if likely == "," else 1]

    def _get_exponent_options(self, conventions: Conventions, number_format: NumberFormat) -> _Options[int]:
        affixes, exponent = self.affixes, self.affixes.exponent
        options: _Options[int] = [(0, CERTAIN)]
        if affixes.is_percentage:
            options.append((-2, CERTAIN))
        elif exponent and affixes.is_weak_magnitude:
            is_unit = self.text[self.span[1] : affixes.stop].strip() in ("m", "mm", "mi", "L", "b", "T", "tn", "bin")
            options = (
                [(0, CERTAIN), (exponent, CERTAIN)]
                if is_unit and not affixes.has_currency
                else [(exponent, CERTAIN), (0, AMBIGUOUS)]
            )
        elif exponent:
            options = [(exponent, CERTAIN), (0, WRONG)]
        elif conventions.scale and not affixes.unit and not re.fullmatch(r"\d\d?|(?:19|20)\d\d", self.digits):
            exponent, options = conventions.scale, [(conventions.scale, CERTAIN), (0, AMBIGUOUS)]
            if _PER_SHARE.search(self.text, *get_line_span(self.text, self.span[0])):
                exponent, options = 0, [(0, CERTAIN)]
        if not number_format.exponents:
            return options
        converted = [(exponent - unit, CERTAIN) for unit in number_format.exponents]
        needs_conversion = exponent or (-2 in number_format.exponents and affixes.has_currency)
        return converted + [(power, AMBIGUOUS) for power, _ in options] if needs_conversion else options + converted

    def _get_sign_options(self, conventions: Conventions, number_format: NumberFormat) -> _Options[int]:
        sign = self.affixes.sign
        if sign in (Sign.BRACKETED, Sign.BRACKETED_CELL):
            is_declared = conventions.negative_brackets or number_format.sign == "signed"
            is_settled = is_declared or (
                sign is Sign.BRACKETED_CELL and str(self._last_group_width) in conventions.plain_amount_widths
            )
            sign = Sign.NEGATIVE if is_settled else Sign.UNCLEAR
        is_sign_implied = number_format.sign == "signed" and not conventions.has_signed_amounts
        if sign is Sign.OPTIONAL or (sign is Sign.POSITIVE and is_sign_implied):
            return [(1, CERTAIN), (-1, CERTAIN)]
        if sign is Sign.POSITIVE:
            return [(1, CERTAIN), (-1, AMBIGUOUS)]
        if number_format.sign == "absolute":
            return [(1, CERTAIN), (-1, CERTAIN)]
        return [(-1, CERTAIN), (1, AMBIGUOUS if sign is Sign.UNCLEAR or number_format.sign == "directed" else WRONG)]


def parse_number(text: str, conventions: Conventions = NO_CONVENTIONS, *, allow_unit: bool = True) -> list[Decimal]:
    """Return the possible values of the whole `text`, most likely first. Only a currency or unit is dropped."""
    text = fold_characters(text).strip().removeprefix("+").removesuffix(".")
    if (fraction := numerals.parse_fraction(text.lstrip("-−")) if "/" in text else None) is not None:
        return [-fraction if text[0] in "-−" else fraction]
    if not (match := NUMERAL.search(text)):
        return []
    literal = NumberLiteral.from_match(match)
    affixes = literal.affixes
    unit, suffix = text[affixes.outer_stop :].strip().lower(), text[match.end() : affixes.stop]
    if affixes.outer_start or (unit and not (allow_unit and unit in load_lexicon().units)):
        return []
    if (
        (affixes.is_percentage and not (allow_unit and "%" in affixes.unit))
        or (unit and affixes.has_currency)
        or re.search("[多余]", suffix)
    ):
        return []
    exponent = affixes.exponent
    if affixes.is_weak_magnitude and suffix not in ("k", "K", "M", "B", " grand"):
        if not (allow_unit and suffix.strip() in ("mm", "mi", "L")):
            return []  # 300 K and 5m may be a unit or a magnitude
        exponent = 0
    is_negative = affixes.sign is Sign.NEGATIVE or "(" in text or text[0] in "-−–" or text.endswith("-")
    if affixes.sign is not Sign.POSITIVE and not is_negative:
        return []
    options = literal.get_separator_options(conventions, PLAIN_FORMAT)
    sign = -1 if affixes.sign is not Sign.POSITIVE else 1
    return [_compose_value(value, exponent, sign) for value, support in options if support < WRONG]


def format_number(value: Decimal, max_length: int = 100) -> str:
    """Format `value` as a JSON number, in scientific notation only if it exceeds `max_length` characters."""
    return f"{value:f}" if abs(value.adjusted()) < max_length else f"{value:e}"


def _compose_value(magnitude: Decimal, exponent: int, sign: int) -> Decimal:
    """Apply `exponent` and `sign` to `magnitude` exactly. `Decimal` arithmetic would round to 28 digits."""
    _, digits, shift = magnitude.as_tuple()
    shift = int(shift) + exponent
    while exponent > 0 and shift < 0 and len(digits) > 1 and digits[-1] == 0:
        digits, shift = digits[:-1], shift + 1
    return Decimal((sign < 0 and any(digits), digits, shift))
