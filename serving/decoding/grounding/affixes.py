"""Parsing of the sign, magnitude and currency affixes of a numeral."""

import re
from dataclasses import dataclass
from enum import Enum, auto

from serving.decoding.grounding.lexicon import load_lexicon
from serving.decoding.grounding.numerals import CJK_EXPONENTS, CJK_MAGNITUDE
from serving.decoding.grounding.text import CJK, CURRENCY_SYMBOLS, NO_BREAK_SPACE, Span, has_cjk_character, split_words


class Sign(Enum):
    POSITIVE = auto()
    NEGATIVE = auto()
    UNCLEAR = auto()  # probably negative, as with a CR suffix
    OPTIONAL = auto()  # probably punctuation, as with a list's dash
    BRACKETED = auto()  # an amount in brackets in running text
    BRACKETED_CELL = auto()  # a bracketed amount in a table cell or form field


@dataclass(slots=True)
class Affixes:
    start: int  # includes the sign, excludes a leading currency
    stop: int  # includes the magnitude and a trailing sign
    outer_start: int  # also includes a leading currency
    outer_stop: int
    sign: Sign = Sign.POSITIVE
    exponent: int = 0
    is_weak_magnitude: bool = False  # the suffix that set `exponent` may not be a magnitude
    has_currency: bool = False
    is_percentage: bool = False  # or an amount in cents, which may likewise be divided by 100
    is_code: bool = False  # the digits end an identifier, as in CN-0088
    unit: str = ""


_SPACE = f"[ {NO_BREAK_SPACE}]"
_MAX_AFFIX_LENGTH = 24
_WORD = rf"[^\s\d.,;:!?()\[\]/|%‰+−–\"'*，。、{CURRENCY_SYMBOLS}-]+"
_LEADING_CURRENCY = re.compile(
    rf"(?:[A-Z]{{0,2}}[{CURRENCY_SYMBOLS}]{_SPACE}{{0,12}}"
    rf"|(?<![A-Za-z])([A-Za-z]{{2,3}}|R(?= ))\.?{_SPACE}?|人民币 ?)\Z"
)
_LEADING_MINUS = re.compile(
    rf"(?:(?<![^\W{CJK}])(?<![-–%)])[-–]|−{_SPACE}?|[负負▲△]|零下|マイナス|\([-−]\) ?"
    r"|(?<!\d )\b(?i:minus|negative|moins) )\Z"
)
_LEADING_DASH = re.compile(rf"(?:(?P<label>[:=|\t] *|  | (?=—\S|—\Z))|(?<![\d%]) |(?<=[^\W\d])|^)[-–—]{_SPACE}?\Z")
_RANGE_START = re.compile(rf"\d ?(?:[{CURRENCY_SYMBOLS}元円원块万千亿岁]{{1,2}}|[A-Z]{{3}})[-–]\Z")  # 20 €-25 €
# A hyphen after these may be punctuation: 10 -15, Amount:-5000 and 房租-3500.
_BEFORE_PUNCTUATION = re.compile(rf"(?:(?<![\d.,/:-])[\d,]{{1,11}} |[a-z]:|(?![为是了到至])[{CJK}])\Z")
_LIST_ITEM = re.compile(r"\n[-–]\S+ (?![A-Z]{3}\b)[^\W\d]")  # -2 mugs
_CODE_PREFIX = re.compile(r"(?:[A-Za-z](?<!\bx)(?<!\bX)|[A-Z][-/])\Z")
_CJK_MAGNITUDE = re.compile(rf" ?({CJK_MAGNITUDE})")
_SUFFIX_WORD = re.compile(rf"({_SPACE}|-(?=[a-z]{{4}}))?({_WORD})(\.(?= ?[^\W\d]{{3}}\b| ?[{CURRENCY_SYMBOLS}]))?")
_TRAILING_SYMBOL = re.compile(rf"{_SPACE}?[{CURRENCY_SYMBOLS}]")
_CJK_CURRENCY = re.compile(" ?(?:[美欧日港]?元整?|[圆块円원]|英镑|港币|人民币)")
_PERCENT = re.compile(rf"{_SPACE}?(?:%|¢|(?i:per ?cent|prozent|cents?|ct|pence)\b)|p\b")
_WHOLE_AMOUNT = re.compile(r"[.,][-–—]{1,2}(?!\d)|/-")  # 76,- and 500/- have no sign
_TRAILING_MINUS = re.compile(rf"[-−–](?![^\W{CJK}]|[{CURRENCY_SYMBOLS}-]| (?:and|or|to|und|bis) )")
_CLOSED_YEN_AMOUNT = re.compile(r"¥ ?[\d,]+|[\d,]+円")  # ¥3,000- has no sign
_SPACED_TRAILING_MINUS = re.compile(r" [-−](?=[ \r]*(?:\n|\Z))")
_BOOKING_SIDE = re.compile(rf"{_SPACE}?(CR|DR|DB|OD|Cr|Dr|Soll|[SD](?=[ \r]*(?:\n|\Z)))\b")
_RANGE_END = re.compile(r"(?: ?[-–~] ?| (?:to|bis|and|à) |[到至])\D?\d[\d.,]*")
_OPENING_BRACKET, _CLOSING_BRACKET = re.compile(r"\( *\Z"), re.compile(r" ?\)")
_CELL_END = re.compile(rf"\.?[ \r]*(?:\n|\Z|[|;\t]|  )| [({CURRENCY_SYMBOLS}]?\d")
_INTEGER = re.compile(r"\d+(?:,\d{3})*")
_AMOUNT = re.compile(rf"\d[.,'{NO_BREAK_SPACE} ]\d{{2,3}}\Z")
_UNIT_WORDS = {"k": 3, "wan": 4, "m": 6, "mm": 6, "mil": 6, "cr": 7, "yi": 8, "b": 9, "t": 3}
_UNIT_WORDS |= dict.fromkeys(("cent", "cents", "pence", "pennies", "minor", "centimes", "centavos", "fen", "paise"), -2)
_PREFIXED_CURRENCY = re.compile("([kmt])(?:usd|eur|gbp|chf|sek)|(?:usd|eur|gbp|chf|sek)([km])")
_CJK_UNIT = re.compile(rf"({CJK_MAGNITUDE})(?=[美欧日港]?[元円원]|[^{CJK}]|\Z)")


def parse_affixes(text: str, span: Span) -> Affixes:
    """Parse the affixes of the numeral at `span` of the folded `text`."""
    affixes = Affixes(*span, *span)
    _parse_prefix(text, affixes)
    if whole_amount := _WHOLE_AMOUNT.match(text, affixes.stop):
        affixes.stop = affixes.outer_stop = whole_amount.end()
    _parse_magnitude(text, affixes)
    _parse_trailing_currency(text, affixes)
    is_amount = affixes.has_currency or _AMOUNT.search(text, *span) is not None
    if affixes.sign in (Sign.POSITIVE, Sign.OPTIONAL):
        _parse_trailing_sign(text, affixes, is_amount)
        _parse_brackets(text, affixes, is_amount or affixes.exponent > 0)
    if affixes.has_currency and affixes.stop > span[1] and not text[span[1]].isspace():
        affixes.is_weak_magnitude = False  # $4.5m
    return affixes


def find_unit_exponents(text: str) -> set[int]:
    """Return the base-10 exponents of the units in `text` (a key, description or `unit`), such as 6 for `$M`."""
    lexicon, words = load_lexicon(), split_words(re.sub("(?i)per cent|thousands? sep|mm[./-]|[./-]mm", "", text))
    exponents = {lexicon.magnitudes.get(word) or _UNIT_WORDS.get(word, 0) for word in words if word != "t"}
    exponents.update(
        _UNIT_WORDS[match[1] or match[2]] for word in words if (match := _PREFIXED_CURRENCY.fullmatch(word))
    )
    exponents.update(sum(CJK_EXPONENTS[each] for each in unit) for unit in _CJK_UNIT.findall(text))
    return (exponents | ({3} if re.search(r"[$€£']000", text) else set())) - {0}


def _search_before(pattern: re.Pattern[str], text: str, offset: int) -> re.Match[str] | None:
    return pattern.search(text, max(offset - _MAX_AFFIX_LENGTH, 0), offset)


def _find_leading_currency(text: str, offset: int) -> int | None:
    """Return the start of the currency that ends at `offset`."""
    currency = _search_before(_LEADING_CURRENCY, text, offset)
    return currency.start() if currency and (not currency[1] or load_lexicon().is_currency(currency[1])) else None


def _parse_prefix(text: str, affixes: Affixes) -> None:
    """Parse a sign before or after the leading currency into `affixes`."""
    start, is_integer = affixes.start, _INTEGER.fullmatch(text, affixes.start, affixes.stop) is not None
    has_inner_minus = start > 1 and text[start - 1] in "-−"
    if (currency_start := _find_leading_currency(text, start - has_inner_minus)) is not None:
        affixes.has_currency, affixes.outer_start = True, currency_start
    if _search_before(_RANGE_START, text, start) or _search_before(_RANGE_START, text, affixes.outer_start):
        affixes.outer_start = start
    elif affixes.has_currency and has_inner_minus:
        is_code = is_integer and text[start - 2].isalpha()  # EUR-76.40, but also TOP-10
        affixes.start, affixes.sign = start - 1, Sign.OPTIONAL if is_code else Sign.NEGATIVE
    elif minus := _search_before(_LEADING_MINUS, text, affixes.outer_start):
        affixes.sign = Sign.NEGATIVE
        if minus[0] in "-–" and is_integer and _search_before(_BEFORE_PUNCTUATION, text, minus.start()):
            affixes.sign = Sign.UNCLEAR
        elif minus[0] in "-–" and minus.start() and _LIST_ITEM.match(text, minus.start() - 1):
            affixes.sign = Sign.OPTIONAL if is_integer else Sign.UNCLEAR
        affixes.start = affixes.outer_start = minus.start()
    elif not affixes.has_currency and _search_before(_CODE_PREFIX, text, start):
        affixes.is_code = True
    elif dash := _search_before(_LEADING_DASH, text, affixes.outer_start):
        is_bullet = "\n" in text[max(dash.start() - 8, 0) : dash.start() + 1]
        affixes.sign = Sign.UNCLEAR if dash["label"] and not is_bullet else Sign.OPTIONAL


def _parse_magnitude(text: str, affixes: Affixes) -> None:
    exponent, is_weak, stop = _match_magnitude(text, affixes.stop)
    if exponent:
        second_exponent, is_second_weak, second_stop = _match_magnitude(text, stop)
        if second_exponent > exponent and not is_second_weak:  # mil millones
            exponent, is_weak, stop = exponent + second_exponent, False, second_stop
        affixes.stop = affixes.outer_stop = stop
    elif range_end := _RANGE_END.match(text, affixes.stop):  # 5 to 10 million
        exponent, is_weak, _ = _match_magnitude(text, range_end.end())
        exponent, is_weak = 0 if is_weak else exponent, True
    affixes.exponent, affixes.is_weak_magnitude = exponent, is_weak and exponent > 0


def _match_magnitude(text: str, offset: int) -> tuple[int, bool, int]:
    """Return `(exponent, is_weak, stop)` for the magnitude at `offset`. `exponent` is 0 if there is none."""
    if cjk := _CJK_MAGNITUDE.match(text, offset + text.startswith(("多", "余"), offset)):
        following = text[cjk.end() : cjk.end() + 1]
        is_unit = following in load_lexicon().units or _CJK_CURRENCY.match(text, cjk.end())
        if has_cjk_character(following) and not is_unit and (cjk[0][0] == " " or cjk[1][-1] not in "万萬亿億억"):
            exponent = 0 if cjk[0][0] == " " else CJK_EXPONENTS[cjk[1][0]]  # it may begin a word, as in 2 百事可乐
            return exponent, True, cjk.end() if exponent else offset
        return sum(CJK_EXPONENTS[character] for character in cjk[1]), cjk[1] in "兆조", cjk.end()
    if not (suffix := _SUFFIX_WORD.match(text, offset)) or re.match(
        r"[A-Z]-\w", text[suffix.start(2) : suffix.start(2) + 3]
    ):
        return 0, False, offset
    word, lexicon = suffix[2], load_lexicon()
    if exponent := lexicon.magnitudes.get(word.lower(), 0):
        return exponent, False, suffix.end()
    if word[0] in "TkKM" and (
        word[1:] in lexicon.currencies if word[1:].isupper() else word == "T" and text.startswith("€", suffix.end())
    ):
        return 6 if word[0] == "M" else 3, False, suffix.start(2) + 1  # TEUR, T€ and MSEK
    if word in ("Cr", "T", "L", "B", "b") and re.search(r"[.,]\d\d\Z", text[max(offset - 3, 0) : offset]) and suffix[1]:
        is_rupees = word in ("Cr", "L") and re.search(
            r"(?:₹|Rs\.?|INR) ?\d{1,3}\.\d\d\Z", text[max(offset - 12, 0) : offset]
        )
        return (lexicon.weak_magnitudes[word], False, suffix.end()) if is_rupees else (0, False, offset)  # a tax code
    exponent = lexicon.weak_magnitudes.get(word, 0)
    return exponent, True, suffix.end() if exponent else offset


def _parse_trailing_currency(text: str, affixes: Affixes) -> None:
    offset = affixes.outer_stop
    if percent := _PERCENT.match(text, offset):
        affixes.is_percentage, affixes.unit, affixes.outer_stop = True, percent[0], percent.end()
    elif currency := _CJK_CURRENCY.match(text, offset) or (
        not affixes.has_currency and _TRAILING_SYMBOL.match(text, offset)
    ):
        affixes.has_currency, affixes.outer_stop = True, currency.end()
    elif suffix := _SUFFIX_WORD.match(text, offset):
        if load_lexicon().is_currency(suffix[2]) and suffix[2] not in ("KGS", "R", "r"):  # kilograms are likelier
            affixes.has_currency, affixes.outer_stop = True, suffix.end(2)
        elif suffix[2].lower() in load_lexicon().units and not affixes.has_currency:
            affixes.unit = suffix[2]


def _parse_trailing_sign(text: str, affixes: Affixes, is_amount: bool) -> None:
    offset = affixes.outer_stop
    if (minus := _TRAILING_MINUS.match(text, offset)) and not affixes.is_code:
        is_cell = (
            _CELL_END.match(text, minus.end()) is not None and not text[minus.end() + 1 : minus.end() + 2].isdigit()
        )
        affixes.sign = Sign.NEGATIVE if is_amount else Sign.UNCLEAR if is_cell else Sign.OPTIONAL
        if _CLOSED_YEN_AMOUNT.fullmatch(text, affixes.outer_start, offset):
            affixes.sign = Sign.OPTIONAL
    elif is_amount and (minus := _SPACED_TRAILING_MINUS.match(text, offset)):
        affixes.sign = Sign.UNCLEAR  # or the next column is empty
    elif is_amount and (minus := _BOOKING_SIDE.match(text, offset)):
        affixes.sign = _get_credit_debit_sign(text, minus)
    else:
        return
    affixes.stop = affixes.outer_stop = minus.end()
    _parse_trailing_currency(text, affixes)


def _get_credit_debit_sign(text: str, side: re.Match[str]) -> Sign:
    """Return the sign of the credit or debit suffix `side`. CR is positive only with a nearby DR or DB in `text`."""
    if side[1] in ("S", "D"):  # Soll or débito after a decimal comma, and otherwise a tax code
        return Sign.UNCLEAR if "," in text[max(side.start() - 8, 0) : side.start()] else Sign.OPTIONAL
    nearby = text[max(side.start() - 2000, 0) : side.end() + 2000]
    return Sign.POSITIVE if side[1] in ("CR", "Cr") and re.search(r"\d ?D[RrB]\b", nearby) else Sign.UNCLEAR


def _parse_brackets(text: str, affixes: Affixes, is_amount: bool) -> None:
    closing = _CLOSING_BRACKET.match(text, affixes.outer_stop)
    if not closing or not (opening := _search_before(_OPENING_BRACKET, text, affixes.outer_start)):
        return
    start, stop = opening.start(), closing.end()
    has_inner_currency, affixes.start, affixes.stop = affixes.has_currency, start, stop
    affixes.outer_start, affixes.outer_stop = start, stop
    if (currency_start := _find_leading_currency(text, start)) is not None:
        affixes.has_currency, affixes.outer_start = True, currency_start
    if not affixes.exponent:
        _parse_magnitude(text, affixes)
    if not has_inner_currency and not affixes.is_percentage:
        _parse_trailing_currency(text, affixes)
    before = text[max(affixes.outer_start - 3, 0) : affixes.outer_start]
    is_aligned = not before or before.endswith(("  ", "\t", "| ", "|", ": ", ":"))
    is_cell = _CELL_END.match(text, affixes.outer_stop) is not None
    if currency_start is not None and not re.search(r"\d ?\Z", before):
        affixes.sign = Sign.NEGATIVE
    elif affixes.is_percentage or not is_amount:  # VAT (19%), twenty (20) days
        is_year = re.fullmatch(r"\((?:19|20)\d\d\)", text[start:stop])
        follows_label = not affixes.is_percentage and not is_year and start > 0 and text[start - 1] != "\n"
        affixes.sign = Sign.BRACKETED if is_cell and (follows_label or (is_aligned and before)) else Sign.OPTIONAL
    elif is_cell and (is_aligned or not (has_inner_currency or re.search(r"\d ?\Z", before))):
        affixes.sign = Sign.BRACKETED_CELL
    else:
        affixes.sign = Sign.OPTIONAL if has_inner_currency and not is_cell else Sign.BRACKETED
