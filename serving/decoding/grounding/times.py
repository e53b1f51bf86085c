"""Parsing of times and durations, and conversion of a date or time string to ISO 8601."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone

from serving.decoding.grounding.conventions import NO_CONVENTIONS, Conventions
from serving.decoding.grounding.dates import DateLiteral, find_dates
from serving.decoding.grounding.lexicon import load_lexicon
from serving.decoding.grounding.numerals import convert_cjk_numerals
from serving.decoding.grounding.readings import Support
from serving.decoding.grounding.text import Span, fold_characters, split_words

_MERIDIEM = r" ?(?P<meridiem>[ap])\.?m\b\.?"
_TIME = re.compile(
    r"(?:(?P<period>上午|早上|凌晨|中午|下午|晚上|夜里|午前|午後) ?)?(?<![\d:.,])(?P<hour>\d\d?)(?:"
    r":(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?(?![\d:])(?: ?(?:uhr|h)\b)?"
    r"|[点时時](?:(?P<half>半)|(?P<cjk_minute>\d\d?)分?(?:(?P<cjk_second>\d\d?)秒)?|整)?"
    r"|(?:\.(?P<dot_minute>\d\d))?(?: ?(?:uhr|o'clock)\b|(?= ?[ap]\.?m\b))|h(?P<h_minute>\d\d)?\b)"
    rf"(?:{_MERIDIEM})?"
    # After a time with no seconds, a hyphen starts the end of a range.
    r"(?P<zone>z\b| ?(?:gmt|utc)(?! ?[-+]\d)"
    r"|(?: ?(?:gmt|utc) ?[-+]| ?\+|(?(second) ?-|(?!)))\d\d?(?::?\d\d)?(?![\d:]))?",
    re.IGNORECASE,
)
_NAMED_TIMES = {"noon": time(12), "midday": time(12), "midnight": time(0)}
_DURATION_UNITS = {"Y": "years?|yrs?|年", "M": "months?|个月", "W": "weeks?|周", "D": "days?|d|天"}
_DURATION_UNITS |= {"TH": "hours?|hrs?|h|个?小时", "TM": "minutes?|mins?|(?-i:m)|分钟?", "TS": "seconds?|secs?|s|秒"}
_DURATION = re.compile(
    "".join(rf"(?:(\d+(?:\.\d+)?) ?(?:{unit})(?:,| and)? ?)?" for unit in _DURATION_UNITS.values()), re.IGNORECASE
)
_ELAPSED_TIME = re.compile(r"(\d+):([0-5]\d):([0-5]\d)")
_FILLER_WORDS = frozenset("t the at on am um den le à el a las de op om г date dated datum fecha data 日期".split())  # noqa: SIM905
# Date formats that a `pattern` may require. A pattern cannot distinguish the formats within one tuple.
_LAYOUTS = [("%Y/%m/%d",), ("%m/%d/%Y", "%d/%m/%Y"), ("%d.%m.%Y",), ("%m-%d-%Y", "%d-%m-%Y")]


def find_times(text: str) -> Iterator[tuple[Span, time]]:
    """Yield each valid time of day in the folded `text`."""
    for match in _TIME.finditer(text):
        with suppress(ValueError):
            yield match.span(), _parse_time(match)
    for match in re.finditer(rf"\b(?:{'|'.join(_NAMED_TIMES)})\b", text):
        yield match.span(), _NAMED_TIMES[match[0]]


def iter_iso_spellings(
    text: str, conventions: Conventions = NO_CONVENTIONS, years: Sequence[int] = ()
) -> Iterator[list[str]]:
    """Yield lists of ISO 8601 forms of the whole `text`, most precise first. `years` complete a yearless date."""
    text = convert_cjk_numerals(fold_characters(text)).strip()
    if (duration := _DURATION.fullmatch(text)) and any(duration.groups()):
        parts = [
            (unit, f"{count}{unit[-1]}")
            for count, unit in zip(duration.groups(), _DURATION_UNITS, strict=True)
            if count
        ]
        days, hours = (
            "".join(part for unit, part in parts if (unit[0] == "T") == is_time) for is_time in (False, True)
        )
        yield [f"P{days}T{hours}".removesuffix("T")]
    if parsed := _parse_date_and_time(text):
        yield from _iter_spellings(*parsed, conventions, years)
    if elapsed := _ELAPSED_TIME.fullmatch(text):
        yield ["PT{}H{}M{}S".format(*map(int, elapsed.groups()))]


def _parse_time(match: re.Match[str]) -> time:
    hour = int(match["hour"])
    minute = (
        30
        if match["half"]
        else int(next(filter(None, match.group("minute", "cjk_minute", "dot_minute", "h_minute")), 0))
    )
    period = match["period"] or (match["meridiem"] or "").lower()
    if period in ("晚上", "夜里") and hour == 12:
        raise ValueError(f"hour={hour} with period={period!r} is 00:00 of the next date")
    if period in ("p", "下午", "晚上", "午後") or (period == "中午" and hour < 10) or (period == "夜里" and hour > 6):
        hour += 12 * (hour < 12)
    elif period in ("a", "凌晨", "午前") and hour == 12:
        hour = 0
    zone = None
    if match["zone"]:
        offset = re.search(r"([-+])(\d\d??):?(\d\d)?$", match["zone"])
        delta = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)) if offset else timedelta()
        zone = timezone(-delta if offset and offset[1] == "-" else delta)
    second, microsecond = int(match["second"] or match["cjk_second"] or 0), int((match["fraction"] or "").ljust(6, "0"))
    return time(hour, minute, second, microsecond, zone)


def _parse_date_and_time(text: str) -> tuple[DateLiteral | None, time | None] | None:
    """Parse `text`. Return None unless it consists of at most one date, at most one time, and filler words."""
    longest_first = sorted(find_dates(text), key=lambda literal: literal.span[0] - literal.span[1])
    for literal in (*longest_first, None):
        rest = f"{text[: literal.span[0]]} {text[literal.span[1] :]}" if literal else text
        span, time_of_day = next(find_times(rest), ((0, 0), None))
        rest = f"{rest[: span[0]]} {rest[span[1] :]}"
        is_filler = all(word in _FILLER_WORDS or word in load_lexicon().weekdays for word in split_words(rest))
        if is_filler and not re.search(r"[\d<>~+]", rest) and (literal or time_of_day is not None):
            return literal, time_of_day
    return None


def _iter_spellings(
    literal: DateLiteral | None, time_of_day: time | None, conventions: Conventions, years: Sequence[int]
) -> Iterator[list[str]]:
    dates: list[date] = []
    if literal:
        fields = literal.candidates[0]
        for year in (None,) if fields.year else years:
            readings = literal.get_readings(conventions, year)
            best = min(readings.values(), default=Support.WRONG)
            dates += [reading for reading, support in readings.items() if support == best]
        if fields.day is None:
            yield [f"{fields.year}-{fields.month:02}"] * (len(fields.year or "") == 4)
    if time_of_day is not None:
        yield [datetime.combine(day, time_of_day).isoformat() for day in dates]
    yield [day.isoformat() for day in dates]
    if time_of_day is None:
        yield [datetime.combine(day, time()).isoformat() for day in dates]
    for layouts in _LAYOUTS:
        yield [day.strftime(layout) for day in dates for layout in layouts]
    if time_of_day is not None:
        yield [time_of_day.isoformat()]
        yield [f"{time_of_day:%H:%M}"] * (not time_of_day.second)
