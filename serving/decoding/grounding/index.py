"""The index of an input's literals. It is built lazily, in time linear in the input."""

import re
from bisect import bisect_right
from calendar import monthrange
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import cached_property
from itertools import islice

from serving.decoding.grounding import numerals, times
from serving.decoding.grounding.conventions import (
    NO_CONVENTIONS,
    Conventions,
    get_locale_conventions,
    infer_conventions,
    parse_declarations,
)
from serving.decoding.grounding.dates import DateLiteral, find_dates
from serving.decoding.grounding.numbers import (
    NUMERAL,
    PLAIN_FORMAT,
    NumberFormat,
    NumberLiteral,
    get_digit_key,
    parse_digits,
    split_numeral,
)
from serving.decoding.grounding.readings import Match, Support
from serving.decoding.grounding.text import Span, fold_characters, normalize_alphanumeric
from serving.decoding.values.trees import is_number

_MIN_DISTINCT_LENGTH = 6  # letters and digits: a longer run does not occur in the input by chance
_MAX_CANDIDATES = 500  # maximum words or numbers compared with one value
_MAX_NUMERAL_LENGTH = 4000
_WORD = re.compile(r"(?:[^\W\u3040-\u9fff][-+@./]?)*[^\W\u3040-\u9fff]\+*")
_MAX_YEARLESS_DAYS = 92  # maximum distance to a full date that supplies a missing year
_MONTH_END = re.compile(r"(?i)\b(?:end of|ende|fin)\b|月[底末]")
_NEXT_CELL = re.compile(r",\S")
_YEAR = re.compile(r"(?<![\d.,])(?:1[5-9]|20)\d\d(?!\d|[.,]\d)")


class InputIndex:
    """`context` is other request text, such as a system message. Its literals ground values but have no spans.

    The index of a chunk inherits its conventions from `document`, the index of the whole text.
    """

    def __init__(
        self, input_text: str, locale: str | None = None, context: str = "", document: "InputIndex | None" = None
    ) -> None:
        self.input_text, self.context = input_text, context
        self.raw_text = f"{input_text}\n\n{context}" if context else input_text
        self._locale_conventions, self._document = get_locale_conventions(locale), document

    @cached_property
    def text(self) -> str:
        return fold_characters(self.raw_text)

    @cached_property
    def inferred_conventions(self) -> Conventions:
        """The inferred conventions. Those of the input take precedence, since `context` may use another locale."""
        if self._document:
            return self._document.inferred_conventions
        length = len(self.input_text)
        orders = {literal.proven_order for literal in self.dates if literal.span[0] < length}
        own = infer_conventions(self.text[:length], {order for order in orders if order})
        if not self.context:
            return own
        if re.search(r"\d", self.input_text):
            return own | parse_declarations(self.context)
        return infer_conventions(self.text, {literal.proven_order or "" for literal in self.dates} - {""})

    def get_conventions(self, declared: Conventions = NO_CONVENTIONS) -> Conventions:
        """Merge the locale's, the `declared` and the inferred conventions, in that order of precedence."""
        return self._locale_conventions | declared | self.inferred_conventions

    def match_number(
        self, value: Decimal, conventions: Conventions, number_format: NumberFormat = PLAIN_FORMAT
    ) -> list[Match]:
        """Return the number literals that `value` matches as a reading or a misreading, sorted by offset."""
        key, matches = get_digit_key(f"{value:e}"), list[Match]()
        for literal, whole in self._iter_numerals(key):
            if self.is_in_date(literal.span) or (literal.affixes.is_code and not number_format.is_integer):
                continue
            match = literal.match_value(value, conventions, number_format)
            if match and whole:
                match = self._match_fragment(match, literal, whole, conventions)
            # A misreading of a whole numeral is not a reading of its first fragment.
            if match and not (match.is_fragment and matches and matches[-1].span[0] == match.span[0]):
                matches.append(match)
        if not any(match.support is Support.CERTAIN for match in matches):
            spelled = (literal.match_value(value, conventions, number_format) for literal in self._spelled.get(key, ()))
            matches += [match for match in spelled if match and not match.is_rescaled]
        return sorted(matches, key=lambda match: match.span)

    def match_date(self, value: date, conventions: Conventions) -> list[Match]:
        """Return the date literals that `value` matches as a reading or a misreading, sorted by offset."""
        keys = frozenset((value.month, value.day)), frozenset((value.month, None))
        literals = (literal for key in keys for literal in self._dates_by_key.get(key, ()))
        matches = list(filter(None, (self._match_date(literal, value, conventions) for literal in literals)))
        if not matches and (value.month, value.day) == (1, 1):
            year = re.search(rf"(?<![\d.,/-]){value.year}(?![.,/-]?\d)", self.text)
            return [Match(year.span(), Support.OVERPRECISE)] if year and not self.is_in_date(year.span()) else []
        return sorted(matches, key=lambda match: match.span)

    def is_in_date(self, span: Span) -> bool:
        spans = self._date_spans
        index = bisect_right(spans, (span[0], len(self.text)))
        return index > 0 and spans[index - 1][1] >= span[1]

    def contains_value(self, value: object) -> bool:
        """Return whether the input contains `value`, a JSON scalar or `Decimal`, in any format and with either sign."""
        if is_number(value) or isinstance(value, Decimal):
            number = Decimal(str(value))
            matches = self.match_number(number, self.get_conventions(), NumberFormat(sign="absolute", is_integer=True))
            return any(not match.is_rescaled and not match.is_fragment for match in matches) or number in self.years
        if not isinstance(value, str):
            return False
        if len(normalize_alphanumeric(value)) >= _MIN_DISTINCT_LENGTH:
            return self.contains_substring(value)
        words = r"[\W_]*".join(re.findall(r"[^\W_]+", fold_characters(value).casefold()))
        return bool(words) and re.search(rf"(?<![a-z0-9]){words}(?![a-z0-9])", self.text.casefold()) is not None

    def contains_substring(self, text: str) -> bool:
        """Return whether the alphanumeric form of `text` is a substring of the input's alphanumeric form."""
        return normalize_alphanumeric(text) in self._alphanumeric_text

    def contains_digits_of(self, text: str) -> bool:
        """Return whether the input contains `text`, or digit runs that cover over half of its digits (at least 2)."""
        runs = re.findall(r"\d+", fold_characters(text))
        stated_length = sum(len(run) for run in runs if run.lstrip("0") in self._digit_runs)
        return self.contains_value(text) or 2 * stated_length > max(sum(map(len, runs)), 3)

    def contains_grouped_numeral(self, numeral: str) -> bool:
        """Return whether the input contains `numeral` with group separators, and not as part of a longer list."""
        is_present = re.search(rf"(?<![\[\d])(?<!\d[.,]|\w\(){re.escape(numeral)}(?![.,]?\d)", self.text)
        return is_present is not None and re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", numeral) is not None

    @cached_property
    def words(self) -> list[str]:
        return list(dict.fromkeys(_WORD.findall(self.text)))[:_MAX_CANDIDATES]

    @cached_property
    def numbers(self) -> dict[str, Decimal]:
        """The most likely reading of each numeral, keyed by its signed source text."""
        numbers, conventions = {}, self.get_conventions()
        for match in islice(NUMERAL.finditer(self.text), _MAX_CANDIDATES):
            if (literal := NumberLiteral.from_match(match)).values and not self.is_in_date(literal.span):
                value = next(iter(literal.get_readings(conventions)))
                suffix = (
                    self.text[match.end() : literal.affixes.stop]
                    if value not in literal.values.values() and value > 0
                    else ""
                )
                numbers["-" * (value < 0) + match[0] + suffix] = value
        return numbers

    @cached_property
    def spelled_numbers(self) -> list[Decimal]:
        return [literal.values[""] for literals in self._spelled.values() for literal in literals]

    @cached_property
    def dates(self) -> list[DateLiteral]:
        return find_dates(self.text)

    @cached_property
    def times(self) -> dict[time, Span]:
        """The times of day in the input, without time zones."""
        found = [*times.find_times(self.text), *times.find_times(numerals.convert_cjk_numerals(self.text))]
        return {time_of_day.replace(tzinfo=None): span for span, time_of_day in reversed(found)}

    @cached_property
    def years(self) -> list[int]:
        years = {int(year) for year in _YEAR.findall(self.text)} | {day.year for day in self.full_dates}
        return sorted(years.union(self._document.years if self._document else ()))

    @cached_property
    def full_dates(self) -> dict[date, Span]:
        """The most likely reading of each literal that has a year, a month and a day, in calendar order."""
        conventions = self.get_conventions()
        literals = (literal for literal in reversed(self.dates) if literal.is_distinct)
        return dict(
            sorted(
                {
                    day: literal.span for literal in literals for day in islice(literal.get_readings(conventions), 1)
                }.items()
            )
        )

    @cached_property
    def max_digit_run(self) -> int:
        return max(map(len, re.findall(r"\d+", self.text)), default=0)

    def _match_date(self, literal: DateLiteral, value: date, conventions: Conventions) -> Match | None:
        fields, (start, stop) = literal.candidates[0], literal.span
        if fields.day is None:
            if (int(fields.year or 0), fields.month) != (value.year, value.month):
                return None
            is_month_end = value.day == monthrange(value.year, value.month)[1]
            is_stated = is_month_end and _MONTH_END.search(self.text, max(start - 12, 0), stop + 1)
            return Match(literal.span, Support.CERTAIN if is_stated else Support.OVERPRECISE)
        readings = literal.get_readings(conventions, value.year)
        if (support := readings.get(value)) is None:
            numbers = {int(fields.year or 0) % 100, fields.month, fields.day}
            is_permutation = fields.year and numbers >= {value.year % 100, value.month, value.day}
            if not (is_permutation and literal.is_distinct and self._is_transposition(value, readings, fields.year)):
                return None
            support = Support.WRONG
        if not fields.year:
            if not self._is_likely_year(value):
                return None
            support = min(support, Support.AMBIGUOUS)  # two numbers alone may also be an amount or a range
        others = [reading for reading, other in readings.items() if other < Support.WRONG and reading != value]
        if support is Support.WRONG:
            others = [reading for reading in others if readings[reading] is Support.CERTAIN] or others
        same_century = [reading for reading in others if reading.year // 100 == others[0].year // 100]
        return Match(literal.span, support, tuple(same_century) if support else ())

    def _is_likely_year(self, value: date) -> bool:
        """Return whether `value.year` is likely for a yearless literal. Dec 28 near Jan 14, 2026 is in 2025."""
        anchors = (self._document or self)._sorted_ordinals

        def is_near_anchor(ordinal: int) -> bool:
            position = bisect_right(anchors, ordinal - _MAX_YEARLESS_DAYS)
            return position < len(anchors) and anchors[position] < ordinal + _MAX_YEARLESS_DAYS

        ordinal = value.toordinal()
        return is_near_anchor(ordinal) or (
            value.year in self.years and not is_near_anchor(ordinal - 365) and not is_near_anchor(ordinal + 365)
        )

    @staticmethod
    def _is_transposition(value: date, readings: dict[date, Support], year: str | None) -> bool:
        """Return whether `value` swaps a reading's day and month, or takes its two-digit year from another field."""
        with suppress(ValueError):
            if value.replace(month=value.day, day=value.month) in readings:
                return True
        return len(year or "") == 2 and value.year % 100 not in {
            reading.year % 100 for reading, support in readings.items() if support < Support.WRONG
        }

    @staticmethod
    def _match_fragment(
        match: Match, fragment: NumberLiteral, whole: NumberLiteral, conventions: Conventions
    ) -> Match | None:
        if match.is_rescaled or re.match(r"0\d", fragment.digits):
            return None
        if " " in whole.digits and "." in fragment.digits:  # a decimal point rarely occurs with space separators
            return match
        span, reading = (whole.affixes.start, whole.affixes.stop), next(iter(whole.get_readings(conventions)))
        if "." in fragment.digits and whole.digits.startswith(f"{fragment.digits},"):  # 2.134 for 2.134,20
            return Match(span, Support.WRONG, (reading,))
        return Match(span, Support.AMBIGUOUS, (reading,), is_fragment=True) if match.support < Support.WRONG else None

    def _iter_numerals(self, key: str) -> Iterator[tuple[NumberLiteral, NumberLiteral | None]]:
        """Yield each numeral whose significant digits are `key`, and the enclosing numeral if it is a fragment."""
        for match, fragment_span in self._numerals_by_key.get(key, ()):
            literal = NumberLiteral.from_match(match)
            if fragment_span is None:
                if literal.values:
                    yield literal, None
            elif values := parse_digits(self.text[slice(*fragment_span)]):
                # An adjacent comma shows that the numeral's own commas separate cells, as in a CSV row.
                is_listed = self.text[match.start() - 1 : match.start()] == "," or _NEXT_CELL.match(
                    self.text, match.end()
                )
                is_separate = not literal.values or ("," in match[0] and is_listed)
                yield NumberLiteral(self.text, fragment_span, values), None if is_separate else literal

    @cached_property
    def _numerals_by_key(self) -> dict[str, list[tuple[re.Match[str], Span | None]]]:
        buckets = defaultdict[str, list[tuple[re.Match[str], Span | None]]](list)
        for match in NUMERAL.finditer(self.text):
            digits = match[0]
            if match.lastgroup:  # the digits of its value differ from those of its text
                digits = "".join(f"{value:e}" for value in NumberLiteral.from_match(match).values.values())
            if len(digits) <= _MAX_NUMERAL_LENGTH:
                buckets[get_digit_key(digits)].append((match, None))
            for offset, fragment in () if match.lastgroup else split_numeral(digits):
                start = match.start() + offset
                buckets[get_digit_key(fragment)].append((match, (start, start + len(fragment))))
        return buckets

    @cached_property
    def _spelled(self) -> dict[str, list[NumberLiteral]]:
        buckets = defaultdict[str, list[NumberLiteral]](list)
        input_text = self.text[: len(self.input_text)]
        # Instructions contain phrases such as "one object", so `context` is scanned only if it holds the document.
        for span, value in numerals.find_spelled_numbers(input_text if re.search(r"\d", input_text) else self.text):
            if not re.search(
                r"\d ?\Z", self.text[max(span[0] - 2, 0) : span[0]]
            ):  # else it is the magnitude of a numeral
                buckets[get_digit_key(f"{value:e}")].append(NumberLiteral(self.text, span, {"": value}))
        return buckets

    @cached_property
    def _dates_by_key(self) -> dict[frozenset[int | None], list[DateLiteral]]:
        """The date literals, indexed by month and day in either order."""
        buckets = defaultdict[frozenset[int | None], list[DateLiteral]](list)
        for literal in self.dates:
            for key in {frozenset((fields.month, fields.day)) for fields in literal.candidates}:
                buckets[key].append(literal)
        return buckets

    @cached_property
    def _sorted_ordinals(self) -> list[int]:
        return [day.toordinal() for day in self.full_dates]

    @cached_property
    def _date_spans(self) -> list[Span]:
        return [literal.span for literal in self.dates if literal.is_distinct and literal.candidates[0].day]

    @cached_property
    def _alphanumeric_text(self) -> str:
        return normalize_alphanumeric(self.text)

    @cached_property
    def _digit_runs(self) -> set[str]:
        return {run.lstrip("0") for run in re.findall(r"\d+", self.text)}
