import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from serving.errors import ConfigError, NotFound
from serving.observability.journal import Journal, Store
from tests.api.support import wait_until
from tests.observability.journal.support import list_inputs, make_entry

MAX_BYTES = 2**30
PRELUDE = """
import sys
from pathlib import Path
from serving.observability.journal import *
from tests.observability.journal.support import make_entry
path = Path(sys.argv[1])
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "private" / "journal.db")


def spawn_python(code, *arguments):
    command = [sys.executable, "-c", PRELUDE + code, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def execute_sql(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def test_file_is_owner_only_and_deleted_text_is_erased(store):
    store.add_entries([make_entry("海上明珠" * 2000), make_entry("kept")], MAX_BYTES)
    assert (store.path.stat().st_mode & 0o777, store.path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    with pytest.raises(NotFound):
        store.delete_entries([1, 9])
    assert len(list_inputs(store)) == 2
    store.delete_entries([1])
    assert list_inputs(store) == ["kept"]
    assert not any("明珠".encode() in file.read_bytes() for file in store.path.parent.iterdir())


def test_eviction_enforces_size_limit_in_priority_order(store):
    max_bytes, padding = 200_000, " " * 10_000
    store.add_entries([make_entry(name + padding) for name in ("corrected", "open", "dismissed")], max_bytes)
    store.resolve_entry(1, "corrected", "[1]", "")
    store.resolve_entry(3, "dismissed", None, "")
    for number in range(50):
        store.add_entries([make_entry(f"outage {number}{padding}", has_output=False)], max_bytes)
        assert store.path.stat().st_size <= max_bytes
    names = [text.strip() for text in list_inputs(store)]
    assert (names[:2], names[-1], "dismissed" in names) == (["corrected", "open"], "outage 49", False)

    store.add_entries([make_entry(f"newer{padding}")] * 50, max_bytes)
    assert {text.strip() for text in list_inputs(store)} == {"corrected", "newer"}


def test_ids_are_never_reused(store):
    store.add_entries([make_entry()], MAX_BYTES)
    store.delete_entries([1])
    store.add_entries([make_entry()], MAX_BYTES)
    assert [stored.id for stored in store.iter_entries()] == [2]


def test_oversized_entry_is_dropped_without_eviction(store):
    journal = Journal(store.path, 200_000)
    for text in ("small", "x" * 190_000):
        journal.enqueue_entry(lambda text=text: make_entry(text), len(text))
    journal.close()
    assert (list_inputs(store), journal.written_count, journal.dropped_count) == (["small"], 1, 1)


def test_incompatible_file_is_rejected_and_unmodified(tmp_path):
    newer_version_path, other, text = (tmp_path / name for name in ("newer", "other", "text"))
    Journal(newer_version_path, MAX_BYTES).close()
    execute_sql(newer_version_path, "PRAGMA user_version = 3")
    execute_sql(other, "CREATE TABLE entries (name)")
    text.write_text("some notes\n" * 100)
    causes = {newer_version_path: "version 3, expected 1 to 2", other: "another application", text: "not a database"}
    for path, cause in causes.items():
        original_bytes = path.read_bytes()
        with pytest.raises(ConfigError, match=cause):
            Journal(path, MAX_BYTES)
        assert path.read_bytes() == original_bytes
    with pytest.raises(ConfigError, match="journal"):
        Journal(text / "journal.db", MAX_BYTES)


def test_concurrent_processes_write_all_entries(store):
    code = """
print(flush=True); input()
journal = Journal(path, 2**30)
for number in range(600):
    journal.enqueue_entry(lambda number=number: make_entry(f"{sys.argv[2]} {number}"), 1)
journal.close()
"""
    writers = [spawn_python(code, store.path, name) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:  # start simultaneously, so that they also race to create the file
        print(file=writer.stdin, flush=True)
    for writer in writers:
        writer.communicate(timeout=120)
    assert sorted(list_inputs(store)) == sorted(f"{name} {number}" for name in "abc" for number in range(600))


def test_sigkill_preserves_committed_entries(store):
    code = """
for number in range(10**5):
    Store(path).add_entries([make_entry(f"{sys.argv[2]}.{number} " + "x" * 200_000)] * 2, 2**30)
    print(f"{sys.argv[2]}.{number}", flush=True)
"""
    written, rng = [], random.Random(0)
    for iteration in range(4):
        with spawn_python(code, store.path, iteration) as writer:
            written.append(writer.stdout.readline().strip())
            time.sleep(rng.uniform(0, 0.03))
            writer.kill()
            written += writer.stdout.read().split()
    names = [text.split()[0] for text in list_inputs(store)]
    assert set(written) <= set(names)
    assert all(names.count(name) == 2 for name in names)
    assert execute_sql(store.path, "PRAGMA integrity_check") == [("ok",)]


@pytest.mark.parametrize("file_size_limit", [0, 40_000], ids=["from the start", "later"])
def test_entries_are_buffered_while_disk_is_full(store, file_size_limit):
    code = """
import resource, time
hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]), hard))
journal = Journal(path, 2**30)
for number in range(20):
    journal.enqueue_entry(lambda number=number: make_entry(f"{number} " + "x" * 10_000), 1)
while journal.is_writable:
    time.sleep(0.01)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
while journal.written_count < 20:
    time.sleep(0.01)
print(journal.is_writable, journal.dropped_count)
"""
    with spawn_python(code, store.path, file_size_limit) as writer:
        try:
            assert writer.communicate(timeout=60)[0] == "True 0\n"
        finally:
            writer.kill()
    assert [int(text.split()[0]) for text in list_inputs(store)] == list(range(20))


def test_locked_database_does_not_block_callers_and_buffer_is_bounded(store):
    journal = Journal(store.path, MAX_BYTES)
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        for _ in range(100):
            journal.enqueue_entry(make_entry, 2**20)
        assert (journal.written_count, journal.dropped_count) == (0, 36)
    wait_until(lambda: journal.written_count == 64)
    journal.close()
