"""SQLite storage for the journal. Each call uses its own connection and transaction, so processes can share it."""

import errno
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from grammars import lossless_json
from serving.errors import ConfigError, NotFound
from serving.observability.journal.entry import Entry, Status, StoredEntry

_APPLICATION_ID = int.from_bytes(b"strj")
_VERSION = 2  # version 2 allows a dict as `input`; every version 1 entry is valid in version 2
_LOCK_TIMEOUT_SECONDS = 5
_PAGE_ROWS = 32
_MAX_ID = 2**63 - 1

# `worth` is the eviction priority. An outage produces thousands of uninformative entries, which must not evict entries
# that contain model output. Corrected entries hold manual work and are never evicted.
_SCHEMA_STATEMENTS = (
    """CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        task TEXT,
        reason TEXT NOT NULL,
        answered INTEGER NOT NULL,
        size INTEGER NOT NULL,
        status TEXT NOT NULL DEFAULT 'open',
        worth INTEGER AS (CASE status WHEN 'dismissed' THEN 0 WHEN 'open' THEN 1 + answered END),
        note TEXT NOT NULL DEFAULT '',
        expected TEXT,
        entry TEXT NOT NULL
    )""",
    "CREATE INDEX eviction ON entries (worth, id)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
# Delete many rows per statement, because the thread must reacquire the GIL from a busy server after each statement.
# Deletes at least one row and at most half the excess, because a row may free more pages than its size suggests.
_EVICT = """DELETE FROM entries WHERE id IN (
    SELECT id FROM (
        SELECT id, row_number() OVER queue AS position, sum(size) OVER queue AS freed
        FROM (SELECT id, worth, size FROM entries WHERE worth NOT NULL ORDER BY worth, id LIMIT 512)
        WINDOW queue AS (ORDER BY worth, id)
    ) WHERE position = 1 OR freed <= :excess / 2
)"""
_INSERT = "INSERT INTO entries (task, reason, answered, size, entry) VALUES "
_USED_BYTES = """SELECT (page_count - freelist_count) * page_size
                 FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
_COLUMNS = "id, entry, status, expected, note"
_TRANSIENT_ERROR_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)


class JournalUnwritable(ConfigError):
    """A transient write failure: the disk is full or the database is locked. The file is unchanged."""


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path

    def add_entries(self, entries: Sequence[Entry], max_bytes: int) -> None:
        """Insert `entries`, creating the file if needed, then evict entries until it fits in `max_bytes`."""
        values = [value for entry in entries for value in _serialize_row(entry)]
        with self._open_transaction(write=True) as db:
            if any(isinstance(entry.input, dict) for entry in entries):  # otherwise stay readable by version 1
                db.execute(f"PRAGMA user_version = {_VERSION}")
            if entries:
                db.execute(_INSERT + ", ".join(["(?, ?, ?, ?, ?)"] * len(entries)), values)
            while (excess := db.execute(_USED_BYTES).fetchone()[0] - max_bytes) > 0:
                if not db.execute(_EVICT, {"excess": excess}).rowcount:
                    break  # only corrected entries remain

    def get_entry(self, id: int) -> StoredEntry:
        with self._open_transaction() as db:
            row = db.execute(f"SELECT {_COLUMNS} FROM entries WHERE id = ?", (id,)).fetchone()
        if row is None:
            raise self._build_not_found_error(id)
        return _deserialize_row(*row)

    def iter_entries(
        self, *, status: Status | None = None, task: str | None = None, reason: str | None = None
    ) -> Iterator[StoredEntry]:
        """Yield matching entries, newest first. Reads are paginated so that a slow consumer never blocks writers."""
        query = f"""SELECT {_COLUMNS} FROM entries WHERE id < :before AND (:status IS NULL OR status = :status)
                    AND (:task IS NULL OR task = :task) AND (:reason IS NULL OR reason = :reason)
                    ORDER BY id DESC LIMIT {_PAGE_ROWS}"""
        parameters = {"before": _MAX_ID, "status": status, "task": task, "reason": reason}
        while True:
            with self._open_transaction() as db:
                rows = db.execute(query, parameters).fetchall()
            if not rows:
                return
            yield from (_deserialize_row(*row) for row in rows)
            parameters["before"] = rows[-1][0]

    def resolve_entry(self, id: int, status: Status, expected: str | None, note: str) -> None:
        with self._open_transaction(write=True) as db:
            statement = "UPDATE entries SET status = ?, expected = ?, note = ? WHERE id = ?"
            if not db.execute(statement, (status, expected, note, id)).rowcount:
                raise self._build_not_found_error(id)

    def delete_entries(self, ids: Sequence[int]) -> None:
        """Delete the entries with `ids` atomically."""
        with self._open_transaction(write=True) as db:
            for id in set(ids):
                if not db.execute("DELETE FROM entries WHERE id = ?", (id,)).rowcount:
                    raise self._build_not_found_error(id)

    def _build_not_found_error(self, id: int) -> NotFound:
        return NotFound(f"{self.path} has no entry {id}")

    @contextmanager
    def _open_transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Open a transaction. It uses SQLite's rollback journal, because a WAL could exceed the size limit."""
        try:
            if not self.path.exists():
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(mode=0o600)  # SQLite's rollback journal inherits this mode
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None)) as db:
                db.execute("PRAGMA secure_delete = ON")
                if not self._is_journal(db):
                    self._create_schema(db)
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield db
                db.execute("COMMIT")
        except OSError as error:
            transient = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise (JournalUnwritable if transient else ConfigError)(f"journal {self.path}: {error.strerror}") from error
        except sqlite3.DatabaseError as error:
            transient = error.sqlite_errorcode & 0xFF in _TRANSIENT_ERROR_CODES  # mask to the primary result code
            raise (JournalUnwritable if transient else ConfigError)(f"journal {self.path}: {error}") from error

    def _is_journal(self, db: sqlite3.Connection) -> bool:
        """Return False for an empty database. Raise `ConfigError` for another application's or an unknown version."""
        application_id, version, table_count = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if table_count and application_id != _APPLICATION_ID:
            raise ConfigError(f"journal {self.path}: the database belongs to another application")
        if table_count and not 1 <= version <= _VERSION:
            raise ConfigError(f"journal {self.path}: unsupported version {version}, expected 1 to {_VERSION}")
        return bool(table_count)

    def _create_schema(self, db: sqlite3.Connection) -> None:
        self.path.chmod(0o600)  # the empty file may have been created with a wider mode
        db.execute("PRAGMA auto_vacuum = FULL")
        db.execute("BEGIN IMMEDIATE")
        if not self._is_journal(db):  # another process may have created the schema first
            for statement in _SCHEMA_STATEMENTS:
                db.execute(statement)
        db.execute("COMMIT")


def _serialize_row(entry: Entry) -> tuple[str | int | None, ...]:
    text = entry.to_json()
    has_output = bool(entry.attempts or entry.value) or entry.reason == "value_conflict"  # which may abort an attempt
    return entry.task, entry.reason, has_output, len(text.encode()), text


def _deserialize_row(id: int, entry: str, status: Status, expected: str | None, note: str) -> StoredEntry:
    return StoredEntry(id, Entry.model_validate(lossless_json.loads(entry)), status, expected, note)
