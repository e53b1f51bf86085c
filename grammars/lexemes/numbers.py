"""Rules for JSON numbers of any precision with exact bounds and `multipleOf`. Only a bound limits the digit count."""

import math
from collections import defaultdict
from fractions import Fraction
from itertools import count as count_from
from typing import NamedTuple

from grammars.cache import cache_per_owner
from grammars.errors import InexactGrammarError
from grammars.lexemes.string_constraints import get_min_limit
from grammars.rules.chars import DIGIT, Chars
from grammars.rules.traversal import map_children
from grammars.rules.tree import NOTHING, Alt, Expr, Repeat, Rule, alt, build_char_class, lexeme, optional, repeat, seq

_FLOAT_LIMIT = 10**15  # above this, a trailing ".0" would round an integer
_NEGATIVE_POWERS = range(5, 31)  # the powers of 0.1 at which serializers use scientific notation
Bound = tuple[Fraction, bool]  # the limit, and whether it is itself excluded

# Scientific notation is limited to the range of a float.
_MIN_MAGNITUDE: Bound = Fraction("3e-324"), False
_MAX_MAGNITUDE: Bound = Fraction("1.7977e308"), True
_ZERO: Bound = Fraction(0), False
_DIGITS = repeat(DIGIT)
_PADDING = repeat("0", 0, 2)  # of an exponent
_MAX_MANTISSA_DIGITS = 17  # after the decimal point; exceeds float precision
_E = Chars.from_chars("eE")
_NONZERO_DIGIT = Chars.from_range("1", "9")
_MAX_STATES = 600
_TRACKED_DIGITS = 20  # of a multiple with no upper bound, where every digit changes the remainder


def _count_decimal_places(value: Fraction) -> int:
    return next(places for places in count_from() if 10**places % value.denominator == 0)


@cache_per_owner
def build_number(low: Bound | None, high: Bound | None, step: Fraction | None, *, point: bool) -> tuple[Expr, bool]:
    """Return `(expr, relaxed)`; if `relaxed`, long numbers may violate `step`. `point` allows ".0" on integers."""
    if low is None and high is None and (step is None or (step == 1 and not point)):
        return INTEGER if step else NUMBER, False
    words = [word for bound, word in ((low, "from"), (high, "to")) if bound for word in (word, _format_limit(bound[0]))]
    name = "-".join(["integer" if step and step.denominator == 1 else "number", *words])
    if step is None:
        low, high = low and _adjust_for_rounding(low, 1), high and _adjust_for_rounding(high, -1)
    steps = _StepBuilder(step, point) if step else None
    build_magnitudes = steps.build_range if steps else _build_decimals
    positive = build_magnitudes(max(low or _ZERO, _ZERO), high)
    negative: Expr = NOTHING
    if low is None or low[0] < 0:
        nearest = (-high[0], high[1]) if high else _ZERO
        negative = build_magnitudes(max(nearest, (Fraction(0), not point)), low and (-low[0], low[1]))
    relaxed = steps is not None and (steps.padded.relaxed or steps.unpadded.relaxed)
    return lexeme(name, alt(positive, seq("-", negative))), relaxed


def get_decimal_unit(step: Fraction) -> Fraction:
    """Return the largest power of ten, at most 1, that divides `step`."""
    return Fraction(1, 10 ** _count_decimal_places(step))


def _format_limit(limit: Fraction) -> str:
    return f"{'minus-' if limit < 0 else ''}{abs(limit.numerator if limit.denominator == 1 else float(limit))}"


def _adjust_for_rounding(bound: Bound, direction: int) -> Bound:
    """Tighten an exclusive `bound` that is a float to the adjacent float: 0.99999999999999999 parses as 1."""
    limit, excluded = bound
    if excluded and 0 < abs(limit) < 1e300 and Fraction(repr(float(limit))) == limit:
        return Fraction(repr(math.nextafter(limit, direction * math.inf))), False
    return bound


class _Multiples:
    """Builds rules for the unsigned multiples of `modulus`, with the decimal point `places` digits from the right."""

    def __init__(self, places: int, modulus: int, *, padded: bool) -> None:
        self._places = places
        self._modulus = modulus
        self._padding = repeat("0") if padded else ""
        self._cache: dict[tuple[int, int, int, int], Expr] = {}
        # The number of trailing digits that determine the remainder. None for a modulus such as 3, where all do.
        self._suffix_length = next((n for n in range(places, places + 12) if 10**n % modulus == 0), None)
        self.relaxed = False  # whether the rules accept some long numbers that are not multiples

    def build_range(self, low: int, high: int | None) -> Expr:
        """Return an `Expr` for the multiples in [`low`, `high`], both in units of the last decimal place."""
        if high is None:
            return self._build_unbounded_range(low)
        if low > high:
            return NOTHING
        places, suffix_length = self._places, self._suffix_length
        options = [seq("0", self._build_suffix(places, low, min(high, 10**places - 1), 0))]
        middle_counts = []  # middle-digit counts for which every number is in range
        for count in range(places + 1, len(str(high)) + 1):
            start, stop = 10 ** (count - 1), 10**count - 1
            if suffix_length is not None and count > suffix_length and low <= start and stop <= high:
                middle_counts.append(count - suffix_length - 1)
            else:
                options.append(self._build_nonempty_suffix(count, max(low, start), min(high, stop), 0))
        if middle_counts and suffix_length is not None:
            ending = self._build_suffix(suffix_length, 0, 10**suffix_length - 1, 0)
            options.insert(1, seq(_NONZERO_DIGIT, repeat(DIGIT, middle_counts[0], middle_counts[-1]), ending))
        return alt(*options)

    def _build_unbounded_range(self, low: int) -> Expr:
        if (suffix_length := self._suffix_length) is None:
            width = max(len(str(low)) + 1, self._places + 1, _TRACKED_DIGITS)
            longer = _Multiples(self._places, 1, padded=bool(self._padding)).build_range(10**width, None)
            self.relaxed = True
        else:
            width = max(len(str(low - 1)) if low > 1 else 0, suffix_length)
            ending = self._build_suffix(suffix_length, 0, 10**suffix_length - 1, 0)
            longer = seq(_NONZERO_DIGIT, repeat(DIGIT, width - suffix_length), ending)
        return alt(self.build_range(low, 10**width - 1), longer)

    def _build_suffix(self, count: int, low: int, high: int, remainder: int) -> Expr:
        """Return an `Expr` for the last `count` digits in [`low`, `high`] with `remainder`; final zeros optional."""
        if low + (remainder - low) % self._modulus > high:
            return NOTHING
        if count == 0:
            return self._padding if self._places or not self._padding else optional(seq(".", repeat("0", 1)))
        key = count, low, high, remainder
        if key not in self._cache:
            if len(self._cache) > _MAX_STATES and self._modulus > 1:
                raise InexactGrammarError
            expr = self._build_nonempty_suffix(*key)
            if self._modulus > 1 and isinstance(expr, Alt):
                expr = lexeme("multiple", expr)
            if count == self._places:
                expr = seq(".", expr)
            self._cache[key] = optional(expr) if count <= self._places and low == remainder == 0 else expr
        return self._cache[key]

    def _build_nonempty_suffix(self, count: int, low: int, high: int, remainder: int) -> Expr:
        """Return the `Expr` of `_build_suffix`, excluding the empty string."""
        if self._modulus == 1 and (run := self._build_digit_run(count, low, high)) is not None:
            return run
        unit = 10 ** (count - 1)
        digits = defaultdict(list)
        for digit in range(low // unit, high // unit + 1):
            place_value = digit * unit
            bounds = max(low - place_value, 0), min(high - place_value, unit - 1)
            digits[self._build_suffix(count - 1, *bounds, (remainder - place_value) % self._modulus)].append(str(digit))
        return alt(*(seq(build_char_class(Chars.from_chars(leading)), rest) for rest, leading in digits.items()))

    def _build_digit_run(self, count: int, low: int, high: int) -> Expr | None:
        """Return a flat repetition, which avoids one nested group per digit, or None if the range has no such form."""
        max_value, places = 10**count - 1, self._places
        if count > places and (low, high) == (0, max_value):
            return seq(repeat(DIGIT, count - places, count - places), self._build_suffix(places, 0, 10**places - 1, 0))
        if count <= places and low == 0 and high in (0, max_value):
            return seq(repeat(DIGIT if high else "0", 1, count), self._padding)
        return None


class _StepBuilder:
    def __init__(self, step: Fraction, point: bool) -> None:
        self._places = _count_decimal_places(step)
        self._modulus = int(step * 10**self._places)
        self._point = point
        self.padded = _Multiples(self._places, self._modulus, padded=point)
        self.unpadded = _Multiples(self._places, self._modulus, padded=False)

    def build_range(self, low: Bound, high: Bound | None) -> Expr:
        start, stop = self._convert_to_units(low, 1), None if high is None else self._convert_to_units(high, -1)
        if self._point and not self._places:
            short = self.padded.build_range(start, get_min_limit(stop, _FLOAT_LIMIT - 1))
            return alt(short, self.unpadded.build_range(max(start, _FLOAT_LIMIT), stop))
        options = [self.padded.build_range(start, stop)]
        for power in _NEGATIVE_POWERS:
            if (places := self._places - power) >= 0:
                mantissas = _Multiples(places, self._modulus, padded=True)
                mantissa = mantissas.build_range(max(start, 10**places), get_min_limit(stop, 10 ** (places + 1) - 1))
                options.append(seq(mantissa, _build_exponent(-power, -power)))
        return alt(*options)

    def _convert_to_units(self, bound: Bound, direction: int) -> int:
        """Return the inclusive integer limit for `bound`, in units of the last decimal place."""
        units: Fraction = direction * bound[0] * 10**self._places
        return direction * (math.floor(units) + 1 if bound[1] else math.ceil(units))


class _FractionBound(NamedTuple):
    """A bound on the fractional digits of a number."""

    digits: str = ""  # without trailing zeros
    excluded: bool = False

    def drop_digits(self, count: int) -> "_FractionBound":
        return _FractionBound(self.digits[count:], self.excluded)

    @property
    def zero_count(self) -> int:
        return len(self.digits) - len(self.digits.lstrip("0"))


def _build_decimals(low: Bound, high: Bound | None) -> Expr:
    """Return an `Expr` that accepts decimals from `low` to `high`, in positional or scientific notation."""
    if high and (low[0] > high[0] or (low[0] == high[0] and (low[1] or high[1]))):
        return NOTHING
    # With a one-sided bound, an exponent that moves away from it may follow any mantissa that is in range.
    any_exponent = alt(NOTHING if high else _POSITIVE_EXPONENT, NOTHING if low[0] else _NEGATIVE_EXPONENT)
    return alt(seq(_build_positional(low, high), optional(any_exponent)), _limit_mantissa(_build_scientific(low, high)))


def _build_exponent(low: int, high: int) -> Expr:
    """Return an `Expr` that accepts an exponent from `low` to `high`, including the `e` or `E`."""
    negative = seq("-", _PADDING, _build_integers(max(-high, 0), -low))
    return seq(_E, alt(negative, seq(optional("+"), _PADDING, _build_integers(max(low, 0), high))))


def _build_integers(low: int, high: int | None) -> Expr:
    return _Multiples(0, 1, padded=False).build_range(low, high)


def _build_scientific(low: Bound, high: Bound | None) -> Expr:
    low, high = max(low, _MIN_MAGNITUDE), high if high and high[0] < _MAX_MAGNITUDE[0] else _MAX_MAGNITUDE
    if low[0] > high[0]:
        return NOTHING
    (first, lower), (last, upper) = _normalize_bound(low), _normalize_bound(high)
    if first == last:
        return seq(_build_positional(lower, upper), _build_exponent(first, first))
    one, ten = (Fraction(1), False), (Fraction(10), True)
    parts = [(lower, ten, first, first), (one, ten, first + 1, last - 1), (one, upper, last, last)]
    return alt(*(seq(_build_positional(start, stop), _build_exponent(*powers)) for start, stop, *powers in parts))


def _limit_mantissa(expr: Expr) -> Expr:
    """Limit the mantissa length of `expr`. Under a maximum of 1, `8.0` could otherwise repeat zeros indefinitely."""
    if isinstance(expr, Repeat) and expr.high is None:
        return repeat(expr.item, expr.low, _MAX_MANTISSA_DIGITS)
    return map_children(expr, _limit_mantissa)


def _normalize_bound(bound: Bound) -> tuple[int, Bound]:
    """Return the base-10 exponent and the mantissa of `bound`."""
    limit, excluded = bound
    power = len(str(limit.numerator)) - len(str(limit.denominator))
    power -= limit < Fraction(10) ** power
    return power, (limit / Fraction(10) ** power, excluded)


def _build_positional(low: Bound, high: Bound | None) -> Expr:
    first, lower = _split_bound(low)
    last, upper = _split_bound(high) if high else (None, None)
    if first == last:
        return seq(str(first), _build_fraction(lower, upper))
    options = [] if lower == _FractionBound() else [seq(str(first), _build_fraction(lower, None))]
    options.append(seq(_build_integers(first + len(options), None if last is None else last - 1), _ANY_FRACTION))
    return alt(*options, seq(str(last), _build_fraction(_FractionBound(), upper)) if upper else NOTHING)


def _split_bound(bound: Bound) -> tuple[int, _FractionBound]:
    limit, excluded = bound
    places = _count_decimal_places(limit)
    return math.floor(limit), _FractionBound(str(int(limit % 1 * 10**places)).zfill(places).rstrip("0"), excluded)


def _build_fraction(low: _FractionBound, high: _FractionBound | None, start: str = ".") -> Expr:
    """Return an `Expr` for `start` followed by fractional digits. It is optional if the range includes zero."""
    digits = seq(start, _build_digits(low, high))
    return optional(digits) if _includes_zero(low, high) else digits


def _includes_zero(low: _FractionBound, high: _FractionBound | None) -> bool:
    return low == _FractionBound() and high != _FractionBound("", excluded=True)


def _build_digits(low: _FractionBound, high: _FractionBound | None) -> Expr:
    if high is None and not low.digits:
        return seq(repeat("0"), _NONZERO_DIGIT, _DIGITS) if low.excluded else repeat(DIGIT, 1)
    if high and not high.digits:
        return repeat("0", 1) if _includes_zero(low, high) else NOTHING
    # Consume leading zeros in one step; otherwise 1e-300 would nest one group per zero.
    if zero_count := min(tail.zero_count for tail in (low, high) if tail and tail.digits):
        rest = _build_digits(low.drop_digits(zero_count), high and high.drop_digits(zero_count))
        after_zeros = seq(repeat("0", zero_count, zero_count), rest)
        if high is None:
            return alt(seq(repeat("0", 0, zero_count - 1), _NONZERO_DIGIT, _DIGITS), after_zeros)
        return alt(repeat("0", 1, zero_count) if _includes_zero(low, high) else NOTHING, after_zeros)
    first, last = int(low.digits[:1] or 0), int(high.digits[0]) if high else 10
    if high and first == last:
        return seq(str(first), _build_fraction(low.drop_digits(1), high.drop_digits(1), ""))
    return alt(
        seq(str(first), _build_fraction(low.drop_digits(1), None, "")),
        seq(build_char_class(Chars.from_chars(map(str, range(first + 1, last)))), _DIGITS),
        seq(str(last), _build_fraction(_FractionBound(), high.drop_digits(1), "")) if high else NOTHING,
    )


_ANY_FRACTION = _build_fraction(_FractionBound(), None)
_POWER = Rule("power", seq(_PADDING, optional(Chars.from_chars("12")), repeat(DIGIT, 1, 2)), lexeme=True)
_POSITIVE_EXPONENT = lexeme("growing", seq(_E, optional("+"), _POWER))
_NEGATIVE_EXPONENT = lexeme("shrinking", seq(_E, "-", _POWER))
INTEGER = Rule("integer", seq(optional("-"), _Multiples(0, 1, padded=False).build_range(0, None)), lexeme=True)
NUMBER = Rule("number", seq(optional("-"), _build_decimals(_ZERO, None)), lexeme=True)
