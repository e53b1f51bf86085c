"""Crash-safe writing of the batch output and its progress file.

Rows are fsynced before the progress file is atomically replaced, so the progress always describes a prefix of complete
rows. A resumed run verifies that prefix and truncates anything after it.
"""

import fcntl
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeInt

from serving.atomic_write import rename_on_success
from serving.errors import InvalidRequest
from serving.files.writing import open_for_append, translate_write_errors, write_atomically

Converter = Callable[[Path, BinaryIO], None]

_VERSION: Literal[1] = 1
_MAX_BUFFER_BYTES = 2**20
_RESTART_HINT = "pass --restart to replace it, or choose another --output"


class Progress(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = _VERSION
    job: dict[str, str]  # SHA-256 per fingerprint component; the keys also appear in error messages
    total: NonNegativeInt
    rows: NonNegativeInt = 0
    failed: NonNegativeInt = 0
    lossy: NonNegativeInt = 0  # rows with a lossy intervention
    size: NonNegativeInt = 0  # bytes of saved output
    crc32: NonNegativeInt = 0  # of the saved output


class OutputWriter:
    saved: Progress

    def __init__(self, path: Path, initial: Progress, header: str, *, restart: bool, mode: int) -> None:
        self._path, self._mode = path, mode
        self._progress_path = path.with_name(f"{path.name}.progress")
        with translate_write_errors(path):
            self._file = open_for_append(self._rows_path, mode)
            try:
                self._lock_output()
                self._initialize_progress(initial, restart=restart)
            except BaseException:
                self._file.close()
                raise
        self.row_count, self.failed, self.lossy = self.saved.rows, self.saved.failed, self.saved.lossy
        self._buffer = bytearray(b"" if self.saved.size else header.encode())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append_row(self, line: str, *, failed: bool, lossy: bool) -> None:
        self._buffer += line.encode()
        self.row_count += 1
        self.failed += failed
        self.lossy += lossy
        if len(self._buffer) > _MAX_BUFFER_BYTES:
            self.flush_rows()

    def flush_rows(self) -> None:
        if self.row_count == self.saved.rows:
            return
        size, crc32 = self.saved.size + len(self._buffer), zlib.crc32(self._buffer, self.saved.crc32)
        update = {"rows": self.row_count, "failed": self.failed, "lossy": self.lossy, "size": size, "crc32": crc32}
        progress = self.saved.model_copy(update=update)
        with translate_write_errors(self._path):
            try:
                self._file.truncate(self.saved.size)  # discard a partial write from a failed save
                written = 0
                while written < len(self._buffer):
                    written += self._file.write(self._buffer[written:])
                os.fsync(self._file.fileno())
                self._write_progress(progress)
            except OSError:
                with suppress(OSError):  # do not leave a partial row
                    self._file.truncate(self.saved.size)
                raise
        self.saved = progress
        self._buffer.clear()

    def finalize_output(self) -> None:
        """Finalize the output after the last row is saved."""

    @property
    def _rows_path(self) -> Path:
        return self._path

    def _initialize_progress(self, initial: Progress, *, restart: bool) -> None:
        self.saved = initial if restart else self._load_resumable_progress(initial)
        self._write_progress(self.saved)
        self._file.truncate(self.saved.size)

    def _lock_output(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # released on any process exit
        except BlockingIOError:
            raise InvalidRequest(f"another run is writing {self._path}") from None

    def _load_resumable_progress(self, initial: Progress) -> Progress:
        """Return the saved progress of the same job. Raise `InvalidRequest` if the output does not match it."""
        size = os.fstat(self._file.fileno()).st_size
        if not size:
            return initial
        previous = self._load_matching_progress(initial)
        was_extended = previous.rows == previous.total and size > previous.size
        if size < previous.size or was_extended or self._compute_crc32(previous.size) != previous.crc32:
            raise InvalidRequest(f"{self._path} was modified since it was written: {_RESTART_HINT}")
        return previous

    def _load_matching_progress(self, initial: Progress) -> Progress:
        previous = self._read_progress()
        if changed := [name for name, digest in initial.job.items() if previous.job.get(name) != digest]:
            raise InvalidRequest(f"{self._path} was started with a different {' and '.join(changed)}: {_RESTART_HINT}")
        return previous

    def _read_progress(self) -> Progress:
        try:
            document = json.loads(self._progress_path.read_bytes())
            if document["version"] != _VERSION:
                raise InvalidRequest(
                    f"{self._progress_path} has version {document['version']!r}, but this release requires version "
                    f"{_VERSION}: finish the run with the release that started it, or pass --restart"
                )
            return Progress.model_validate(document)
        except FileNotFoundError:
            raise InvalidRequest(f"{self._path} already exists, with no progress file: {_RESTART_HINT}") from None
        except (ValueError, LookupError, TypeError) as error:
            raise InvalidRequest(f"the progress file of {self._path} is corrupt: {_RESTART_HINT}") from error

    def _compute_crc32(self, size: int) -> int:
        crc32, chunk_bytes = 0, 2**20
        for start in range(0, size, chunk_bytes):
            crc32 = zlib.crc32(os.pread(self._file.fileno(), min(chunk_bytes, size - start), start), crc32)
        return crc32

    def _write_progress(self, progress: Progress) -> None:
        with rename_on_success(Path(f"{self._progress_path}.new"), self._progress_path) as temporary_path:
            temporary_path.write_text(progress.model_dump_json(indent=2) + "\n", encoding="utf-8")


class StagedOutputWriter(OutputWriter):
    """Writer for a format that cannot be appended to: rows are staged in `<path>.rows` and converted at the end."""

    def __init__(
        self, convert: Converter, path: Path, initial: Progress, header: str, *, restart: bool, mode: int
    ) -> None:
        self._convert = convert
        super().__init__(path, initial, header, restart=restart, mode=mode)

    def finalize_output(self) -> None:
        if not self._path.exists():
            with write_atomically(self._path, self._mode) as file:
                self._convert(self._rows_path, file)
        self._rows_path.unlink()

    @property
    def _rows_path(self) -> Path:
        return self._path.with_name(f"{self._path.name}.rows")

    def _initialize_progress(self, initial: Progress, *, restart: bool) -> None:
        if restart or not self._path.exists():
            self._path.unlink(missing_ok=True)
            super()._initialize_progress(initial, restart=restart)
            return
        try:
            self.saved = self._load_matching_progress(initial)
            if self.saved.rows < self.saved.total:
                problem = f"{self._path} exists, but its progress file records an unfinished run"
                raise InvalidRequest(f"{problem}: {_RESTART_HINT}")
        except InvalidRequest:
            if not self._rows_path.stat().st_size:
                self._rows_path.unlink()
            raise
