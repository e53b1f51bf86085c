"""Output formats that serialize a batch row and its result as one line."""

import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from grammars import lossless_json
from serving.errors import InvalidRequest, ServingError
from serving.files.cases import DETAIL_FIELDS, DOCUMENT_FIELDS
from serving.files.cells import format_cell
from serving.files.table import normalize_name
from serving.files.text import JSON_LINES_SUFFIXES
from serving.offline.batch.inputs import BatchInputs, Row
from serving.types.error_codes import build_error_body, get_status_and_code
from serving.types.reply import Reply

Outcome = Reply[Any] | ServingError

_ERROR_FIELDS = ("code", "message", "pointer", "keyword", "text")
_MAX_EXCEL_DIGITS = 15


class LineFormat(Protocol):
    header: str

    def format_row(self, row: Row, outcome: Outcome) -> str: ...


def create_format(output: Path, inputs: BatchInputs, schema: Any) -> LineFormat:
    suffix = output.suffix.lower()
    if suffix in JSON_LINES_SUFFIXES:
        return JsonLinesFormat(inputs.columns)
    if suffix == ".xlsx":
        return WorkbookFormat(inputs.columns, schema, inputs.row_count)
    if suffix == ".tsv":
        return CsvFormat(inputs.columns, schema, "\t")
    if suffix == ".csv":  # a semicolon-delimited input implies that the user's spreadsheet locale expects it
        table = inputs.reader.table
        return CsvFormat(inputs.columns, schema, ";" if table and table.delimiter == ";" else ",")
    raise InvalidRequest(f"{output}: --output must end in .jsonl, .xlsx, .csv or .tsv")


class JsonLinesFormat:
    header = ""

    def __init__(self, columns: Sequence[str]) -> None:
        self._names: dict[str, str] = {}
        # Use separate suffixes, so that an input column `pages` does not rename `data`.
        for names in (("data", "error", *DETAIL_FIELDS), DOCUMENT_FIELDS):
            suffix = _find_unique_suffix(names, columns)
            self._names |= {name: name + suffix for name in names}

    def format_row(self, row: Row, outcome: Outcome) -> str:
        if isinstance(outcome, ServingError):
            error = build_error_body(outcome)["error"]
            added = {"data": None, "error": {key: error[key] for key in _ERROR_FIELDS if key in error}}
        else:
            details = {name for name in (*DETAIL_FIELDS, *DOCUMENT_FIELDS) if getattr(outcome, name) not in (None, ())}
            added = {"data": outcome.data, "error": None} | (outcome.model_dump(include=details) if details else {})
        added_json = lossless_json.dumps({self._names[name]: value for name, value in added.items()})
        input_json = row.raw_json if row.raw_json and "NaN" not in row.raw_json else lossless_json.dumps(row.fields)
        return f"{input_json[:-1]}, {added_json[1:]}\n" if row.fields else f"{added_json}\n"


class _TabularFormat(ABC):
    """Base for formats with one column per input column and per top-level schema property."""

    def __init__(self, columns: Sequence[str], schema: Any) -> None:
        self._columns = columns
        self._properties = _list_column_properties(schema)
        added = [*([f"data.{name}" for name in self._properties] or ["data"]), "error", "notes"]
        suffix = _find_unique_suffix(added, columns)
        self._names = [*columns, *(name + suffix for name in added)]
        self.header = self._join_cells(self._names)

    def format_row(self, row: Row, outcome: Outcome) -> str:
        input_cells = [row.fields.get(name) for name in self._columns]
        if isinstance(outcome, ServingError):
            blanks = [None] * (len(self._properties) or 1)
            return self._join_cells([*input_cells, *blanks, f"{get_status_and_code(outcome)[1]}: {outcome}", None])
        values = [outcome.data.get(name) for name in self._properties] or [outcome.data]
        return self._join_cells([*input_cells, *values, None, "; ".join(self._build_notes(outcome))])

    def _build_notes(self, reply: Reply[Any]) -> list[str]:
        notes = reply.notes
        if reply.needs_review:
            notes.append("needs review")
        # An unconstrained backend may emit additional properties that the schema allows but does not list.
        if self._properties and (extra := {key: reply.data[key] for key in reply.data if key not in self._properties}):
            notes.append(f"other fields: {lossless_json.dumps(extra)}")
        return notes

    @abstractmethod
    def _join_cells(self, values: Sequence[Any]) -> str: ...


class WorkbookFormat(_TabularFormat):
    """Stages each row as a JSON array of cells; `write_workbook` converts the staging file to .xlsx."""

    def __init__(self, columns: Sequence[str], schema: Any, row_count: int) -> None:
        from serving.files import workbook

        self._excel = workbook
        super().__init__(columns, schema)
        if row_count >= workbook.MAX_ROWS or len(self._names) > workbook.MAX_COLUMNS:
            limits = f"{workbook.MAX_ROWS:,} rows and {workbook.MAX_COLUMNS:,} columns"
            raise InvalidRequest(f"an .xlsx worksheet is limited to {limits}: use a .csv or .jsonl --output")

    def write_workbook(self, staging_path: Path, file: BinaryIO) -> None:
        with staging_path.open("rb") as rows:
            self._excel.write_workbook(file, map(json.loads, rows))

    def _join_cells(self, values: Sequence[Any]) -> str:
        *cells, notes = map(self._to_cell_value, values)
        max_length = self._excel.MAX_CELL_CHARACTERS
        for name, cell in zip(self._names, cells, strict=False):
            if isinstance(cell, str) and len(self._excel.escape_text(cell)) > max_length:
                warning = f"{name} is truncated to the cell limit of {max_length:,} characters: use .jsonl output"
                notes = f"{warning}; {notes}" if notes else warning
        return json.dumps([*cells, notes]) + "\n"

    def _to_cell_value(self, value: Any) -> Any:
        """Convert `value` to a cell value. A number that exceeds Excel's precision becomes a string."""
        if isinstance(value, self._excel.FormattedCell):
            return value.stored
        if isinstance(value, str | bool | None):
            return None if value == "" else value
        text = lossless_json.dumps(value)
        return value if isinstance(value, int | float) and sum(map(str.isdigit, text)) <= _MAX_EXCEL_DIGITS else text


class CsvFormat(_TabularFormat):
    def __init__(self, columns: Sequence[str], schema: Any, delimiter: str) -> None:
        self._delimiter = delimiter
        super().__init__(columns, schema)
        self.header = "\ufeff" + self.header  # without a BOM, Excel decodes the file in the system code page

    def _join_cells(self, values: Sequence[Any]) -> str:
        # Quote every cell, or a spreadsheet that splits on several delimiters could split inside a string.
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_ALL).writerow(map(format_cell, values))
        return line.getvalue()


def _list_column_properties(schema: Any) -> list[str]:
    """Return the property names of `schema`, or [] unless it always yields an object with known properties."""
    if not isinstance(schema, dict) or schema.get("type") != "object":
        return []
    if any(schema.get(keyword) for keyword in ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf")):
        return []
    return list(schema.get("properties", ()))


def _find_unique_suffix(added: Sequence[str], columns: Sequence[str]) -> str:
    """Return a suffix that avoids collisions between `added` and `columns`, which may come from a previous run."""
    existing = set(map(normalize_name, columns))
    suffixes = ("" if number == 1 else f"_{number}" for number in count(1))
    return next(suffix for suffix in suffixes if existing.isdisjoint(normalize_name(name + suffix) for name in added))
