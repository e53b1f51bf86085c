"""Character folding, and the equivalence of two spellings of a string."""

import re
from collections.abc import Iterable
from itertools import accumulate

Span = tuple[int, int]  # half-open, in characters

CURRENCY_SYMBOLS = "$€£¥₹₩₽₺₫฿₪₱₴₦"
CJK = "\u3040-\u9fff\uac00-\ud7af"  # for use in a character class
NO_BREAK_SPACE = "\u00a0"

_ZERO_DIGITS = "\u0660\u06f0\u0966\u09e6\u0e50"  # Arabic, Persian, Devanagari, Bengali and Thai
_FOLDING_TABLE = (
    {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) != "，"}
    | {ord(zero) + digit: ord("0") + digit for zero in _ZERO_DIGITS for digit in range(10)}
    | str.maketrans("\u3000\u202f\u2009’￥￡￦٫٬‐‑", f" {NO_BREAK_SPACE * 2}'¥£₩.,--")
)
# A full-width comma usually separates clauses, as in 单价100，200件.
_FULL_WIDTH_GROUP_SEPARATOR = re.compile(r"，(?:(?<=[０-９]，)(?=[０-９]{3})|(?<=\d，)(?=0\d\d|\d{3}\.\d))")
_PUNCTUATION = re.compile(r"[\W_]+")
_SIGNIFICANT_SYMBOL = re.compile(
    r"^[-−](?!\s)|(?<=[^\w)])[-−](?=\d)|(?<=\w)(?:[+#*]+|-$)(?!\d)|(?<=[A-Z])\+|[<>≤≥±~%‰]|\((?=[\d.,]+\)$)"
)
_DECIMAL_NUMBER = re.compile(r"(?<![\d.,])\d*[.,]\d+(?![.,]?\d)")
_DATA_RATE = re.compile("[kKMGT][bB](?:ps|/s)")
_MIN_CODE_DIGITS = 7  # a phone number may be regrouped, but 10-15 is not 1015


def fold_characters(text: str) -> str:
    """Replace full-width forms and non-ASCII digits in `text` with ASCII, preserving offsets."""
    return text if text.isascii() else _FULL_WIDTH_GROUP_SEPARATOR.sub(",", text).translate(_FOLDING_TABLE)


def normalize_alphanumeric(text: str) -> str:
    """Return only the letters and digits of `text`, case-folded."""
    return _PUNCTUATION.sub("", fold_characters(text).casefold())


def filter_by_prefix(prefix: str, texts: Iterable[str]) -> list[str]:
    """Return the `texts` whose alphanumeric form starts with `prefix`, reading only the start of each."""
    pattern = re.compile("".join(rf"[\W_]*{character}" for character in prefix))
    return [text for text in texts if pattern.match(fold_characters(text).casefold())]


def is_equivalent(text: str, other: str) -> bool:
    """Return whether `text` and `other` differ only in width, case and insignificant punctuation."""
    text, other = fold_characters(text), fold_characters(other)
    if not (key := normalize_alphanumeric(text)) or key != normalize_alphanumeric(other):
        return False
    if any(pattern.findall(text) != pattern.findall(other) for pattern in (_DECIMAL_NUMBER, _SIGNIFICANT_SYMBOL)):
        return False
    if 0 < len(set(text) & set(CURRENCY_SYMBOLS)) < len(set(text + other) & set(CURRENCY_SYMBOLS)):
        return False
    is_unit_symbol = (len(text) <= 3 and re.search("[a-z][A-Z]", f"{text} {other}")) or _DATA_RATE.fullmatch(text)
    if is_unit_symbol and text != other:
        return False  # mW is not MW, and Mbps is not MBps
    if "@" in text:  # every character of an e-mail address is significant
        return text.casefold() == other.casefold()
    return _has_same_digit_groups(text, other)


def has_cjk_character(text: str) -> bool:
    return not text.isascii() and re.search(f"[{CJK}]", text) is not None


def differ_in_script(text: str, other: str) -> bool:
    """Return whether exactly one of `text` and `other` is in a CJK script, as in a translation."""
    return has_cjk_character(text) != has_cjk_character(other)


def split_words(identifier: str) -> list[str]:
    """Split `identifier` into lower-case words, including at camelCase boundaries."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", identifier).casefold())


def get_line_span(text: str, offset: int, max_width: int = 400) -> Span:
    """Return the line around `offset`, limited to `max_width` characters on each side."""
    start = max(offset - max_width, 0)
    stop = text.find("\n", offset, offset + max_width)
    return max(text.rfind("\n", start, offset) + 1, start), min(offset + max_width, len(text)) if stop < 0 else stop


def _has_same_digit_groups(text: str, other: str) -> bool:
    lengths, other_lengths = ([len(group) for group in re.findall(r"\d+", each)] for each in (text, other))
    if lengths == other_lengths:
        return True
    is_range = len(lengths) == 2 and lengths[0] == lengths[1]
    boundaries, other_boundaries = set(accumulate(lengths)), set(accumulate(other_lengths))
    is_regrouped = boundaries < other_boundaries or (boundaries > other_boundaries and min(lengths[1:]) > 1)
    return sum(lengths) >= _MIN_CODE_DIGITS and is_regrouped and not is_range
