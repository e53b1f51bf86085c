"""Distinguishes generated values, which are exempt from grounding, from extracted values."""

import re
from datetime import date
from itertools import islice
from typing import Any

from grammars.errors import JsonPath
from serving.decoding.grounding.arithmetic import is_item_count
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.intent import RequestIntent
from serving.decoding.grounding.leaves import Leaf
from serving.decoding.grounding.locator import LeafLocator
from serving.decoding.grounding.readings import Support

_MAX_SIBLINGS = 64
_MAX_COUNT_DIGITS = 9
_PLAIN_INTEGER = re.compile(r"(?<![\w.,/:-])x?\d{1,4}x?(?![\w.,/:%-])")


class Exemptions:
    """Finds leaves exempt from grounding. `data` is the parsed reply; `leaf_count` counts its numbers and dates."""

    def __init__(self, data: Any, leaf_count: int, index: InputIndex, locator: LeafLocator) -> None:
        self._data, self._leaf_count, self._index, self._locator = data, leaf_count, index, locator
        self._intent = RequestIntent(index)

    def is_generated(self, leaf: Leaf) -> bool:
        """Return whether the schema or request defines `leaf` as a rating, count, computed or synthetic value."""
        field = leaf.field
        if field.is_verbatim:
            return False
        if self._intent.is_invention:
            return True
        is_extracted_percentage = field.maximum == 100 and "%" in self._index.input_text
        is_requested = self._intent.asks_to_compute(field.label_words, is_only_number=self._leaf_count == 1)
        if not (is_requested or (field.is_generated and not is_extracted_percentage)):
            return False
        # A date or a number with 3 or more significant digits is unlikely to match a misreading by chance.
        is_distinct = isinstance(leaf.value, date) or len(re.sub(r"\D", "", leaf.text).strip("0")) > 2
        is_misread = is_distinct and any(match.support is Support.WRONG for match in self._locator.find_matches(leaf))
        return not (is_misread or self._locator.has_labelled_number(field.label_words))

    def is_answer(self, leaf: Leaf, *, resembles_literal: bool) -> bool:
        """Return whether `leaf` is a generated answer, because the input contains only a question or an instruction."""
        list_length = len(self._get_value(leaf.row_path[:-1])) if leaf.row_path else 0
        return (list_length > 2 or not resembles_literal) and self._intent.has_no_document(list_length)

    def is_structural(self, leaf: Leaf) -> bool:
        """Return whether `leaf` is its schema's default, an item count, a row index or an implied quantity."""
        field, row_path = leaf.field, leaf.row_path
        if any(str(default) == leaf.text or default == leaf.value for default in field.defaults):
            return True
        if leaf.is_string or not leaf.text.isdigit() or len(leaf.text) > _MAX_COUNT_DIGITS:
            return False
        count, is_integer = int(leaf.text), field.number_format.is_integer
        if is_integer and any(
            isinstance(each, list) and len(each) == count for each in self.get_siblings(leaf).values()
        ):
            return True
        if not row_path:
            is_countable = (
                is_integer and not field.is_nullable and not self._locator.has_labelled_number(field.label_words)
            )
            return is_countable and is_item_count(count, self._index, field.label_words)
        if len(leaf.path) != len(row_path) + 1:
            return False
        line = self._locator.get_row_line(leaf)
        is_implied = count == 1 and line is not None and not _PLAIN_INTEGER.search(self._index.text[slice(*line)])
        return is_implied or self._is_row_index(leaf, count)

    def get_siblings(self, leaf: Leaf) -> dict[str, Any]:
        parent = self._get_value(leaf.path[:-1]) if leaf.path else None
        return dict(islice(parent.items(), _MAX_SIBLINGS)) if isinstance(parent, dict) else {}

    def _is_row_index(self, leaf: Leaf, value: int) -> bool:
        rows, row_index = self._get_value(leaf.row_path[:-1]), int(leaf.row_path[-1])
        neighbours = {step: rows[row_index + step] for step in (-1, 1) if 0 <= row_index + step < len(rows)}
        is_counted = (
            isinstance(row, dict) and row.get(leaf.path[-1]) == value + step for step, row in neighbours.items()
        )
        return value - row_index in (0, 1) and bool(neighbours) and all(is_counted)

    def _get_value(self, path: JsonPath) -> Any:
        value = self._data
        for step in path:
            value = value[step]
        return value
