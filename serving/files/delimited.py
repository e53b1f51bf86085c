"""CSV and TSV reader with delimiter and quoting detection."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from serving.errors import InvalidRequest
from serving.files.table import SAMPLE_LINES, NumberedRow, Table, TableLayout, count_nonblank, find_header_index
from serving.files.text import read_lines

_DELIMITERS = ",;\t"
_SEP_DIRECTIVE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's delimiter directive on the first line

csv.field_size_limit(8 * 2**20)


class DelimitedTable(Table):
    delimiter: str

    def __init__(self, file: Path, layout: TableLayout) -> None:
        if layout.sheet:
            raise InvalidRequest(f"--sheet applies to .xlsx files only, not to {file}")
        self._file, self._encoding = file, layout.encoding
        self._quotes = layout.quotes is not False
        head = list(islice(read_lines(file, layout.encoding), SAMPLE_LINES + (layout.header_line or 0)))
        directive = _SEP_DIRECTIVE.fullmatch(head[0]) if head else None
        self._first_line = max(layout.header_line or 1, 2 if directive else 1)
        candidates = layout.delimiter or (directive[1] if directive else _DELIMITERS)
        samples = {delimiter: list(self._parse_rows(iter(head), delimiter)) for delimiter in candidates}
        self.delimiter = max(samples, key=lambda delimiter: _score_delimiter(samples[delimiter], layout))
        super().__init__(file, samples[self.delimiter], layout)
        self._first_line = self.header_line or self._first_line
        if self.delimiter == "\t" and layout.quotes is None and (stray_line := self._find_quoting_error()):
            self._disable_quoting(stray_line)

    def _iter_records(self) -> Iterator[NumberedRow]:
        width = len(self._header)
        for line, cells in self._parse_file():
            if width and count_nonblank(cells[width:]):
                raise InvalidRequest(
                    f"{self._file}, line {line}: the row has {len(cells)} cells, and the header on line "
                    f"{self.header_line} has {width}: quote any cell that contains "
                    f"{self.delimiter!r}, or correct the layout with --header-line or --delimiter"
                )
            yield line, cells

    def _is_data_row(self, sample: list[NumberedRow]) -> bool:
        is_prose = _has_leading_spaces(first := sample[0][1]) and all(len(cell.split()) > 1 for cell in first)
        return is_prose or super()._is_data_row(sample)

    def _find_quoting_error(self) -> int | None:
        """Return the first line where quoted parsing fails or merges rows. Many programs write TSV without quoting."""
        try:
            return next((line for line, cells in self._parse_file() if any(map(_contains_rows, cells))), None)
        except _QuoteError as error:
            return error.line

    def _disable_quoting(self, stray_line: int) -> None:
        """Treat quotes as literal text if the header is unquoted and all rows then have the same cell count."""
        self._quotes = False
        rows = self._parse_file()
        _, first = next(rows)
        is_quoted = self.header_line and first != self._header
        if is_quoted:
            self._quotes = True
        elif all(len(cells) == len(first) for _, cells in rows):
            self.notes["quotes"] = f"stray quote on line {stray_line}: reading quotes as text; override with --quotes"
        else:
            raise InvalidRequest(
                f"{self._file}, line {stray_line}: a leading quote is ambiguous (cell quoting or literal text): "
                "pass --quotes or --no-quotes"
            )

    def _parse_file(self) -> Iterator[NumberedRow]:
        return self._parse_rows(read_lines(self._file, self._encoding), self.delimiter, strict=True)

    def _parse_rows(self, lines: Iterator[str], delimiter: str, *, strict: bool = False) -> Iterator[NumberedRow]:
        """Yield the non-blank rows. Detection is not `strict`: `delimiter` may be wrong and the last row truncated."""
        reader = csv.reader(
            islice(lines, self._first_line - 1, None),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if self._quotes else csv.QUOTE_NONE,
            strict=strict,
            skipinitialspace=strict and _has_leading_spaces(self._header),
        )
        line = self._first_line
        try:
            for cells in reader:
                if count_nonblank(cells):
                    yield line, cells
                line = self._first_line + reader.line_num
        except csv.Error as error:
            raise _QuoteError(self._file, line, error) from error


class _QuoteError(InvalidRequest):
    def __init__(self, file: Path, line: int, cause: csv.Error) -> None:
        super().__init__(
            f"{file}, line {line}: malformed quoted cell ({cause}): "
            'close the quote and escape inner quotes as "", or pass --no-quotes to treat quotes as literal text'
        )
        self.line = line


def _score_delimiter(rows: list[NumberedRow], layout: TableLayout) -> tuple[bool, bool, int, int]:
    """Rank a delimiter by whether `rows` has the input columns and no overlong row, then by row width consistency."""
    header = find_header_index(rows, layout)
    widths = [len(cells) for _, cells in rows[header:]]
    found = header is not None
    modal_width = max(((count, width) for width, count in Counter(widths).items() if width > 1), default=(0, 0))
    if widths and widths[0] == 1 and modal_width[0] * 2 < len(widths):
        modal_width = (0, 0)  # punctuation in a single column of prose
    return found, found and max(widths) == widths[0], *modal_width


def _has_leading_spaces(cells: list[str]) -> bool:
    """Return whether each delimiter is followed by a space, as in `a, b, c`."""
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _contains_rows(cell: str) -> bool:
    return "\t" in cell and ("\n" in cell or "\r" in cell)
