"""Excel (.xlsx) reading and writing. Cells are read as displayed text, and strings are never written as formulas."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Self

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.datetime import to_excel

from serving.errors import InvalidRequest
from serving.files import table
from serving.files.binary import check_office_archive, translate_read_errors

MAX_ROWS, MAX_COLUMNS, MAX_CELL_CHARACTERS = 1_048_576, 16_384, 32_767  # Excel's limits

_ESCAPE = re.compile(r"_x(00[0-9A-Fa-f]{2}|FFF[EF])_")  # the OOXML escape for characters that are illegal in XML
_TO_ESCAPE = re.compile(rf"[\x00-\x08\x0b-\x1f\ufffe\uffff]|(?={_ESCAPE.pattern})_")

CellValue = str | float | bool | None | Sequence[Any]  # a sequence is a value and its number format


class FormattedCell(str):
    """A cell's displayed text. `stored` keeps its raw value and number format for lossless round-tripping."""

    __slots__ = ("stored",)
    stored: CellValue

    @classmethod
    def from_value(cls, value: Any, format: str) -> Self:
        cell = cls(_format_value(value, format))
        if isinstance(value, date | time | timedelta):
            value = to_excel(value)  # type: ignore[no-untyped-call]
        cell.stored = [value, format]
        return cell


class WorksheetTable(table.Table):
    def __init__(self, file: Path, layout: table.TableLayout) -> None:
        if layout.delimiter or layout.quotes is not None:
            raise InvalidRequest(f"--delimiter and --quotes apply to text files only, not to {file}")
        self._file, requested = file, table.normalize_name(layout.sheet or "")
        with self._open_workbook() as workbook:
            samples = {
                sheet.title: list(islice(_iter_rows(sheet, layout.header_line or 1), table.SAMPLE_LINES))
                for sheet in workbook.worksheets
                if (table.normalize_name(sheet.title) == requested if layout.sheet else sheet.sheet_state == "visible")
            }
            if layout.sheet and not samples:
                raise InvalidRequest(f"{file} has no sheet {layout.sheet!r}: its sheets are {workbook.sheetnames}")
        titles = [title for title, sample in samples.items() if sample]
        self._title = min(titles, key=lambda title: table.find_header_index(samples[title], layout) is None, default="")
        super().__init__(file, samples.get(self._title, []), layout)
        if skipped := [title for title in titles if title != self._title]:
            self.notes["sheets"] = f"only the sheet {self._title!r} is read, and not {skipped}: choose with --sheet"

    def _iter_records(self) -> Iterator[table.NumberedRow]:
        with self._open_workbook() as workbook:
            yield from _iter_rows(workbook[self._title], self.header_line or 1)

    @contextmanager
    def _open_workbook(self) -> Iterator[Any]:
        warnings.filterwarnings("ignore", module="openpyxl")  # about unsupported styles and extensions
        with translate_read_errors("an Excel workbook", self._file):
            check_office_archive(self._file)
            with closing(openpyxl.load_workbook(self._file, read_only=True, data_only=True)) as workbook:
                yield workbook


def _iter_rows(sheet: Any, first_line: int) -> Iterator[table.NumberedRow]:
    sheet.reset_dimensions()  # some writers understate the dimensions, which would truncate the sheet
    for line, row in enumerate(sheet.iter_rows(min_row=first_line), first_line):
        cells = [_read_cell(cell) for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if table.count_nonblank(cells):
            yield line, cells


def _read_cell(cell: Any) -> str:
    if cell.value is None or isinstance(cell.value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell.value or "")
    return FormattedCell.from_value(cell.value, cell.number_format)


def _format_value(value: Any, format: str) -> str:
    """Format `value` without rounding, keeping leading zeros and percent signs, which affect its meaning."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    if not isinstance(value, int | float):
        return str(value)
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 significant digits
    if format.endswith("0%"):
        return f"{(number * 100).normalize():f}%"
    return f"{number:0{len(format)}f}" if set(format) == {"0"} else f"{number:f}"


def write_workbook(file: BinaryIO, rows: Iterable[Sequence[CellValue]]) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    sheet.freeze_panes = "A2"

    def create_cell(value: Any) -> Any:
        if isinstance(value, str):
            cell = WriteOnlyCell(sheet, escape_text(value))
            cell.data_type, cell.number_format = "s", "@"  # never a formula or an error, even after an edit
        elif isinstance(value, Sequence):
            cell = WriteOnlyCell(sheet, value[0])
            cell.number_format = value[1]
        else:
            return value
        return cell

    for row in rows:
        sheet.append([*map(create_cell, row)])
    workbook.save(file)


def escape_text(text: str) -> str:
    return _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
