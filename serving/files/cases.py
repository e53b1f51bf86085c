"""Reads labelled cases from JSON Lines, a table with one column per field, or corrected batch output."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, Field, ValidationError

from grammars.schema.subschemas import get_subschemas
from serving.config import Example
from serving.config.loader import format_validation_errors
from serving.decoding.values.trees import get_schema_types
from serving.errors import InvalidRequest
from serving.files.cells import parse_cell, unescape_formula
from serving.files.documents import read_document
from serving.files.table import FILE_COLUMN, INPUT_COLUMN, TABLE_SUFFIXES, TableLayout, normalize_name
from serving.files.table_input import build_input, open_table, select_columns
from serving.files.text import read_nonblank_lines
from serving.types.inputs import is_blank, parse_json
from serving.types.question import Question, Schema

DETAIL_FIELDS = ("interventions", "confidence", "needs_review", "spans")  # reply fields that follow `error` in a batch
DOCUMENT_FIELDS = ("pages", "disagreements", "unread_pages")


class Case(Question):
    """An input with its expected value. Unknown fields are ignored."""

    id: str | int | None = None
    schema_: Schema | None = Field(default=None, alias="schema")
    expected: Any = Field(validation_alias=AliasChoices("expected", "output"))
    _null_is_label: bool = False

    @property
    def is_labelled(self) -> bool:
        """Whether the case has a label. An unlabelled case is scored on validity only."""
        return self.expected is not None or self._null_is_label

    def to_example(self) -> Example:
        return Example(input=self.input, messages=self.messages, output=self.expected)


def read_cases(
    file: Path,
    schema: Any = None,
    layout: TableLayout | None = None,
    document_directory: Path | None = None,
    on_note: Callable[[str], None] = lambda _: None,
) -> list[Case]:
    """Read the cases in `file`. `schema` gives the cell types; `file` columns resolve in `document_directory`."""
    layout = layout or TableLayout()
    is_table = file.suffix.lower() in TABLE_SUFFIXES and not _is_json_lines(file, layout)
    if is_table:
        table = open_table(file, layout)
        rows: list[tuple[int, dict[str, Any]]] = list(table.iter_numbered_rows())
        for text in table.notes.values():
            on_note(text)
    else:
        rows = list(_read_json_objects(file, layout.encoding))
    if not rows:
        raise InvalidRequest(f"{file} has no cases")
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    builder = None
    if is_table or ("expected" not in names and _find_batch_suffix(names) is not None):
        builder = _CaseBuilder(file, names, schema, layout, document_directory or file.parent, is_table=is_table)
        if not layout.columns and [*map(normalize_name, builder.input_columns)] not in ([INPUT_COLUMN], [FILE_COLUMN]):
            on_note(f"the model reads {', '.join(map(repr, builder.input_columns))}; choose with --column")
    cases = []
    for line, row in rows:
        try:
            case = Case.model_validate(builder.build_case(row) if builder else row)
        except ValidationError as error:
            raise InvalidRequest(f"{file}, line {line}: {format_validation_errors(error.errors())}") from error
        except (ValueError, InvalidRequest) as error:
            raise InvalidRequest(f"{file}, line {line}: {error}") from error
        if case.expected is None and (builder is None or builder.is_labelled(row)):
            case_schema = schema if case.schema_ is None else case.schema_
            case._null_is_label = "null" in get_schema_types(get_subschemas(case_schema, ()))
        cases.append(case.model_copy(update={"id": f"line {line}"}) if case.id is None else case)
    return cases


def _is_json_lines(file: Path, layout: TableLayout) -> bool:
    """Return whether `file` is JSON Lines with a .txt extension."""
    lines = read_nonblank_lines(file, layout.encoding)
    return file.suffix.lower() == ".txt" and next(lines, (0, "{"))[1].startswith("{")


def _read_json_objects(file: Path, encoding: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for line_number, line in read_nonblank_lines(file, encoding):
        try:
            value = parse_json(line)
        except ValueError as error:
            raise InvalidRequest(f"{file}, line {line_number}: not valid JSON ({error})") from error
        if not isinstance(value, dict):
            raise InvalidRequest(f"{file}, line {line_number}: expected a JSON object with `input` and `expected`")
        yield line_number, value


def _find_batch_suffix(names: Sequence[str]) -> str | None:
    """Return the suffix of the columns that a batch run appended, or None if `names` is not batch output."""
    suffixes = [match[1] for name in names if (match := re.fullmatch(r"error(|_\d+)", name))]
    matches = (suffix for suffix in suffixes[::-1] if any(re.fullmatch(rf"data(\..+)?{suffix}", n) for n in names))
    return next(matches, None)


class _CaseBuilder:
    """Builds cases from rows that have label columns and input columns."""

    def __init__(
        self, file: Path, names: list[str], schema: Any, layout: TableLayout, directory: Path, *, is_table: bool
    ) -> None:
        if is_table and schema is None:
            raise InvalidRequest(f"{file}: parsing table cells requires a schema: pass --schema or --task")
        self._schema, self._directory, self._encoding, self._is_table = schema, directory, layout.encoding, is_table
        suffix = _find_batch_suffix(names)
        self._error_column = None if suffix is None else f"error{suffix}"
        data_columns = _match_columns(names, "data", suffix or "")
        requested = {INPUT_COLUMN, *map(normalize_name, layout.columns)}
        candidates = (name for name in names if normalize_name(name) not in requested)
        field_columns = {name: name for name in candidates if self._resolve_field_path(name) is not None}
        labels = _match_columns(names, "expected", "") or data_columns or field_columns
        if not labels:
            raise InvalidRequest(f"{file} has no labels: add an `expected` column, or one column per schema field")
        self._labels = {name: self._resolve_field_path(path) for name, path in labels.items()}
        if unknown := [name for name, path in self._labels.items() if path is None]:
            raise InvalidRequest(f"{file}: the schema has no field for the column {unknown[0]!r}")
        excluded = {*labels, *data_columns}
        if suffix is not None:
            excluded |= {name + suffix for name in ("error", "notes", *DETAIL_FIELDS)}
            excluded |= {name for name in names[names.index(f"error{suffix}") :] if name.startswith(DOCUMENT_FIELDS)}
        self.input_columns = select_columns([name for name in names if name not in excluded], layout.columns, file)
        if not self.input_columns:
            raise InvalidRequest(f"{file} has only labels: add an `input` column, or select one with --column")

    def build_case(self, row: dict[str, Any]) -> dict[str, Any]:
        if self._is_table and self._error_column:
            row = {name: unescape_formula(cell) for name, cell in row.items()}
        input = build_input(row, self.input_columns)
        expected = self._parse_label(row) if self.is_labelled(row) else None
        if self.input_columns == [FILE_COLUMN] and self.is_labelled(row):
            input = read_document(self._directory / str(input), self._encoding).text
        ids = (value for name, value in row.items() if normalize_name(name) in ("id", FILE_COLUMN))
        id = next((value for value in ids if not is_blank(value)), None)
        return {"id": None if id is None else str(id), "input": input, "expected": expected}

    def is_labelled(self, row: dict[str, Any]) -> bool:
        """Return whether `row` has a label. All-blank label cells are a label only in error-free batch output."""
        cells = [row.get(name) for name in self._labels]
        is_filled = not is_blank(cells) if self._is_table else cells[0] is not None
        return is_filled or (self._error_column is not None and is_blank(row.get(self._error_column)))

    def _parse_label(self, row: dict[str, Any]) -> Any:
        """Parse the label cells of `row`. A blank cell is null if the field is nullable, and is otherwise omitted."""
        if not self._is_table:
            return row.get(next(iter(self._labels)))
        label: dict[str, Any] = {}
        for name, path in self._labels.items():
            assert path is not None
            schemas, cell = get_subschemas(self._schema, path), row.get(name) or ""
            if is_blank(cell) and "null" not in get_schema_types(schemas):
                continue
            try:
                value = parse_cell(cell, schemas)
            except ValueError as error:
                raise ValueError(f"in the column {name!r}, {error}") from error
            if not path:
                return value
            parent = label
            for key in path[:-1]:
                parent = parent.setdefault(key, {})
            parent[path[-1]] = value
        return label or None

    def _resolve_field_path(self, rest: str) -> tuple[str, ...] | None:
        """Return the schema path for a column name such as `total` or `Buyer.Name`, or None if there is none."""
        path: tuple[str, ...] = ()
        while rest:
            schemas = get_subschemas(self._schema, path)
            keys = {_normalize_field_name(key): key for schema in schemas for key in schema.get("properties", ())}
            segment, _, rest = (rest, "", "") if _normalize_field_name(rest) in keys else rest.partition(".")
            if _normalize_field_name(segment) not in keys:
                return None
            path = (*path, keys[_normalize_field_name(segment)])
        return path


def _match_columns(names: list[str], prefix: str, suffix: str) -> dict[str, str]:
    """Map each column named `prefix` or `prefix.field`, plus `suffix`, to its field name."""
    matches = (re.fullmatch(rf"{prefix}(?:\.(.+))?{suffix}", name, re.IGNORECASE) for name in names)
    return {match[0]: match[1] or "" for match in matches if match}


def _normalize_field_name(name: str) -> str:
    return normalize_name(name).replace(" ", "_")
