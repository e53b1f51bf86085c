"""Compatibility with a version 1 journal file, and its upgrade to version 2."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.api.support import ScriptedBackend
from tests.cli.support import command_fixture  # noqa: F401

ROW = '{"to": "Oslo", "fare": 12345678901234567.89}'


def read_journal_version(directory):
    with closing(sqlite3.connect(directory / "journal.db")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_migration_to_version_2_preserves_version_1_entries(command, tmp_path):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path, dirs_exist_ok=True)
    with closing(sqlite3.connect(tmp_path / "journal.db")) as db:
        stored = [json.loads(entry) for (entry,) in db.execute("SELECT entry FROM entries ORDER BY id DESC")]
    backend = command.use_backend(ScriptedBackend('{"city": "Oslo"}'))
    assert json.loads(command("review", "replay", 4).stdout) == {"city": "Oslo"}
    assert read_journal_version(tmp_path) == 1

    command.write_file("in.jsonl", ROW)
    command("batch", "in.jsonl", "-o", "out.jsonl", "--task", "city")
    new, *old = map(json.loads, command("review", "list", "--json", "--status", "all").stdout.splitlines())
    assert [{key: row[key] for key in stored[0]} for row in old] == stored
    assert (read_journal_version(tmp_path), new["id"], old[-1]["expected"]) == (2, 5, {"city": "Lisbon"})

    config = (tmp_path / "models.yaml").read_text().replace("Trip: {{ input }}", "To {{ input.to }}: {{ input.fare }}")
    command.write_file("models.yaml", config.replace("    examples:", "    # examples:"))
    command("review", "replay", 5)
    assert backend.requests[-1].messages[-1].content == "To Oslo: 12345678901234567.89"
    command("review", "resolve", 5, "--accept")
    assert f'"input": {ROW}' in command("review", "export").stdout
