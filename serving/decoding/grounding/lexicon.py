"""Lexicon of magnitudes, currencies, units, months and weekdays.

Most entries are from the Unicode CLDR, through Babel. The tables below add abbreviations and slang.
"""

import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

# If a word has different meanings in two languages, the earlier language takes precedence.
_LANGUAGES = "en de fr es it pt nl pl sv da no fi cs ro hu tr ru uk el id vi th hi ar zh ja ko"
_UNIT_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "zh", "ja")
_MIN_MAGNITUDE_LENGTH = 3  # shorter CLDR abbreviations collide with units and codes
_EXTRA_MAGNITUDES = {
    2: "hundred",
    3: "thousands tsd milliers",
    5: "lakh lakhs lac lacs",
    6: "millions mn mln",
    7: "crore crores",
    9: "billions bn bln mds mdrs",
    12: "trillions trn",
}
# Magnitudes only when adjacent to a currency; otherwise they may be units or other words.
_WEAK_MAGNITUDES = {
    3: "k K grand mil bin tis mie",
    5: "L",
    6: "m M MM mm mi mill",
    7: "Cr",
    9: "b B Md bi bil mia",
    12: "T tn bio tri",
}
_EXTRA_CURRENCIES = (
    "r rm rs rp fr sfr kr zł kč ft lei tl rmb yuan yen won eur usd gbp chf euro euros dollar dollars pound pounds "
    "rupee rupees franken francs peso pesos reais dólares руб 元 圆 块 円 원 美元 欧元 日元 港元 港币 英镑 人民币"
)
_EXTRA_UNITS = (
    "x pc pcs piece pieces unit units item items each ea box boxes pack packs people person persons guest guests night "
    "nights page pages star stars point points hr hrs kgs lbs mins secs yrs stk stück pièces unidades pezzi stuks ° "
    "个 件 台 箱 本 张 份 名 人 次 套 只 瓶 包 辆 位 页 岁 斤 個 枚 개 명"
)


@dataclass(frozen=True, slots=True)
class Lexicon:
    magnitudes: dict[str, int] = field(default_factory=dict)  # lower-case word -> power of ten
    weak_magnitudes: dict[str, int] = field(default_factory=dict)  # case-sensitive
    currencies: set[str] = field(default_factory=set)  # upper-case ISO codes, and lower-case names
    units: set[str] = field(default_factory=set)
    months: dict[str, int] = field(default_factory=dict)
    weekdays: set[str] = field(default_factory=set)

    def is_currency(self, word: str) -> bool:
        return word in self.currencies or word.lower() in self.currencies


@cache
def load_lexicon() -> Lexicon:
    lexicon = Lexicon()
    for language in _LANGUAGES.split():
        data = _load_locale_data(language)
        for word, exponent in _iter_magnitudes(data):
            lexicon.magnitudes.setdefault(word, exponent)
        for month, name in _iter_calendar_names(data["months"]):
            lexicon.months.setdefault(name, month)
        lexicon.weekdays.update(name for _, name in _iter_calendar_names(data["days"]))
        if language in _UNIT_LANGUAGES:
            lexicon.units.update(_iter_unit_names(data))
        if language == "en":
            lexicon.currencies.update(data["currency_names"])
    lexicon.months.update(sept=9, mrz=3, jän=1, jänner=1, févr=2, fevrier=2, aout=8, decembre=12, maerz=3)
    lexicon.currencies.update(_EXTRA_CURRENCIES.split())
    lexicon.units.update(_EXTRA_UNITS.split())
    lexicon.magnitudes.update(_invert_table(_EXTRA_MAGNITUDES))
    lexicon.weak_magnitudes.update(_invert_table(_WEAK_MAGNITUDES))
    for word in (*lexicon.weak_magnitudes, "bill"):
        lexicon.magnitudes.pop(word, None)
    return lexicon


def _load_locale_data(language: str) -> Any:
    """Unpickle the CLDR file of `language`. `babel.Locale` would cache each file, at over 1 MB per language."""
    from babel.localedata import resolve_locale_filename

    with open(resolve_locale_filename(language), "rb") as file:  # noqa: PTH123
        return pickle.load(file)


def _invert_table(table: dict[int, str]) -> dict[str, int]:
    return {word: exponent for exponent, words in table.items() for word in words.split()}


def _iter_magnitudes(data: Any) -> Iterator[tuple[str, int]]:
    for width in ("long", "short"):
        for patterns in data["compact_decimal_formats"].get(width, {}).values():
            for threshold, number_pattern in patterns.items():
                zero_count = number_pattern.pattern.count("0")
                word = re.sub(r"[0'.\s]+", " ", number_pattern.pattern).strip().lower()
                if zero_count and len(word) >= _MIN_MAGNITUDE_LENGTH and " " not in word:
                    yield word, len(threshold) - zero_count


def _iter_calendar_names(contexts: Any) -> Iterator[tuple[int, str]]:
    for widths in contexts.values():
        for names in (widths.get("wide"), widths.get("abbreviated")):
            if isinstance(names, dict):  # else missing, or an alias
                yield from ((number, name.lower().rstrip(".")) for number, name in names.items())


def _iter_unit_names(data: Any) -> Iterator[str]:
    for widths in data["unit_patterns"].values():
        for patterns in widths.values():
            if isinstance(patterns, dict):
                yield from (pattern.replace("{0}", "").strip().lower().rstrip(".") for pattern in patterns.values())
