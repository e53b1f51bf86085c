"""Lossless rewrites of a value that its schema rejects. The caller uses the first schema-valid rewrite.

A rewrite parses every character, and drops only a known currency or unit.
"""

import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from urllib.parse import quote

from serving.decoding.grounding import times
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.lexicon import load_lexicon
from serving.decoding.grounding.numbers import format_number, parse_number
from serving.decoding.grounding.numerals import convert_cjk_numerals
from serving.decoding.grounding.text import (
    CURRENCY_SYMBOLS,
    filter_by_prefix,
    fold_characters,
    is_equivalent,
    normalize_alphanumeric,
)

NULL_WORDS = {"", "null", "none", "n/a", "unknown"}
_MAX_LITERAL_LENGTH = 100  # characters of a number, date or code
_URL = re.compile(r"([a-z][a-z0-9+.-]*://)([^/?#]*)(.*)|()()(/.*)", re.IGNORECASE)
_BARE_HOST_URL = re.compile(r"(?:www\.[a-z\d.-]+|[a-z\d.-]+\.(?:com|org|net|edu|gov|io|cn))(?:/\S*)?")
_LEADING_WORDS = re.compile(r"(?:[^\W\d]+:? ){1,4}")
_SYMBOL = f"[{CURRENCY_SYMBOLS}]?"
_RANGE = re.compile(rf"{_SYMBOL}(\d[\d.]*) ?{_SYMBOL} ?[-–~] ?{_SYMBOL}(\d[\d.]*) ?{_SYMBOL}(\D*)")
# British spellings, as a stem and two endings, and the four cities whose names no province shares.
_SPELLING_VARIANTS = {
    re.compile(r"(cent|met|lit|theat|fib)re(?=s?\b)"): r"\1er",
    re.compile(r"(col|flav|fav|hon|hum|lab|neighb|behavi|harb|od|vap|arm)our"): r"\1or",
    re.compile(r"(?<=\w{3}[iy])s(?=(?:e[ds]?|ations?|ing)\b)"): "z",
    re.compile(r"(cancel|travel|label|model|fuel|signal)l(?=ed|ing|er)"): r"\1",
    re.compile(r"\bgrey\b"): "gray",
    re.compile(r"^(北京|上海|天津|重庆)市$"): r"\1",
}


def list_number_spellings(value: Decimal, *, with_cents: bool = False) -> list[str]:
    """Format `value` with all its digits, without trailing zeros, and, if `with_cents`, with two decimals."""
    text = format_number(value)
    spellings = [text, text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text]
    if with_cents and "e" not in text and Decimal(cents := f"{value:.2f}") == value:
        spellings.append(cents)
    return list(dict.fromkeys(spellings))


def iter_string_rewrites(
    text: str, keyword: str | None, members: Sequence[str], index: InputIndex
) -> Iterator[list[str]]:
    """Yield lists of JSON rewrites of `text`, which violates `keyword`. A list has several if `text` is ambiguous."""
    if keyword and text.strip().lower() in NULL_WORDS and not any(is_equivalent(text, member) for member in members):
        yield ["null"]
    for spellings in _iter_spellings(text, keyword, members, index):
        yield [json.dumps(spelling, ensure_ascii=False) for spelling in dict.fromkeys(spellings)]


def is_lossless_rewrite(text: str, other: str) -> bool:
    """Return whether `text` and `other` represent the same value, such as one date in two formats."""
    return is_equivalent(text, other) or not set(_get_iso_spellings(text)).isdisjoint(_get_iso_spellings(other))


def is_close_variant(text: str, other: str) -> bool:
    """Return whether `other` is `text` plus a dialling code or time zone, or differs by a plural or toponym suffix."""
    if other.startswith("+"):
        digits = normalize_alphanumeric(text)
        return len(digits) > 4 and normalize_alphanumeric(other).endswith(digits)
    if (words := _LEADING_WORDS.match(text)) and any(
        is_lossless_rewrite(text[each.end() :], other) for each in re.finditer(" ", words[0])
    ):
        return bool(_get_iso_spellings(other))  # a date that was copied with its label
    shorter, longer = sorted((text, other), key=len)
    if len(shorter) > 1 and re.fullmatch(rf"{re.escape(shorter)}(?:e?s|[省市县区])", longer, re.IGNORECASE):
        return not (shorter.istitle() and longer.istitle())  # William is not Williams
    return is_lossless_rewrite(text, re.sub(r"(?:Z|[-+]\d\d:\d\d)$", "", other))


def _iter_spellings(text: str, keyword: str | None, members: Sequence[str], index: InputIndex) -> Iterator[list[str]]:
    yield [text]
    yield [text := text.strip()]
    members = filter_by_prefix(normalize_alphanumeric(text)[:2], members)  # there may be thousands
    yield [member for member in members if is_equivalent(text, member)]
    standard = _standardize_spelling(text)
    yield [member for member in members if is_equivalent(standard, _standardize_spelling(member))]
    if keyword not in ("pattern", "format"):
        return
    yield [text := fold_characters(text)]
    if keyword == "format" and _BARE_HOST_URL.fullmatch(text):
        yield [f"https://{text}"]
    if url := _URL.fullmatch(text):
        scheme, host, rest = (part for part in url.groups() if part is not None)
        yield [text := scheme + _encode_host(host) + quote(rest, safe="/?#:@!$&'()*+,;=%~")]
    yield from ([cased] for cased in (text.upper(), text.lower()) if is_equivalent(text, cased))
    if len(text) > _MAX_LITERAL_LENGTH or not any(map(str.isdecimal, convert_cjk_numerals(text))):
        return
    conventions = index.get_conventions()
    yield from times.iter_iso_spellings(text, conventions, index.years)
    if (bounds := _RANGE.fullmatch(text)) and _is_unit(bounds[3].strip()):
        yield [f"{bounds[1]}-{bounds[2]}"]
    for value in parse_number(text, conventions)[:1]:
        if (digits := re.search(r"-?\d(?:.*\d)?", text)) and parse_number(digits[0], conventions)[:1] == [value]:
            yield [digits[0]]  # unmodified, for a pattern with separators or leading zeros
        yield from ([spelling] for spelling in list_number_spellings(value, with_cents=True))


def _is_unit(word: str) -> bool:
    lexicon = load_lexicon()
    return (
        not word or lexicon.is_currency(word) or (word.lower() in lexicon.units and word not in lexicon.weak_magnitudes)
    )


def _get_iso_spellings(text: str) -> list[str]:
    return next(filter(None, times.iter_iso_spellings(text)), []) if len(text) <= _MAX_LITERAL_LENGTH else []


def _standardize_spelling(text: str) -> str:
    for pattern, replacement in _SPELLING_VARIANTS.items():
        text = pattern.sub(replacement, text)
    return text


def _encode_host(host: str) -> str:
    try:
        return host.encode("idna").decode()
    except UnicodeError:
        return host
