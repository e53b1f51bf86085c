"""A rewrite is lossless only if it parses every character."""

import json
import random
from decimal import Decimal
from itertools import combinations

import pytest

from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.normalization import iter_string_rewrites
from serving.decoding.grounding.numbers import parse_number
from serving.decoding.grounding.times import iter_iso_spellings

DISTINCT_LITERALS = [
    *"吉林市 吉林省 吉林 William Williams B12 12 -12 1.2 1,23 123 12万 <12 C C++ C# mW MW filled filed".split(),  # noqa: SIM905
    *("USD -5.00", "USD 5.10", "UTC+5", "UTC-5", "Mbps", "MBps", "a_b@x.com", "a.b@x.com", "50 cents", "50"),
    *("12 or more", "12 Mio", "12 Mrd", "10-15", "1015", "2026-1-11", "2026-11-1", "ORD-12", "Seymour", "Seymor"),
]


def list_rewrites(text, members=()):
    lists = iter_string_rewrites(text, "pattern", members, InputIndex(text))
    return {json.loads(rewrites[0]) for rewrites in lists if len(rewrites) == 1}  # the model chooses among several


def test_distinct_literals_normalize_to_distinct_values():
    rewrites = {literal: list_rewrites(literal, DISTINCT_LITERALS) for literal in DISTINCT_LITERALS}
    for first, second in combinations(DISTINCT_LITERALS, 2):
        assert rewrites[first].isdisjoint(rewrites[second]), (first, second)


@pytest.mark.parametrize("seed", range(10))
def test_distinct_amounts_normalize_to_distinct_values(seed):
    rng, amount_by_rewrite = random.Random(seed), {}
    for _ in range(300):
        digits, sign = Decimal(rng.choice(["5", "50", "76.40", "1.5"])), rng.choice(["{}", "-{}", "{}-", "({})"])
        suffix, exponent = rng.choice([("", 0), (" €", 0), (" Mio", 6), ("万", 4), ("k", 3), (" milliards", 9)])
        value = digits.scaleb(exponent) * (1 if sign == "{}" else -1)
        for rewrite in list_rewrites(text := sign.format(f"{digits}{suffix}")):
            assert amount_by_rewrite.setdefault(rewrite, value) == value, (text, rewrite)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5 Mio", "5000000"),
        ("2 Mrd", "2000000000"),
        ("3 Millionen", "3000000"),
        ("5 millones", "5000000"),
        ("3만", "30000"),
        ("7 grand", "7000"),
        ("76,40-", "-76.40"),
        ("(3,750)", "-3750"),
        ("$1,234.50", "1234.50"),
        ("1.689,00 EUR", "1689.00"),
        ("１２８元", "128"),
        ("5kg", "5"),
        ("3.5万件", "35000"),
    ],
)
def test_parse_number_consumes_entire_input(text, expected):
    assert parse_number(text)[0] == Decimal(expected)


@pytest.mark.parametrize(
    "text",
    ["10 or", "1 and", "5 zillion", "20多万", "5k+", "300 K", "5m", "B12", "<5", "10-15", "1.2.3", "76.40 CR", "NaN"],
)
def test_parse_number_rejects_unrecognized_text(text):
    assert parse_number(text) == []


@pytest.mark.parametrize(
    "text", ["9:00-17:00", "9:00-24:00", "晚上12点", "1-5 March 2026", "13月5日", "10:00 +25:00", "before 3 March 2026"]
)
def test_range_or_invalid_datetime_has_no_iso_format(text):
    assert not any(iter_iso_spellings(text, years=[2026]))


def test_two_digit_year_above_pivot_maps_to_previous_century():
    assert next(filter(None, iter_iso_spellings("3 March 65"))) == ["1965-03-03"]


@pytest.mark.parametrize("text", ["-520.00", "-$520.00", "(520.00)", "零下520度", "minus 520"])
def test_input_index_parses_negative_sign_formats(text):
    assert list(InputIndex(f"Now {text}").numbers.values()) == [-520]
