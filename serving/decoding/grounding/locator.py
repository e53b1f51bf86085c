"""Finds the most likely source literal in the input for each leaf of a reply."""

import re
from bisect import bisect_left
from collections import Counter
from decimal import Decimal
from functools import cache, cached_property
from typing import Any

from grammars.errors import JsonPath
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.leaves import Leaf
from serving.decoding.grounding.readings import Match, Support
from serving.decoding.grounding.text import Span, fold_characters, get_line_span, split_words

_MAX_LABEL_DISTANCE = 60  # characters
_MAX_ROW_DISTANCE = 2000  # characters between one row of a list and the next
_MAX_RANKED_MATCHES = 16
_MIN_CODE_DIGITS, _MAX_CODE_DIGITS = 7, 40


class LeafLocator:
    """Disambiguates equal literals by field label or row offset. Leaves must be passed in reply order."""

    def __init__(self, index: InputIndex) -> None:
        self._index = index
        self._matches: dict[tuple[Any, ...], list[Match]] = {}
        self._row_offsets: dict[JsonPath, int] = {}  # input offset of each list's latest row
        self._row_lines: dict[JsonPath, Span | None] = {}
        self._label_stops: dict[tuple[JsonPath, int], list[int]] = {}  # of the rows' strings, by list and line end
        self._use_counts, self.fragment_counts = Counter[Span](), Counter[Span]()
        self.has_labelled_number = cache(self._search_labelled_number)

    def find_matches(self, leaf: Leaf) -> list[Match]:
        field, value = leaf.field, leaf.value
        if (key := (value, leaf.time_of_day, field.conventions, field.number_format)) not in self._matches:
            conventions = self._index.get_conventions(field.conventions)
            if isinstance(value, Decimal):
                self._matches[key] = self._index.match_number(value, conventions, field.number_format)
            elif value:
                self._matches[key] = self._index.match_date(value, conventions)
            else:
                span = None if leaf.time_of_day is None else self._index.times.get(leaf.time_of_day)
                self._matches[key] = [Match(span, Support.CERTAIN)] if span else []
        return self._matches[key]

    def locate_leaf(self, leaf: Leaf, row_strings: list[str]) -> Match | None:
        """Return the best match for `leaf`. A misreading becomes ambiguous if another literal has that value."""
        row_path, matches = leaf.row_path, self.find_matches(leaf)
        if row_path and row_path not in self._row_lines:
            self._row_lines[row_path] = self._find_row_line(row_path[:-1], row_strings)
        if not matches:
            return None
        line, offset = self.get_row_line(leaf), self._row_offsets.get(row_path[:-1], 0) if row_path else 0
        first = bisect_left(matches, line[0] if line else offset, key=lambda match: match.span[0])
        candidates = matches[first : first + _MAX_RANKED_MATCHES]
        if not any(match.support is Support.CERTAIN for match in candidates):
            candidates.append(min(matches, key=lambda match: match.support))

        def rank_match(match: Match) -> tuple[bool, Support, int]:
            is_whole = not (match.is_fragment or match.is_rescaled or match.support is Support.OVERPRECISE)
            return not (is_whole and self.is_at_field(leaf, match)), match.support, self._use_counts[match.span]

        best = min(candidates, key=rank_match) if len(candidates) > 1 else candidates[0]
        if best.support is Support.WRONG:
            if any(match.support < Support.WRONG and not match.is_fragment for match in candidates):
                best = best._replace(support=Support.AMBIGUOUS)
            elif not self.is_at_field(leaf, best):  # it may be a misreading of several literals
                rivals = (match for match in candidates if match.is_rescaled == best.is_rescaled)
                readings = (reading for match in (best, *rivals) for reading in match.alternatives)
                best = best._replace(alternatives=tuple(dict.fromkeys(readings)))
        self._use_counts[best.span] += 1
        self.fragment_counts[best.span] += best.is_fragment
        if row_path and not line and best.span[0] >= offset:
            self._row_offsets[row_path[:-1]] = best.span[0]
        return best

    def is_at_field(self, leaf: Leaf, match: Match) -> bool:
        """Return whether `match` is in the row of `leaf`, or follows a label with one of its `label_words`."""
        if line := self.get_row_line(leaf):
            return line[0] <= match.span[0] < line[1]
        line_start, _ = get_line_span(self._index.text, match.span[0], _MAX_LABEL_DISTANCE)
        label = re.split(r"\d\D??\s", self._index.text[line_start : match.span[0]])[-1]  # after the previous number
        return not leaf.field.label_words.isdisjoint(split_words(label))

    def is_in_other_row(self, leaf: Leaf, match: Match) -> bool:
        """Return whether the amount `match` is on another row's line, while the line of `leaf` has a number."""
        line, (_, line_stop) = self.get_row_line(leaf), get_line_span(self._index.text, match.span[0])
        if not line or not match.is_money or line[1] == line_stop:
            return False
        list_path = leaf.row_path[:-1]
        own_labels, other_labels = (self._label_stops.get((list_path, stop), ()) for stop in (line[1], line_stop))
        if len(own_labels) != 1 or len(other_labels) != 1 or match.span[0] < other_labels[0]:
            return False  # prose, where a row may wrap
        return re.search(r"\d", self._index.text[own_labels[0] : line[1]]) is not None

    def find_component(self, leaf: Leaf) -> Span | None:
        """Locate a `leaf` that is not a whole literal: a date component, a grouped code, or a string such as v2.1."""
        text, field = self._index.text, leaf.field
        if leaf.is_string:
            start = -1 if field.is_decimal or self.find_matches(leaf) else text.find(leaf.text)
            return None if start < 0 else (start, start + len(leaf.text))
        if not leaf.text.isdigit() or not (field.number_format.is_integer or field.is_date_part):
            return None
        if _MIN_CODE_DIGITS <= len(leaf.text) <= _MAX_CODE_DIGITS and not self.find_matches(leaf):
            code = re.search(rf"(?<![\d.,]){'[- ()/]{0,2}'.join(leaf.text)}(?![.,]?\d)", text)
            return code.span() if code else None
        return self._date_components.get(leaf.text) if field.is_date_part or len(leaf.text) == 4 else None

    def get_row_line(self, leaf: Leaf) -> Span | None:
        return self._row_lines.get(leaf.row_path)

    @cached_property
    def _date_components(self) -> dict[str, Span]:
        """Each year, month and day of the input's dates, mapped to the first literal that contains it."""
        literals = reversed(self._index.dates)
        months = {str(literal.candidates[0].month): literal.span for literal in literals if not literal.separator}
        dates = reversed(self._index.full_dates.items())
        return months | {str(number): span for day, span in dates for number in (day.year, day.month, day.day)}

    def _search_labelled_number(self, label_words: frozenset[str]) -> bool:
        """Return whether the input has a number labelled with one of `label_words`, as in `Guests: 4` or `4 guests`."""
        words = "|".join(re.escape(word.removesuffix("s")) for word in label_words)
        pattern = rf"(?i)\b(?:{words})s? ?[:=][ \t]*\D?\d|\d (?:{words})s?\b"
        return bool(words) and re.search(pattern, self._index.text[: len(self._index.input_text)]) is not None

    def _find_row_line(self, list_path: JsonPath, row_strings: list[str]) -> Span | None:
        text, offset = self._index.text, self._row_offsets.get(list_path, 0)
        for string in sorted((string for string in row_strings if len(string) > 1), key=len, reverse=True):
            if (start := text.find(fold_characters(string), offset, offset + _MAX_ROW_DISTANCE)) >= 0:
                self._row_offsets[list_path] = start + len(string)
                line_start, line_stop = get_line_span(text, start)
                self._label_stops.setdefault((list_path, line_stop), []).append(start + len(string))
                return max(line_start, offset), line_stop
        return None
