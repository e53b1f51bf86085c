"""A temporary checkout and server for the examples. Every model name maps to smollm2-135m, and the port is free."""

import os
import shlex
import shutil
import sys
from functools import partial

import httpx2
import pytest
import yaml

from tests.docs.pages import ROOT, run_example, run_server


@pytest.fixture(scope="package")
def clone(tmp_path_factory, gguf):
    directory = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "examples", directory / "examples")
    shutil.copy(ROOT / "models.yaml", directory)
    small_model = {"source": str(gguf), "backends": [{"kind": "llamacpp", "threads": 1, "context": 2048}]}
    for file in directory.rglob("models.yaml"):
        config = yaml.safe_load(file.read_bytes())
        config |= {"models": dict.fromkeys(config["models"], small_model), "journal": "journal.db"}
        file.write_text(yaml.safe_dump(config, sort_keys=False))

    # Two cases exercise the commands; the full file would take minutes.
    cases = directory / "examples/feedback/cases.jsonl"
    cases.write_bytes(b"".join(cases.read_bytes().splitlines(keepends=True)[:2]))

    (directory / "scripts").mkdir()
    for name in ("run", "strictserve"):
        command = directory / "scripts" / name
        command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m serving "$@"\n')
        command.chmod(0o755)
    return directory


@pytest.fixture(scope="package")
def environment(clone):
    inherited = {name: value for name, value in os.environ.items() if name != "STRICTSERVE_API_KEY"}
    path = f"{clone / 'scripts'}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PATH": path, "PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"}


@pytest.fixture(scope="package")
def url(clone, environment):
    with run_server(["scripts/run", "serve"], clone, environment) as address:
        _populate_journal(address)
        yield address


def _populate_journal(url):
    """Create journal entry 12, which the docs review, after eleven one-token failures."""
    with httpx2.Client(base_url=url, timeout=120, trust_env=False) as http:
        for _ in range(11):
            assert http.post("/v1/tasks/product", json={"input": "A mug", "max_tokens": 1}).status_code == 422
        low_confidence = {"input": "Steel flask, 500 ml, 99-199 yuan", "min_confidence": 1}
        assert http.post("/v1/tasks/product", json=low_confidence).json()["needs_review"]


@pytest.fixture
def run(clone, environment, url):
    """A function that runs an example with an interpreter and returns its stdout."""
    return partial(run_example, directory=clone, environment=environment, url=url)
