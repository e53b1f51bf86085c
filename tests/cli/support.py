"""Runs the CLI in-process with a fake backend."""

import json

import pytest
from typer.testing import CliRunner

from serving.cli import app
from tests.api.support import NOTE_SCHEMA


class CommandRunner:
    def __init__(self, directory, monkeypatch):
        self._monkeypatch = monkeypatch
        monkeypatch.chdir(directory)
        self.directory = directory
        self.write_config()

    def write_config(self, **task):
        """Write a models.yaml with a journal and the task `t`."""
        model = {"source": "lab/m", "backends": [{"kind": "llamacpp"}]}
        config = {"models": {"m": model}, "journal": "journal.db", "tasks": {"t": {"schema": NOTE_SCHEMA} | task}}
        self.write_file("models.yaml", json.dumps(config))

    def use_backend(self, backend):
        self._monkeypatch.setattr("serving.router.build._build_backend", lambda *_: backend)
        return backend

    def write_file(self, name, text):
        (self.directory / name).write_text(text, encoding="utf-8")

    def read_json_lines(self, name):
        return [*map(json.loads, (self.directory / name).read_bytes().splitlines())]

    def __call__(self, *arguments):
        return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


@pytest.fixture(name="command")
def command_fixture(tmp_path, monkeypatch):
    return CommandRunner(tmp_path, monkeypatch)
