"""Table base class with header detection. Handles blank rows and columns, title rows and a missing header."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from serving.errors import InvalidRequest

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
SAMPLE_LINES = 200
INPUT_COLUMN = "input"  # the default input column
FILE_COLUMN = "file"  # holds each document's relative path

NumberedRow = tuple[int, list[str]]  # (starting line number, cells)

_DATA_CELL = re.compile(r"[\W_]*\d[\d\W_]*|\S+@\S+\.\w+|https?://\S+|.*[!。！]|\S+( \S+){2,}\.")  # never a header


@dataclass(frozen=True, slots=True)
class TableLayout:
    """User-specified input options, which override auto-detection."""

    columns: Sequence[str] = ()
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None  # 0 means no header
    quotes: bool | None = None  # whether a leading quote starts a quoted cell
    sheet: str | None = None


def normalize_name(name: str) -> str:
    return name.strip().casefold()


class Table(ABC):
    delimiter: str | None = None

    def __init__(self, file: Path, sample: list[NumberedRow], layout: TableLayout) -> None:
        """Detect the header from `sample`, the first rows starting at `layout.header_line` if that is set."""
        self._file = file
        if not sample:
            raise InvalidRequest(f"{file} has no rows")
        self.header_line, self._header = (0, []) if layout.header_line == 0 else self._find_header(sample, layout)
        self.names = [name.strip() for name in self._header]
        if repeated := [name for name, count in Counter(filter(None, self.names)).items() if count > 1]:
            raise InvalidRequest(f"{file}, line {self.header_line}: two columns are named {repeated[0]!r}: rename one")
        self.notes: dict[str, str] = {}  # messages about skipped content, by category
        if self.header_line > 1:
            self.notes["header"] = f"the header is on line {self.header_line}; earlier lines are skipped"

    def __iter__(self) -> Iterator[dict[str, str]]:
        return (row for _, row in self.iter_numbered_rows())

    def iter_numbered_rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield `(line, row)` for each data row. A cell without a column name is keyed as `column N`."""
        for line, cells in islice(self._iter_records(), 1 if self.header_line else 0, None):
            row = {}
            for index in range(max(len(cells), len(self.names))):
                name = self.names[index] if index < len(self.names) else ""
                cell = cells[index] if index < len(cells) else ""
                if name or cell.strip():
                    row[name or f"column {index + 1}"] = cell
            yield line, row

    @abstractmethod
    def _iter_records(self) -> Iterator[NumberedRow]:
        """Yield the non-blank rows, starting with the header."""

    def _find_header(self, sample: list[NumberedRow], layout: TableLayout) -> NumberedRow:
        if (index := 0 if layout.header_line else find_header_index(sample, layout)) is not None:
            return sample[index]
        # The header is never sent to the model, so raise on ambiguity rather than drop a data row.
        line, cells = sample[0]
        name_count = count_nonblank(cells[1:])  # pandas leaves the index column unnamed
        for later_line, row in sample[1:4]:
            if count_nonblank(row[1:]) > name_count * 2:
                raise InvalidRequest(
                    f"{self._file}: line {line} has too few column names for line {later_line}: if it is a title, "
                    f"pass --header-line {later_line}; if it is the header, pass --header-line {line}"
                )
        if (len(cells) == 1 and normalize_name(cells[0]) != "text") or self._is_data_row(sample):
            raise InvalidRequest(
                f"{self._file}: line {line} ({cells[0][:40]!r}) could be a header or the first input: "
                f"pass --header-line {line} for a header, or --header-line 0 for none"
            )
        return line, cells

    def _is_data_row(self, sample: list[NumberedRow]) -> bool:
        (_, first), *rest = sample
        columns = ([row[index].strip() for _, row in rest if index < len(row)] for index in range(len(first)))
        pairs = zip(map(str.strip, first), columns, strict=True)
        return any(_is_similar_to_column(cell, column) for cell, column in pairs if cell)


def find_header_index(rows: list[NumberedRow], layout: TableLayout) -> int | None:
    """Return the index of the first row that contains all `layout.columns` (by default `input`), or None."""
    names = set(map(normalize_name, layout.columns or [INPUT_COLUMN]))
    index = next((index for index, (_, cells) in enumerate(rows) if names <= set(map(normalize_name, cells))), None)
    # An earlier row with as many cells is not a title, so the match is a data value rather than a header.
    if index and any(count_nonblank(cells) >= count_nonblank(rows[index][1]) > 1 for _, cells in rows[:index]):
        return None
    return index


def count_nonblank(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _is_similar_to_column(cell: str, column: list[str]) -> bool:
    """Return whether `cell` resembles the data in `column`: by pattern, by masked text or by sentence length."""
    if _DATA_CELL.fullmatch(cell) or _mask_digits(cell) in map(_mask_digits, column):
        return True
    lengths = sorted(len(other.split()) for other in column if other)
    word_count = len(cell.split())
    is_sentence = word_count >= 4 and not cell.endswith(("?", ":", ")"))
    return is_sentence and bool(lengths) and word_count / 3 <= lengths[len(lengths) // 2] <= word_count * 3


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)
