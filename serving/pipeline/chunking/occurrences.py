"""Finds the occurrences of a JSON scalar in a chunk, and scores their labels."""

import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any

from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.numbers import NUMERAL, NumberFormat, NumberLiteral
from serving.decoding.grounding.text import CJK, Span, fold_characters, split_words
from serving.decoding.values.trees import is_number

_MAX_LABEL_LENGTH = 60  # characters
_ANY_SIGN = NumberFormat(sign="absolute", is_integer=True)
_TOTAL = re.compile(
    r"\b(?:tota(?:l|le|al)|gesamt\w*|(?:end|rechnungs)(?:betrag|summe)|summ[ae]|(?:amount|balance) due|razem|toplam"
    r"|итого|всего)\b|合计|合計|总计|總計|总额|總額|总金额|总价|共计|総額|합계|총액"
)
_GRAND_TOTAL = re.compile(r"\b(?:grand|due|payable|ttc|général|general)\b|价税合计|总计|總計")
_SUBTOTAL = re.compile(r"\b(?:sub|sous)[- ]?tota\w+|zwischensumme|小计|小計|소계")
_PARTIAL_TOTAL = re.compile(r"\b(?:page|line|running|net|netto|ht|excl|before|tax|vat|discount)\b|本页")


class OccurrenceFinder:
    def __init__(self, text: str, locale: str | None, document_index: InputIndex) -> None:
        self._locale, self._document_index = locale, document_index
        self._index = InputIndex(text, locale, document=document_index)

    def slice_text(self, span: Span) -> "OccurrenceFinder":
        return OccurrenceFinder(self._index.input_text[slice(*span)], self._locale, self._document_index)

    @cached_property
    def _text(self) -> str:
        return _fold_case(self._index.input_text)

    def find_spans(self, value: Any) -> list[Span]:
        """Return the spans of `value` in any case or format, including literals that it is a misreading of."""
        if is_number(value):
            return self._find_number(Decimal(repr(value)))
        if not isinstance(value, str) or not value.strip():
            return []
        if re.fullmatch(r"-?\d{1,40}(?:\.\d{1,40})?", value) and (spans := self._find_number(Decimal(value))):
            return spans
        if re.match(r"\d{4}-\d\d-\d\d(?:$|T)", value):
            with suppress(ValueError):
                matches = self._index.match_date(date.fromisoformat(value[:10]), self._index.get_conventions())
                if matches:
                    return [match.span for match in matches]
        return self._find_string(_fold_case(value).split())

    def may_state_number(self, value: Any) -> bool:
        """Return whether `value` is a number that occurs in the text at any scale, such as 500 cents for 5.00."""
        conventions = self._index.get_conventions()
        return is_number(value) and bool(self._index.match_number(Decimal(repr(value)), conventions, _ANY_SIGN))

    def is_stated(self, value: Any) -> bool:
        if isinstance(value, str):
            return bool(self.find_spans(value)) or self._index.contains_digits_of(value)
        return self._index.contains_value(value)

    def is_stated_exactly(self, value: Any) -> bool:
        return isinstance(value, str) and value in self._index.input_text

    def score_label(self, value: Any, field_name: str) -> int:
        """Return how well the text before any occurrence of `value` matches `field_name`. 0 is no match."""
        return max((_score_label(self._get_label(start), field_name) for start, _ in self.find_spans(value)), default=0)

    def find_labelled_total(self, field_name: str) -> Decimal | None:
        """Return the last amount that ends a line and is labelled as the total, if `field_name` names a total."""
        if not (_TOTAL.search(" ".join(split_words(field_name))) and _TOTAL.search(self._text)):
            return None
        for match in reversed(list(NUMERAL.finditer(self._index.text))):
            literal, label = NumberLiteral.from_match(match), self._get_label(match.start())
            is_last = not self._text[literal.affixes.outer_stop :].partition("\n")[0].strip(" .|\r")
            if literal.values and is_last and _TOTAL.search(label) and _score_label(label, field_name) > 1:
                return next(iter(literal.get_readings(self._index.get_conventions())))
        return None

    def _get_label(self, offset: int) -> str:
        """Return the last non-blank line of the text between the previous number and `offset`."""
        text = self._text[max(offset - _MAX_LABEL_LENGTH, 0) : offset].rstrip()
        text = re.sub(r"\([^()]*\)|\d[\d.,]* ?%", " ", text.rpartition("\n")[2])
        return re.split(r"\d|[。;]", text)[-1]

    def _find_number(self, value: Decimal) -> list[Span]:
        matches = self._index.match_number(value, self._index.get_conventions(), _ANY_SIGN)
        return list(dict.fromkeys(match.span for match in matches if not match.is_rescaled))

    def _find_string(self, words: list[str]) -> list[Span]:
        """Match `words` separated by any whitespace. No regex is compiled, since it would not be reused."""
        text, spans = self._text, []
        start = text.find(words[0])
        while start >= 0:
            stop = start
            for word in words:
                while text[stop : stop + 1].isspace():
                    stop += 1
                if not text.startswith(word, stop):
                    break
                stop += len(word)
            else:
                spans.append((start, stop))
            start = text.find(words[0], start + 1)
        return spans


def _fold_case(text: str) -> str:
    """Fold the width and case of `text`, preserving offsets. Only İ has a longer lower-case form."""
    return fold_characters(text).replace("İ", "i").lower()


def _score_label(label: str, field_name: str) -> int:
    name_words = {word for word in split_words(field_name) if len(word) > 2 or not word.isascii()} - {"the", "and"}
    name = " ".join(split_words(field_name))
    if _SUBTOTAL.search(name):
        return 4 * bool(_SUBTOTAL.search(label))
    if _SUBTOTAL.search(label):
        return 0
    label_words = set(split_words(label))
    score = 2 * sum(word in label_words or bool(re.match(f"[{CJK}]", word) and word in label) for word in name_words)
    if _TOTAL.search(name) and _TOTAL.search(label):
        score += 2 * (_TOTAL.findall(name)[0] not in label)  # a synonym scores the same as an exact match
        is_partial = not name_words.issuperset(_PARTIAL_TOTAL.findall(label))
        score += bool(_GRAND_TOTAL.search(label)) - is_partial
    return score
