"""Writes journal entries on a background thread, buffering them in memory while writes fail."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from serving.errors import ConfigError
from serving.observability.background_writer import BackgroundWriter
from serving.observability.journal.entry import Entry
from serving.observability.journal.store import JournalUnwritable, Store

logger = logging.getLogger(__name__)

_MAX_PENDING_BYTES = 64 * 2**20
_CLOSE_TIMEOUT_SECONDS = 15
_MAX_ENTRY_FRACTION = 1 / 4  # of `max_bytes`, so that one large entry cannot evict all others


class Journal:
    def __init__(self, path: Path, max_bytes: int) -> None:
        """Raise `ConfigError` if `path` is permanently unwritable. A full disk does not prevent startup."""
        self.written_count = 0
        self.is_writable = True
        self._store = Store(path)
        self._max_bytes = max_bytes
        self._rejected_count = 0
        try:
            self._store.add_entries([], max_bytes)
        except JournalUnwritable as error:
            self._mark_unwritable(error)
        self._writer = BackgroundWriter("journal", self._write_entries, _MAX_PENDING_BYTES)

    @property
    def dropped_count(self) -> int:
        return self._writer.dropped_count + self._rejected_count

    def enqueue_entry(self, build: Callable[[], Entry], size: int) -> None:
        """Queue `build` to run on the writer thread. `size` is the estimated entry size in bytes."""
        self._writer.put(build, size)

    def close(self) -> None:
        self._writer.close(_CLOSE_TIMEOUT_SECONDS)
        if lost_count := self.dropped_count + self._writer.pending_count:
            logger.error("%d entries were not written to the journal %s", lost_count, self._store.path)

    def _write_entries(self, builders: Sequence[Callable[[], Entry]]) -> bool:
        entries = [entry for build in builders if (entry := self._build_entry(build))]
        try:
            self._store.add_entries(entries, self._max_bytes)
        except ConfigError as error:
            self._mark_unwritable(error)
            return False
        if not self.is_writable:
            logger.warning("the journal %s is writable again", self._store.path)
        self.is_writable = True
        self.written_count += len(entries)
        self._rejected_count += len(builders) - len(entries)
        return True

    def _build_entry(self, build: Callable[[], Entry]) -> Entry | None:
        try:
            entry = build()
            if len(entry.model_dump_json().encode()) <= self._max_bytes * _MAX_ENTRY_FRACTION:
                return entry
            logger.warning("request %s is too large for the journal: raise journal.max_megabytes", entry.request_id)
        except Exception:  # a failing builder must not terminate the writer thread
            logger.exception("failed to build a journal entry")
        return None

    def _mark_unwritable(self, error: ConfigError) -> None:
        if self.is_writable:
            logger.error("%s; buffering new entries in memory", error)
        self.is_writable = False
