"""Parsing of number words, CJK numerals and fractions."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from serving.decoding.grounding.text import Span

_DIGIT_CHARACTERS = "零〇", "一壹壱", "二两兩贰貳弐", "三叁參参", "四肆", "五伍", "六陆陸", "七柒", "八捌", "九玖"
_DIGITS = {character: str(digit) for digit, group in enumerate(_DIGIT_CHARACTERS) for character in group}
_MULTIPLIER_CHARACTERS = {1: "十拾십", 2: "百佰백", 3: "千仟천", 4: "万萬만", 8: "亿億억", 12: "兆조"}
CJK_EXPONENTS = {character: exponent for exponent, group in _MULTIPLIER_CHARACTERS.items() for character in group}
_DIGIT, _MULTIPLIER = f"[{''.join(_DIGITS)}]", f"[{''.join(CJK_EXPONENTS)}]"
CJK_MAGNITUDE = rf"(?:(?![千百][克米瓦卡帕焦赫升]){_MULTIPLIER}){{1,3}}"  # 千克 is a kilogram
CJK_COMPOUND = (
    rf"(?:\d{{1,4}}{CJK_MAGNITUDE}零?(?:(?<=[만억조천]) )?){{1,5}}(?:\d,)?\d{{1,4}}(?![.,]?\d)(?:{CJK_MAGNITUDE})?"
)
_CJK_INTEGER = rf"(?:{_DIGIT}|[十拾])(?:{_DIGIT}|{CJK_MAGNITUDE}){{0,40}}"
_CJK_NUMBER = re.compile(
    rf"(?P<integer>{_CJK_INTEGER})(?:[点點](?P<fraction>{_DIGIT}{{1,20}})(?P<magnitude>{CJK_MAGNITUDE})?"
    rf"|[元圆圓块]零?(?:(?P<tenths>{_DIGIT})[角毛])?(?:(?P<hundredths>{_DIGIT})分)?)?"
)
_CJK_TOKEN = re.compile(rf"(?:\d|{_DIGIT})+|{_MULTIPLIER}")
VULGAR_FRACTIONS = "¼-¾⅐-⅞"
_FRACTION = re.compile(rf"(?<![\d/.,])\d{{1,3}}/\d{{1,3}}(?![\d/])|[{VULGAR_FRACTIONS}]")
_ZERO_VALUE = re.compile(r"(?im)(?::|\t|  ) *(free|waived|none|exempt|gratis|kostenlos|免费|无)[.。]? *$")
_WORD_LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "da")
# Numbers in one language that are common words in another.
_HOMOGRAPHS = frozenset("null due once cent sept elf seize dos to en et fire ni".split())  # noqa: SIM905
_QUANTITY_WORDS = {"half": "0.5", "dozen": "12", "single": "1", "pair": "2", "couple": "2", "twice": "2", "nil": "0"}


class _Word(NamedTuple):
    """A token that implements text2num's token protocol."""

    match: re.Match[str]

    def text(self) -> str:
        return self.match[0]

    def nt_separated(self, previous: "_Word") -> bool:
        return self.match.string[previous.match.end() : self.match.start()] != " "

    def not_a_number_part(self) -> bool:
        return False


def parse_cjk_numeral(text: str) -> Decimal:
    """Parse an integer such as 两百五十, 二〇二六 or 3万5000."""
    total = section = pending = 0
    tokens, exponent = _CJK_TOKEN.findall(text.replace(",", "")), 0
    for token in tokens:
        if token not in CJK_EXPONENTS:
            pending = int("".join(_DIGITS.get(character, character) for character in token))
        elif (exponent := CJK_EXPONENTS[token]) < 4:
            section, pending = section + (pending or 1) * 10**exponent, 0
        else:
            higher, lower = divmod(total, 10**exponent)
            total, section, pending = (higher + (lower + section + pending or 1)) * 10**exponent, 0, 0
    if exponent > 1 and len(tokens[-1]) == 1 and "零" not in text[-2:]:  # 两万五 is 25,000
        pending *= 10 ** (exponent - 1)
    return Decimal(total + section + pending)


def convert_cjk_numerals(text: str) -> str:
    """Rewrite each CJK integer of `text` in ASCII digits."""
    return text if text.isascii() else re.sub(_CJK_INTEGER, lambda match: str(parse_cjk_numeral(match[0])), text)


def parse_fraction(text: str) -> Decimal | None:
    """Parse `1/2`, `1 1/2`, `1½` or `1 and a half`. Return None if the decimal expansion does not terminate."""
    parts = re.fullmatch(r"(?:(\d+) ?)??(?:(\d+)/(\d+)|(\D)|and a half)", text)
    if not parts or (parts[3] and int(parts[2]) >= int(parts[3])):
        return None
    if parts[3]:
        fraction = Fraction(int(parts[2]), int(parts[3]))
    else:
        fraction = Fraction(unicodedata.numeric(parts[4] or "½")).limit_denominator(10)
    is_terminating = 10**9 % fraction.denominator == 0
    return int(parts[1] or 0) + Decimal(fraction.numerator) / fraction.denominator if is_terminating else None


def find_spelled_numbers(text: str) -> Iterator[tuple[Span, Decimal]]:
    """Yield the numbers in the folded `text` that cannot be indexed by a digit run."""
    for match in _FRACTION.finditer(text):
        if (value := parse_fraction(match[0])) is not None:
            yield match.span(), value
    for match in _CJK_NUMBER.finditer(text):
        digits = match["fraction"] or ((match["tenths"] or "零") + (match["hundredths"] or "")).rstrip("零")
        value = Decimal(f"{parse_cjk_numeral(match['integer'])}.{''.join(map(_DIGITS.__getitem__, digits))}")
        yield match.span(), value.scaleb(sum(CJK_EXPONENTS[character] for character in match["magnitude"] or ""))
    yield from ((match.span(1), Decimal(0)) for match in _ZERO_VALUE.finditer(text))
    yield from _find_number_words(text)


def _find_number_words(text: str) -> Iterator[tuple[Span, Decimal]]:
    from text_to_num import find_numbers

    words = [_Word(match) for match in re.finditer(r"[^\W\d_]+(?:-[^\W\d_]+)*", text)]
    for word in words:
        if value := _QUANTITY_WORDS.get(word.text().lower()):
            yield word.match.span(), Decimal(value)
    spans = set[Span]()
    for language in _WORD_LANGUAGES:
        for occurrence in find_numbers(words, language, 0):
            start, stop = words[occurrence.start].match.start(), words[occurrence.end - 1].match.end()
            digits = re.match(r"\d+(?:\.\d+)?", occurrence.text.replace(",", "."))
            is_covered = any((offset, stop) in spans for offset in range(max(start - 80, 0), start + 1))
            if digits and not is_covered and text[start:stop].lower() not in _HOMOGRAPHS:
                spans.add((start, stop))
                yield (start, stop), Decimal(digits[0])
