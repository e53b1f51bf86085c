"""`strictserve batch` as a subprocess: signals, a full disk, memory use and a real model."""

import csv
import json
import os
import resource
import signal
import subprocess
import sys
from functools import partial

import pytest

from examples.feedback.schema import Feedback
from tests.api.support import NOTE_SCHEMA, wait_until
from tests.offline.batch.echo import COMMAND
from tests.offline.batch.memory import measure_peak_megabytes

ROWS = [(str(number), f"第 {number} 行,\n“quoted”") for number in range(3000)]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(NOTE_SCHEMA))
    with (tmp_path / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "input"), *ROWS])
    return [*COMMAND, "batch", tmp_path / "in.csv", "-o", tmp_path / "out.csv", "--schema", tmp_path / "schema.json"]


def read_output_rows(directory):
    with (directory / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))[1:]


def read_saved_row_count(directory):
    progress = directory / "out.csv.progress"
    return json.loads(progress.read_text())["rows"] if progress.exists() else 0


def assert_resume_completes(command, directory):
    saved_count = read_saved_row_count(directory)
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (f"resuming after row {saved_count:,}" in result.stderr) == (saved_count > 0)
    assert read_output_rows(directory) == [[id, text, text, "", ""] for id, text in ROWS]


@pytest.mark.slow
def test_resume_after_signal_neither_drops_nor_duplicates_rows(command, tmp_path):
    for signal_number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        saved_count = read_saved_row_count(tmp_path)
        slow_environment = os.environ | {"ECHO_SECONDS": "0.05"}
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs ignore SIGINT
        with subprocess.Popen(
            command, env=slow_environment, stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
        ) as process:
            wait_until(lambda: read_saved_row_count(tmp_path) > saved_count)  # noqa: B023
            process.send_signal(signal_number)
            stderr = process.stderr.read()
        assert "Traceback" not in stderr
        assert ("run the same command again" in stderr) == (signal_number == signal.SIGINT)
    assert_resume_completes(command, tmp_path)


@pytest.mark.slow
def test_full_disk_leaves_no_partial_row_and_run_resumes(command, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_001, 50_001))

    slow_environment = os.environ | {"ECHO_SECONDS": "0.03"}
    failed = subprocess.run(command, env=slow_environment, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "error: cannot write" in failed.stderr.splitlines()[-1]
    assert 0 < len(read_output_rows(tmp_path)) == read_saved_row_count(tmp_path)
    assert_resume_completes(command, tmp_path)


@pytest.mark.slow
def test_peak_memory_is_independent_of_row_count(tmp_path):
    small_peak, large_peak = (measure_peak_megabytes(rows, tmp_path, characters=2000) for rows in (3000, 15_000))
    assert large_peak - small_peak < 10  # the additional input alone is 23 MiB


@pytest.mark.slow
def test_batch_processes_directory_with_real_model(tmp_path, gguf):
    (tmp_path / "texts").mkdir()
    for name, text in {"a.txt": "I love this kettle.", "b.txt": "", "c.txt": "耳机坏了，请退款。"}.items():
        (tmp_path / "texts" / name).write_text(text, encoding="utf-8")
    job = ["--config", "examples/feedback/models.yaml", "--task", "feedback", "--model", gguf]
    command = [sys.executable, "-m", "serving", "batch", tmp_path / "texts", "-o", tmp_path / "out.jsonl", *job]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, ""), result.stderr
    assert "3 rows, of which 1 failed" in result.stderr
    first, empty, last = map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())
    assert [row["file"] for row in (first, empty, last)] == ["a.txt", "b.txt", "c.txt"]
    assert all(Feedback.model_validate(row["data"]) for row in (first, last))
    assert (empty["data"], empty["error"]["message"]) == (None, "the input is empty")
