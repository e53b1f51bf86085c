"""Date parsing for `InputIndex`, `Guard`, evaluation labels and spreadsheet cells."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import NamedTuple

from serving.decoding.grounding.conventions import Conventions
from serving.decoding.grounding.lexicon import load_lexicon
from serving.decoding.grounding.numerals import parse_cjk_numeral
from serving.decoding.grounding.readings import Support
from serving.decoding.grounding.text import NO_BREAK_SPACE, Span

_MAX_YEARS_AHEAD = 15  # a two-digit year that would be further in the future is probably in the last century
_ERA_OFFSETS = {"令和": 2018, "平成": 1988, "昭和": 1925, "民国": 1911, "民國": 1911}

_SPACE = f"[ {NO_BREAK_SPACE}]"
_START, _END = r"(?<!\d)(?<!\d[.,/])", r"(?!\d|[.,:/]\d(?!\d?[.,]\d\d\b))"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th|er|º|°|ª)?"
_MONTH = r"(?P<month>[^\W\d_]{3,15})"
_YEAR = rf"(?P<year>[12]\d{{3}}|'?\d\d(?![.,]\d|{_SPACE}?(?:%|[ap]m\b))){_END}"
_GAP = rf"(?:\.?{_SPACE}{{1,2}}|[./-])?"
_CJK_NUMBER = "[0-9〇零一二三四五六七八九十壹贰叁肆伍陆柒捌玖拾]"
_NUMERIC_DATE = re.compile(
    r"(?<!\d)(?<!\d[./])(?P<first>\d{4}|\d\d?)(?P<separator>[./-]|\. | / )(?P<second>\d\d?)(?P=separator)"
    r"(?P<third>\d{4}|\d\d?)(?!\d|[./]\d)"
)
_CJK_DATE = re.compile(
    rf"(?:(?P<era>{'|'.join(_ERA_OFFSETS)})? ?(?<!\d)(?P<year>{_CJK_NUMBER}{{1,4}}|元) ?[年년] ?)?"
    rf"(?<!\d)(?P<month>{_CJK_NUMBER}{{1,3}}) ?[月월]"
    rf"(?: ?(?P<day>{_CJK_NUMBER}{{1,3}})(?: ?[日号號일]|(?![\d.,:点时元])))?"
)
_NAMED_DATES = [
    re.compile(rf"{_START}(?P<year>[12]\d{{3}}){_GAP}{_MONTH}{_GAP}{_DAY}{_END}"),
    re.compile(rf"{_START}{_DAY}{_GAP}(?:(?:day )?of |de )?{_MONTH}(?:\.?,?{_GAP}(?:del? )?{_YEAR})?"),
    re.compile(rf"(?<![^\W\d_]){_MONTH}{_GAP}(?:the )?{_DAY}(?!\d|[.:]\d)(?:(?:,{_SPACE}?|{_SPACE}|[/-]){_YEAR})?"),
    re.compile(rf"(?<![^\W\d_]){_MONTH},?{_GAP}(?:of |del? )?(?P<year>[12]\d{{3}}){_END}"),
]
_DAY_RANGES = [  # the day that is not next to the month, as in 3-5 March 2026 and March 3-5, 2026
    re.compile(rf"{_START}{_DAY}\.? ?(?:[-–]|to|bis) ?\d\d?\w{{0,2}}{_GAP}{_MONTH},? (?P<year>[12]\d{{3}})"),
    re.compile(rf"(?<![^\W\d_]){_MONTH}{_GAP}\d\d?\w{{0,2}} ?(?:[-–]|to) ?{_DAY},? (?P<year>[12]\d{{3}})"),
]
_CODE_OR_AMOUNT = re.compile(r"\d[-,]\Z")
_COMPACT_DATE = re.compile(r"(?<![\d.,])(?P<year>(?:19|20)\d\d)(?P<month>[01]\d)(?P<day>[0-3]\d)(?![.,]?\d)")
_NUMERIC_MONTHS = [
    re.compile(rf"{_START}(?<!-)(?P<month>\d\d?)[./-](?P<year>(?:19|20)\d\d){_END}"),
    re.compile(rf"{_START}(?P<year>(?:19|20)\d\d)[./-](?P<month>\d\d?)(?![\d./-]?\d)"),
]
_YEARLESS_DATE = re.compile(rf"{_START}(?<!\d-)(?P<first>\d\d?)(?P<separator>[./-])(?P<second>\d\d?)(?!\d|[./-]\d)")


class DateFields(NamedTuple):
    """One assignment of a literal's numbers to year, month and day. A missing field is None."""

    year: str | None  # the century of a two-digit year is undetermined
    month: int
    day: int | None
    order: str = ""  # DMY, MDY or YMD, if the literal has several candidates


class DateLiteral(NamedTuple):
    span: Span
    candidates: tuple[DateFields, ...]  # valid calendar dates only
    separator: str = ""
    is_distinct: bool = False  # the literal can only be parsed as a date

    def get_readings(self, conventions: Conventions, default_year: int | None = None) -> dict[date, Support]:
        """Map each candidate date to its `Support` under `conventions`, in descending order of likelihood."""
        readings: dict[date, Support] = {}
        for fields, support in sorted(self._rank_candidates(conventions), key=lambda item: item[1]):
            for year, year_support in _expand_year(fields.year or str(default_year or "")):
                with suppress(ValueError):
                    if fields.day:
                        readings.setdefault(date(year, fields.month, fields.day), max(support, year_support))
        return dict(sorted(readings.items(), key=lambda item: item[1]))

    def _rank_candidates(self, conventions: Conventions) -> list[tuple[DateFields, Support]]:
        by_order = {fields.order: fields for fields in self.candidates}
        settled, likely = conventions.date_order, conventions.likely_date_order
        if settled not in by_order and self.separator == "." and not (likely == "YMD" and likely in by_order):
            settled = "DMY"  # no locale uses MDY order with dot separators
        if settled in by_order:
            other_support = {"YMD": Support.AMBIGUOUS} if self.separator == "-" else {}  # 26-03-04 is usual in Sweden
            supports = {order: other_support.get(order, Support.WRONG) for order in by_order} | {
                settled: Support.CERTAIN
            }
            return [(fields, supports[fields.order]) for fields in self.candidates]
        # By default, a two-digit year is the last field.
        usual = {fields[:3] for fields in self.candidates if fields.order != "YMD"} or {self.candidates[0][:3]}
        preferred = {by_order[likely][:3]} if likely in by_order else usual if len(usual) == 1 else set()
        return [
            (fields, Support.CERTAIN if fields[:3] in preferred else Support.AMBIGUOUS) for fields in self.candidates
        ]

    @property
    def proven_order(self) -> str | None:
        """DMY or MDY, if the year is the last field and only that order gives a valid date."""
        orders = [fields.order for fields in self.candidates if fields.order in ("DMY", "MDY") and fields.year]
        is_provable = len(orders) == 1 and (len(self.candidates) == 1 or self.separator == "/")
        return orders[0] if is_provable and (self.separator, orders[0]) != (".", "DMY") else None


def find_dates(text: str) -> list[DateLiteral]:
    """Return the full and partial dates in the folded `text`, by offset. No partial date overlaps a full one."""
    literals, is_covered = [], bytearray(len(text))
    for literal in _iter_dates(text):
        start, stop = literal.span
        if literal.candidates and not any(is_covered[start:stop]):
            literals.append(literal)
            if literal.candidates[0].year and literal.candidates[0].day and literal.is_distinct:
                is_covered[start:stop] = b"\1" * (stop - start)
    return sorted(literals, key=lambda literal: literal.span[0])


def _iter_dates(text: str) -> Iterator[DateLiteral]:
    for match in _NUMERIC_DATE.finditer(text):
        first, second, third = match.group("first", "second", "third")
        if (
            len(first + third) < 5
            and _CODE_OR_AMOUNT.search(text, max(match.start() - 2, 0), match.start())
            and match["separator"] != "/"
        ):
            continue  # the end of a phone number, or of a list of amounts
        candidates = [DateFields(first, int(second), int(third), "YMD")] if len(first) > 1 and len(third) < 3 else []
        if len(first) < 3 and len(third) > 1:
            candidates = [*_list_day_month_orders(third, first, second), *candidates]
        yield _build_literal(match.span(), candidates, match["separator"].strip(), is_distinct=True)
    if not text.isascii():
        yield from map(_parse_cjk_date, _CJK_DATE.finditer(text))
    months = load_lexicon().months
    has_month_name = not months.keys().isdisjoint(re.findall(r"[^\W\d_]{3,}", text.lower()))
    for pattern in (*(_NAMED_DATES if has_month_name else ()), _COMPACT_DATE, *_NUMERIC_MONTHS):
        offset = 0
        while found := pattern.search(text, offset):
            year, name, day = (found.groupdict().get(field) for field in ("year", "month", "day"))
            month = int(found["month"]) if found["month"].isdigit() else months.get(str(name).lower())
            offset = found.end() if month else found.end("month")
            if month:
                year = year and year.lstrip("'")
                is_distinct = pattern in _NAMED_DATES and (len(year or "") == 4 or " " not in found[0])
                fields = DateFields(year, month, int(day) if day else None)
                yield _build_literal(found.span(), [fields], is_distinct=is_distinct)
                if year and day and not is_distinct and pattern in _NAMED_DATES:  # 14 Mar 27 may end in an amount
                    yield _build_literal(found.span(), [fields._replace(year=None)])
    for match in (match for pattern in _DAY_RANGES if has_month_name for match in pattern.finditer(text)):
        fields = DateFields(match["year"], months.get(match["month"].lower(), 0), int(match["day"]))
        yield _build_literal(match.span("day"), [fields])
    for match in _YEARLESS_DATE.finditer(text):
        candidates = _list_day_month_orders(None, match["first"], match["second"])
        yield _build_literal(match.span(), candidates, match["separator"])


def _list_day_month_orders(year: str | None, first: str, second: str) -> list[DateFields]:
    return [DateFields(year, int(second), int(first), "DMY"), DateFields(year, int(first), int(second), "MDY")]


def _parse_cjk_date(match: re.Match[str]) -> DateLiteral:
    year, month, day = (
        None if (text := match[field]) is None else 1 if text == "元" else int(parse_cjk_numeral(text))
        for field in ("year", "month", "day")
    )
    year_text = None if year is None else f"{year + _ERA_OFFSETS.get(match['era'], 0):02}"
    candidates = [DateFields(year_text, month or 0, day)] if year_text or day else []
    return _build_literal((match.end() - len(match[0].lstrip()), match.end()), candidates, is_distinct=True)


def _build_literal(
    span: Span, candidates: list[DateFields], separator: str = "", is_distinct: bool = False
) -> DateLiteral:
    return DateLiteral(span, tuple(filter(_is_valid, candidates)), separator, is_distinct)


def _is_valid(fields: DateFields) -> bool:
    year = int(fields.year or 0)
    try:
        date(year if year > 99 else 2000 + year, fields.month, 1 if fields.day is None else fields.day)
    except ValueError:
        return False
    return True


def _expand_year(year: str) -> list[tuple[int, Support]]:
    if len(year) != 2:
        return [(int(year), Support.CERTAIN)] if year else []
    likely, other = 2000 + int(year), 1900 + int(year)
    if likely > date.today().year + _MAX_YEARS_AHEAD:
        likely, other = other, likely
    return [(likely, Support.CERTAIN), (other, Support.AMBIGUOUS)]
