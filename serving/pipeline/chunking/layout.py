"""The structure of an input: its tables, its records, and the offsets that no list item can cross."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from grammars.schema.subschemas import Schemas, get_subschemas
from serving.decoding.grounding.text import Span, fold_characters, split_words
from serving.decoding.values.trees import get_schema_types

_MIN_TABLE_ROWS = 3
_MIN_PLAIN_TABLE_ROWS = 6  # with no delimiters, aligned columns or field names to identify its header
_MAX_HEADER_LENGTH = 1000  # characters
_MAX_TABLE_GAP = 2  # lines, such as a wrapped cell or a page footer, after which a table continues
_MAX_RECORD_LINES = 8
_MIN_RECORD_COUNT = 3
_MAX_SCHEMA_PATHS = 500
_UNDELIMITED = "undelimited"

_LINE = re.compile(r"[^\n\r\f]+")
_SENTENCE_END = re.compile(r"[.!?。][\"'”’)]?$")
_NUMBER = re.compile(r"[-+−(]?[$€£¥]?\d(?:[\d.,:/'-]*\d)?[-)]?")
_WORDS = re.compile(r"[^\W\d_]+(?:[ '&-]+[^\W\d_]+)*")
_LABEL = re.compile(r"[-*• ]*([^\W\d][^:=|\t]{0,30}?) ?(?::(?!\d\d\b)|=)")
_BULLET = re.compile(r"[-*•] |\d+[.)] ")
_HORIZONTAL_RULE = re.compile(r"[-=_+|: \t]*[-=_]{3}[-=_+|: \t]*")
_PLACEHOLDER = re.compile(r"[-–—?]*|n/?a|none|null|unknown|tb[cd]", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class SchemaHints:
    """Schema-derived hints about the input's layout."""

    field_words: frozenset[str] = frozenset()
    item_field_count: int = 1  # of the widest list item; a line with fewer cells is not a whole item
    has_nested_lists: bool = False  # an item may then span any number of rows


class _Line(NamedTuple):
    start: int
    text: str  # stripped and folded
    stop: int
    row_type: str  # a delimiter and its count, `_UNDELIMITED`, or empty if the line is not a row
    pattern: str  # equal for lines with the same label, or else with the same sequence of words and numbers


def build_schema_hints(schema: Any) -> SchemaHints:
    field_words, field_counts, has_nested_lists = set[str](), Counter[tuple[str | int, ...]](), False
    paths: list[tuple[str | int, ...]] = [()]
    for path in paths:
        schemas = get_subschemas(schema, path)
        steps = _list_child_steps(schemas)
        field_words.update(word for step in steps if isinstance(step, str) for word in split_words(step))
        if 0 in path:
            has_nested_lists |= 0 in steps
            field_counts[path[: path.index(0)]] += not steps
        if len(paths) < _MAX_SCHEMA_PATHS:  # a schema may be recursive
            paths += [(*path, step) for step in steps]
    return SchemaHints(frozenset(field_words), max(field_counts.values(), default=1), has_nested_lists)


def _list_child_steps(schemas: Schemas) -> list[str | int]:
    keys = dict.fromkeys(key for schema in schemas for key in schema.get("properties", {}))
    return [*keys, 0] if "array" in get_schema_types(schemas) else [*keys]


class Layout:
    """A layout index, built in time linear in `text`. Each offset list contains sorted line start offsets."""

    def __init__(self, text: str, hints: SchemaHints) -> None:
        self._text, self._hints = text, hints
        self._lines = lines = [_parse_line(match) for match in _LINE.finditer(text) if not match[0].isspace()]
        self._line_starts = [line.start for line in lines]
        self._pattern_counts = Counter(line.pattern for line in lines)
        self._first_offsets = {line.pattern: line.start for line in reversed(lines)}
        self._headers: list[tuple[Span, Span]] = []  # the span of a table's rows, and that of its header
        self.row_starts: list[int] = []
        self._find_tables()
        self.row_breaks = [lines[index].start for index in range(1, len(lines)) if self._is_row_break(index)]
        self.paragraph_breaks = [lines[i].start for i in range(1, len(lines)) if self._is_paragraph_break(i)]

    def get_header(self, offset: int) -> Span | None:
        """Return the header of the table whose rows include `offset`."""
        index = bisect_right(self._headers, offset, key=lambda table: table[0][0]) - 1
        return self._headers[index][1] if index >= 0 and offset < self._headers[index][0][1] else None

    def find_record_starts(self, start: int, stop: int) -> tuple[list[int], bool]:
        """Return the likely starts of multi-line records in `[start, stop]`, and whether a label identifies them."""
        lines = self._lines[bisect_left(self._line_starts, start) : bisect_right(self._line_starts, stop)]
        patterns = {line.pattern for line in lines if self._pattern_counts[line.pattern] >= _MIN_RECORD_COUNT}
        if len(patterns) < 2:
            return [], False
        first_pattern = min(patterns, key=self._first_offsets.__getitem__)
        is_labelled = all(pattern.startswith("label ") for pattern in patterns)
        return [line.start for line in lines if line.pattern == first_pattern], is_labelled

    def _is_row_break(self, index: int) -> bool:
        """Return whether the lines on both sides of the start of line `index` are complete items."""
        line = self._lines[index]
        if self._hints.has_nested_lists or not line.row_type or self._lines[index - 1].pattern != line.pattern:
            return False
        first = max(min(index - 2, len(self._lines) - 4), 0)
        if any(each.pattern != line.pattern or not each.row_type for each in self._lines[first : first + 4]):
            return False
        if len(_split_cells(line)) < self._hints.item_field_count:
            return False
        if self._hints.item_field_count == 1:
            return True
        # First cells that are field names, or that repeat in a cycle, are the keys of multi-line records.
        keys = [_get_first_word(each.text) for each in self._lines[first : first + _MAX_RECORD_LINES]]
        is_cyclic = any(keys[period:] == keys[:-period] for period in range(2, len(keys) // 2 + 1))
        return len(set(keys)) == 1 or not (is_cyclic or len(self._hints.field_words.intersection(keys)) > 1)

    def _is_paragraph_break(self, index: int) -> bool:
        """Return whether line `index` starts a paragraph. A page break or a gap after a heading does not."""
        previous = self._lines[index - 1]
        if not self._follows_blank_line(index) or previous.text.endswith(":") or "\f" in self._get_gap(index):
            return False
        is_sentence = _SENTENCE_END.search(previous.text[-2:]) is not None
        is_single_line = index == 1 or self._follows_blank_line(index - 1) or "\f" in self._get_gap(index - 1)
        return not is_single_line or (is_sentence and not previous.pattern.startswith("label "))

    def _follows_blank_line(self, index: int) -> bool:
        gap = self._get_gap(index)
        return (gap.count("\n") or gap.count("\r")) > 1

    def _get_gap(self, index: int) -> str:
        """Return the whitespace between line `index` and the previous line."""
        return self._text[self._lines[index - 1].stop : self._lines[index].start]

    def _find_tables(self) -> None:
        lines = [line for line in self._lines if not _HORIZONTAL_RULE.fullmatch(line.text[:200])]
        header, previous_type, previous_stop, stop = None, "", 0, 0
        for row_type, group in groupby(lines, key=lambda line: line.row_type):
            rows = list(group)
            start, stop = stop, stop + len(rows)
            if not row_type or len(rows) < _MIN_TABLE_ROWS:
                continue
            self.row_starts += [row.start for row in rows]
            is_continuation = row_type == previous_type and start - previous_stop <= _MAX_TABLE_GAP
            header = header if is_continuation else None
            table = lines[start - 1 : stop] if start and row_type == _UNDELIMITED else rows
            if len(table) > len(rows) and not self._is_header(table[0], rows, is_continuation):
                table = rows
            rows_start = rows[0].start
            # A header may start any paragraph of the run, as when two tables have the same number of columns.
            for index, (line, following) in enumerate(pairwise(table)):
                is_first = index == 0 or self._text.count("\n", table[index - 1].stop, line.start) > 1
                if is_first and self._is_header(line, table[index + 1 : index + 21], is_continuation or index > 0):
                    if header and rows_start < line.start:
                        self._headers.append(((rows_start, line.start), header))
                    header, rows_start = (line.start, following.start), following.start
            if header:
                self._headers.append(((rows_start, rows[-1].stop), header))
            previous_type, previous_stop = row_type, stop

    def _is_header(self, line: _Line, rows: list[_Line], is_continuation: bool) -> bool:
        """Return whether `line` is the header of `rows`. A false positive would repeat a data row in each chunk."""
        if rows[0].start - line.start > _MAX_HEADER_LENGTH or _SENTENCE_END.search(line.text):
            return False
        is_delimited = rows[0].row_type != _UNDELIMITED
        if is_delimited and "---" in self._text[line.stop : rows[0].start] and not is_continuation:
            return True
        numbers = re.findall(r"(?<!\w)\d+", line.text)
        are_years = len(numbers) > 1 and all(re.fullmatch(r"(?:19|20)\d\d", number) for number in numbers)
        if numbers and not (are_years and all(abs(int(a) - int(b)) == 1 for a, b in pairwise(numbers))):
            return False
        words = set(split_words(line.text))
        field_count = len(self._hints.field_words & words)
        has_numeric_rows = 2 * sum(bool(re.search(r"(?<!\w)\d", row.text)) for row in rows) > len(rows)
        if is_delimited:
            cells = _split_cells(line)
            if any(map(_PLACEHOLDER.fullmatch, cells[1:])):
                return field_count > 1
            is_repeated = any(
                cell == other
                for row in rows
                if row.text != line.text
                for cell, other in zip(cells, _split_cells(row), strict=False)
            )
            return not is_repeated and (field_count > is_continuation or has_numeric_rows)
        if ":" in line.text or len(line.text.split()) < 2 or any(row.pattern.startswith("label ") for row in rows[:3]):
            return False
        return field_count > 1 or (
            not is_continuation and (field_count > 0 or "  " in line.text or len(rows) >= _MIN_PLAIN_TABLE_ROWS)
        )


def _parse_line(match: re.Match[str]) -> _Line:
    text = fold_characters(match[0]).strip(" ")
    row_type = _get_row_type(text)
    if row_type not in ("", _UNDELIMITED):
        pattern = row_type
    elif label := _LABEL.match(text):
        pattern = f"label {_NUMBER.sub('9', label[1])}"
    else:
        pattern = "".join(_NUMBER.sub("9", _WORDS.sub("a", text)).split())
    return _Line(match.start(), text, match.end(), row_type, pattern)


def _get_row_type(text: str) -> str:
    for delimiter in "|\t":
        if delimiter in text.lstrip("\t"):
            return f"{delimiter}{text.count(delimiter)}"
    is_sentence = _SENTENCE_END.search(text[-2:]) is not None
    unquoted = re.sub(r'"[^"]*"', "x", text)
    for delimiter in ";,":
        is_grouping = delimiter == "," and " " in unquoted and not re.search(r"\D,|,\D", unquoted)
        if delimiter in unquoted and not (is_sentence or is_grouping or f"{delimiter} " in unquoted):
            return f"{delimiter}{unquoted.count(delimiter)}"
    if _BULLET.match(text):
        return _UNDELIMITED
    is_wrapped_prose = not (text[0].isupper() or text[0].isdigit() or text[-1].isdigit())
    return _UNDELIMITED if re.search(r"\d", text) and not (is_sentence or is_wrapped_prose) else ""


def _split_cells(line: _Line) -> list[str]:
    if line.row_type in ("", _UNDELIMITED):
        return _NUMBER.findall(line.text) + _WORDS.findall(line.text)
    return [cell.strip() for cell in line.text.strip("|").split(line.row_type[0])]


def _get_first_word(text: str) -> str:
    return word[0].casefold() if (word := re.search(r"\w+", text)) else ""
