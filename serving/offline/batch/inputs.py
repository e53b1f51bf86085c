"""Batch input from JSON Lines, a table or a directory of documents."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_json

from serving.errors import InvalidRequest
from serving.files.binary import translate_read_errors
from serving.files.documents import DOCUMENT_SUFFIXES, PLAIN_TEXT_SUFFIXES, Document, read_document
from serving.files.table import FILE_COLUMN, INPUT_COLUMN, TABLE_SUFFIXES, Table, TableLayout
from serving.files.table_input import build_input, open_table, select_columns
from serving.files.text import JSON_LINES_SUFFIXES, read_nonblank_lines
from serving.files.writing import derive_file_mode
from serving.types.inputs import Input, parse_json

_MAX_COLUMNS = 16_384  # Excel's column limit


@dataclass(frozen=True, slots=True)
class Row:
    fields: dict[str, Any]  # the input columns, which are copied to the output
    raw_json: str | None = None  # the source JSON of `fields`, copied to the output byte for byte
    file: Path | None = None  # the document's path; its text is not copied to the output
    fingerprint: str | None = None  # detects changes to `file`: the text of a plain-text file, else its SHA-256
    read_error: str | None = None


class RowReader:
    def __init__(self, path: Path, layout: TableLayout) -> None:
        self.path, self.layout = path, layout
        self.table: Table | None = None
        self.notes: dict[str, str] = {}  # messages about skipped content, by category
        self._iter_rows: Callable[[], Iterator[Row]]
        suffix = path.suffix.lower()
        if path.is_dir():
            self._iter_rows = self._iter_directory
            if layout.columns:
                raise InvalidRequest(f"--column does not apply to a directory: each file in {path} is one input")
        elif not path.is_file():
            raise InvalidRequest(f"{path}: no such file or directory")
        elif suffix in JSON_LINES_SUFFIXES:
            self._iter_rows = self._iter_json_lines
        elif suffix == ".txt" and layout.header_line == 0 and not layout.delimiter:
            self._iter_rows = self._iter_text_lines
        elif suffix in TABLE_SUFFIXES:
            self._iter_rows = lambda: map(Row, self.table or ())
            self.table = open_table(path, layout)
            self.notes |= self.table.notes
        elif suffix in DOCUMENT_SUFFIXES:
            raise InvalidRequest(f"{path} is one document: pass its directory, or use `strictserve extract --file`")
        else:
            raise InvalidRequest(
                f"{path}: expected JSON Lines (.jsonl), a table (.xlsx, .csv, .tsv or .txt) or a document directory; "
                'in a spreadsheet, save as .xlsx or "CSV UTF-8"'
            )
        if self.table is None and (layout.delimiter or layout.header_line or layout.sheet or layout.quotes):
            raise InvalidRequest(f"--delimiter, --header-line, --quotes and --sheet apply to tables, not to {path}")
        self.mode = derive_file_mode(path)  # the output file mode; iterating over a directory may restrict it

    def __iter__(self) -> Iterator[Row]:
        return self._iter_rows()

    def _iter_text_lines(self) -> Iterator[Row]:
        return (Row({INPUT_COLUMN: line}) for _, line in read_nonblank_lines(self.path, self.layout.encoding))

    def _iter_json_lines(self) -> Iterator[Row]:
        for index, (line_number, line) in enumerate(read_nonblank_lines(self.path, self.layout.encoding)):
            row = _parse_json_row(line, line_number)
            if row.read_error and index == 0:  # the file is probably not JSON Lines
                raise InvalidRequest(f"{self.path}, {row.read_error}; JSON Lines requires one object per line")
            yield row

    def read_document(self, file: Path) -> Document:
        try:
            return read_document(file, self.layout.encoding)
        except InvalidRequest as error:
            raise InvalidRequest(self._format_error(error, file)) from error

    def _iter_directory(self) -> Iterator[Row]:
        skipped_count = 0
        for directory, subdirectories, files in os.walk(self.path, onerror=_raise_walk_error):
            subdirectories[:] = sorted(filter(_is_visible, subdirectories))
            # Directory symlinks are skipped, because following them could duplicate rows.
            symlinks = [name for name in subdirectories if Path(directory, name).is_symlink()]
            for name in sorted(filter(_is_visible, files + symlinks)):
                file = Path(directory, name)
                if file.suffix.lower() in DOCUMENT_SUFFIXES and file.is_file():
                    self.mode &= derive_file_mode(file, file.parent)
                    yield self._read_file_row(file)
                else:
                    skipped_count += 1
                    self.notes["files"] = f"non-document entries skipped: {skipped_count}, such as {name}"

    def _read_file_row(self, file: Path) -> Row:
        """Build the row for `file`. PDF, Word and HTML files are only hashed here, and parsed on demand."""
        fields = {FILE_COLUMN: self._get_relative_name(file)}
        try:
            if file.suffix.lower() in PLAIN_TEXT_SUFFIXES:
                return Row(fields, file=file, fingerprint=read_document(file, self.layout.encoding).text)
            with translate_read_errors("a document", file), file.open("rb") as stream:
                return Row(fields, file=file, fingerprint=hashlib.file_digest(stream, "sha256").hexdigest())
        except InvalidRequest as error:
            return Row(fields, read_error=self._format_error(error, file))

    def _get_relative_name(self, file: Path) -> str:
        return os.fsencode(file.relative_to(self.path).as_posix()).decode(errors="backslashreplace")

    def _format_error(self, error: InvalidRequest, file: Path) -> str:
        return str(error).replace(str(file), self._get_relative_name(file))


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "~$"))  # Word's lock files start with ~$


def _parse_json_row(line: str, line_number: int) -> Row:
    try:
        value = parse_json(line)
    except ValueError as error:
        return Row({}, read_error=f"line {line_number}: not valid JSON ({str(error).replace(' line 1 ', ' ')})")
    if isinstance(value, str):
        return Row({INPUT_COLUMN: value})
    if isinstance(value, dict):
        return Row(value, raw_json=line)
    return Row({}, read_error=f"line {line_number}: expected a JSON object or string")


def _raise_walk_error(error: OSError) -> NoReturn:
    raise InvalidRequest(f"{error.filename}: {error.strerror}") from error


class BatchInputs:
    """Validates all rows in a first pass, so that errors are reported before the model loads."""

    def __init__(self, reader: RowReader) -> None:
        self.reader = reader
        self.row_count = 0
        self.digest = ""  # hash of the parsed rows, so it is independent of line endings
        columns: dict[str, Any] = {}
        for row in self:
            self.row_count += 1
            columns |= row.fields
            if len(columns) > _MAX_COLUMNS:
                raise InvalidRequest(f"{reader.path} has more than {_MAX_COLUMNS} distinct fields")
        if not self.row_count:
            raise InvalidRequest(f"{reader.path} has no {'documents' if reader.path.is_dir() else 'rows'}")
        self.columns = list(columns)
        self.selected_columns = select_columns(self.columns, reader.layout.columns, reader.path)

    def __iter__(self) -> Iterator[Row]:
        digest = hashlib.sha256()
        for row in self.reader:
            digest.update(to_json([row.raw_json or row.fields, row.fingerprint]))
            yield row
        if self.digest and self.digest != digest.hexdigest():
            raise InvalidRequest(f"{self.reader.path} changed while it was being read: rerun with --restart")
        self.digest = digest.hexdigest()

    def get_model_input(self, row: Row) -> Input | Document:
        """Return the model input for `row`: a document, the text of one column, or a dict of several columns."""
        if row.read_error:
            raise InvalidRequest(row.read_error)
        return self.reader.read_document(row.file) if row.file else build_input(row.fields, self.selected_columns)
