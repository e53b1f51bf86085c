"""Opens tables, and selects the columns that form the model input."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from serving.errors import InvalidRequest
from serving.files.table import INPUT_COLUMN, Table, TableLayout, normalize_name
from serving.types.inputs import Input, format_as_text


def open_table(file: Path, layout: TableLayout) -> Table:
    if file.suffix.lower() == ".xlsx":
        from serving.files.workbook import WorksheetTable

        return WorksheetTable(file, layout)
    from serving.files.delimited import DelimitedTable

    return DelimitedTable(file, layout)


def select_columns(columns: Sequence[str], requested: Sequence[str], file: Path) -> list[str]:
    """Return the `requested` columns, else the `input` column, else all `columns`."""
    matches = [_find_column(columns, name, file) for name in requested]
    return matches or [name for name in columns if normalize_name(name) == INPUT_COLUMN][:1] or list(columns)


def build_input(row: Mapping[str, Any], selected: Sequence[str]) -> Input:
    """Return the text of the `selected` column of `row`, or a dict if several are selected."""
    fields = {name: row[name] for name in selected if name in row}
    if len(selected) > 1:
        return fields
    value = next(iter(fields.values()), None)
    return value if isinstance(value, dict) else "" if value in (None, []) else str(format_as_text(value))


def _find_column(columns: Sequence[str], requested: str, file: Path) -> str:
    if requested in columns:
        return requested
    for name in columns:
        if normalize_name(name) == normalize_name(requested):
            return name
    raise InvalidRequest(f"{file} has no column {requested!r}: its columns are {', '.join(map(repr, columns[:20]))}")
