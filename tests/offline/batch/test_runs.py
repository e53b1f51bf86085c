"""In-process batch runs: ordering, error handling, output formats and resumption."""

import asyncio
import csv
import json
import random
import shutil
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import openpyxl
import pytest
from pydantic import BaseModel, field_validator

import grammars
from serving.config import Settings, load_config
from serving.errors import BackendUnavailable, ContextLengthExceeded, InvalidRequest, NotFound, Overloaded, ServingError
from serving.files.table import TableLayout
from serving.offline.batch import retry
from serving.offline.batch.executors import LocalExecutor, RemoteExecutor
from serving.offline.batch.inputs import BatchInputs, RowReader
from serving.offline.batch.run import run_batch
from serving.pipeline import ordering
from serving.pipeline.jobs.job import Job
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.request import RequestContext
from serving.router import Router
from serving.types.generation import Delta, Intervention
from tests.api.support import NOTE_SCHEMA, ScriptedBackend, ScriptedOutput, create_pipeline, run_test_server
from tests.files.samples import write_workbook
from tests.offline.batch.echo import EchoBackend
from tests.router.support import wait_until

pytestmark = pytest.mark.anyio

NULL_LISTENER = SimpleNamespace(on_progress=lambda *_: None, on_row_finished=lambda *_: None)


@pytest.fixture(autouse=True)
def short_retry_delays(monkeypatch):
    monkeypatch.setattr(retry, "_RETRY_DELAYS_SECONDS", (0.01,))


class BatchHarness:
    def __init__(self, directory):
        self.source, self.output = directory / "in.jsonl", directory / "out.jsonl"
        self.progress = directory / "out.jsonl.progress"

    def write_input(self, *rows):
        self.source.write_text("".join(json.dumps(row) + "\n" for row in rows))

    async def run(
        self, backend=None, *, schema=NOTE_SCHEMA, model="m", settings=None, executor=None, columns=(), **options
    ):
        if executor is None:
            pipeline = create_pipeline({model: backend or EchoBackend()})
            pipeline.router._config = pipeline.router._config.model_copy(update={"retries": 0, "breaker_failures": 999})
            executor = LocalExecutor(Job(pipeline, grammars.compile(schema), settings or Settings()))
        try:
            inputs = BatchInputs(RowReader(self.source, TableLayout(columns)))
            return await run_batch(inputs, executor, self.output, listener=NULL_LISTENER, **options)
        finally:
            await executor.aclose()

    @property
    def rows(self):
        with self.output.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file) if self.output.suffix == ".csv" else map(json.loads, file))


@pytest.fixture
def batch(tmp_path):
    return BatchHarness(tmp_path)


def make_texts(count):
    return [f"row {number}" for number in range(count)]


def make_expected_rows(texts):
    return [{"input": text, "data": {"note": text}, "error": None} for text in texts]


async def test_rows_preserve_order_and_saturate_engine(batch):
    backend = EchoBackend(lambda _: asyncio.sleep(random.uniform(0.001, 0.01)))
    batch.write_input(*make_texts(300))
    await batch.run(backend)
    assert batch.rows == make_expected_rows(make_texts(300))
    assert backend.peak_active == 16  # twice the slot count


async def test_slow_row_allows_bounded_lookahead(batch):
    async def on_request(text):
        if text == "row 0":
            last_count = 0
            while last_count != (last_count := backend.call_count):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            lookahead_counts.append(last_count)

    backend, lookahead_counts = EchoBackend(on_request), []
    batch.write_input(*make_texts(200))
    await batch.run(backend, max_concurrency=2)
    assert lookahead_counts == [2 * ordering._LOOKAHEAD_FACTOR + 1]


async def test_errors_are_reported_per_row(batch):
    async def on_request(text):
        if text == "long":
            raise ContextLengthExceeded("too long")

    batch.source.write_text('"a"\n"long"\n{"id": 3, "input": " "}\n{"input": "cut\n"b"\n')
    progress = await batch.run(EchoBackend(on_request))
    first, long, empty, invalid_row, last = batch.rows
    assert [first, last] == make_expected_rows("ab")
    message = "too long. To read a text `input` in parts, set `split: true`, or pass --split."
    assert long == {"input": "long", "data": None, "error": {"code": "context_length_exceeded", "message": message}}
    assert (empty["id"], empty["error"]["message"]) == (3, "the input is empty")
    assert invalid_row["error"]["message"].startswith("line 4: not valid JSON")
    assert (progress.rows, progress.failed) == (5, 3)


async def test_input_json_is_copied_verbatim(batch):
    input_json = '{"price": 0.10000000000000000001, "data": "mine", "input": "a"'
    batch.source.write_text(input_json + "}\n")
    await batch.run()
    assert batch.output.read_text() == input_json + ', "data_2": {"note": "a"}, "error_2": null}\n'


async def test_csv_output_escapes_formulas(batch):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "\r=1", "＝1+1"]
    non_formulas = ["-5", "-1.5e3", "+8613800000000", "a=b", "你好\n再见"]
    batch.write_input(*({"=name": text} for text in formulas + non_formulas))
    batch.output = batch.output.with_suffix(".csv")
    await batch.run()
    expected = [f"'{text}" for text in formulas] + non_formulas
    assert batch.rows == [{"'=name": text, "data.note": text, "error": "", "notes": ""} for text in expected]
    assert batch.output.read_bytes().startswith(b"\xef\xbb\xbf")


async def test_csv_output_includes_interventions_and_extra_fields(batch):
    schema = {"type": "object", "properties": {"tags": {"type": "array"}}}
    reply = Delta('{"tags": ["红"], "size": 2}', interventions=(Intervention("shortened", "/tags"),))
    batch.write_input("a")
    batch.output = batch.output.with_suffix(".csv")
    await batch.run(ScriptedBackend(ScriptedOutput([reply], constrained=False)), schema=schema)
    notes = '/tags: shortened; /size: ungrounded; needs review; other fields: {"size": 2}'
    assert batch.rows == [{"input": "a", "data.tags": '["红"]', "error": "", "notes": notes}]
    await batch.run(ScriptedBackend("[1, 2]"), schema={"type": "array"}, restart=True)
    assert batch.rows[0]["data"] == "[1, 2]"


async def test_overloaded_backend_is_retried(batch):
    async def on_request(_):
        if backend.call_count <= 12:
            raise Overloaded("full")

    backend = EchoBackend(on_request)
    batch.write_input(*make_texts(4))
    await batch.run(backend)
    assert batch.rows == make_expected_rows(make_texts(4))


async def test_row_that_crashes_healthy_backend_fails_in_isolation(batch):
    async def on_request(text):
        if text == "row 1":
            raise BackendUnavailable("it crashed")

    batch.write_input(*make_texts(3))
    await batch.run(EchoBackend(on_request))
    assert [row["error"] and row["error"]["code"] for row in batch.rows] == [None, "backend_unavailable", None]


@pytest.fixture
async def interrupted_batch(batch):
    """A 20-row batch that a backend outage interrupted after 8 rows."""

    async def on_request(_):
        if backend.call_count > 8:
            raise BackendUnavailable("it is down")

    backend = EchoBackend(on_request)
    batch.write_input(*make_texts(20))
    with pytest.raises(BackendUnavailable):
        await batch.run(backend, max_concurrency=1)
    assert batch.rows == make_expected_rows(make_texts(8))
    return batch


@pytest.mark.parametrize("unsaved", [b"", b'{"input": "ro', b'{"input": "row 8"}\n', b"\0" * 4096])
async def test_resume_processes_only_remaining_rows(interrupted_batch, unsaved):
    interrupted_batch.output.write_bytes(interrupted_batch.output.read_bytes() + unsaved)
    for call_count in (12, 0):
        await interrupted_batch.run(backend := EchoBackend())
        assert (interrupted_batch.rows, backend.call_count) == (make_expected_rows(make_texts(20)), call_count)


def replace_bytes(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda b: replace_bytes(b.source, b"row 19", b"row 91"), {}, "different input"),
        (None, {"schema": NOTE_SCHEMA | {"description": "Another"}}, "different schema"),
        (None, {"model": "other"}, "different model"),
        (None, {"settings": Settings(temperature=1)}, "different choice of settings"),
        (lambda b: replace_bytes(b.output, b"row 3", b"row X"), {}, "was modified"),
        (lambda b: replace_bytes(b.output, b"null", b"0"), {}, "was modified"),
        (lambda b: b.progress.unlink(), {}, "already exists"),
        (lambda b: b.progress.write_text("{"), {}, "corrupt"),
        (lambda b: replace_bytes(b.progress, b'"version": 1', b'"version": 2'), {}, "has version 2"),
    ],
)
async def test_resume_mismatch_raises_and_preserves_output(interrupted_batch, change, options, message):
    if change:
        change(interrupted_batch)
    original = interrupted_batch.output.read_bytes()
    with pytest.raises(InvalidRequest, match=f"{message}.*--restart"):
        await interrupted_batch.run(**options)
    assert interrupted_batch.output.read_bytes() == original
    await interrupted_batch.run(**options, restart=True)
    assert len(interrupted_batch.rows) == 20


async def test_data_appended_to_completed_output_is_not_truncated(interrupted_batch):
    await interrupted_batch.run()
    interrupted_batch.output.write_text(interrupted_batch.output.read_text() + '{"mine": 1}\n')
    with pytest.raises(InvalidRequest, match="was modified"):
        await interrupted_batch.run()


async def test_progress_write_failure_is_resumable(batch):
    async def on_request(text):
        if text == "row 0":
            temporary_path.symlink_to("/dev/full")

    temporary_path = batch.progress.with_suffix(".progress.new")
    batch.write_input(*make_texts(5))
    with pytest.raises(ServingError, match="No space left"):
        await batch.run(EchoBackend(on_request))
    assert not temporary_path.is_symlink()
    await batch.run()
    assert batch.rows == make_expected_rows(make_texts(5))


async def test_concurrent_run_and_input_overwrite_are_rejected(batch):
    async def on_request(_):
        with pytest.raises(InvalidRequest, match="another run"):
            await batch.run(restart=True)

    batch.write_input("a")
    await batch.run(EchoBackend(on_request))
    assert batch.rows == make_expected_rows("a")
    batch.output = batch.source
    with pytest.raises(InvalidRequest, match="is the input"):
        await batch.run(restart=True)


class UppercaseNote(BaseModel):
    note: str

    @field_validator("note")
    @classmethod
    def _uppercase_note(cls, note):
        if note == "row 1":
            raise ValueError("not this one")
        return note.upper()


async def test_remote_executor_matches_local_executor(batch):
    batch.write_input(*make_texts(40))
    await batch.run(schema=UppercaseNote)
    local = batch.rows
    with run_test_server(create_pipeline({"m": EchoBackend()}, tasks={"note": {"schema": NOTE_SCHEMA}})) as http:
        url = str(http.base_url)
        await batch.run(executor=RemoteExecutor(url, UppercaseNote, Settings()), restart=True)
        assert [row["data"] for row in batch.rows] == [row["data"] for row in local]
        assert batch.rows[1]["error"]["code"] == "validation_failed"

        await batch.run(executor=RemoteExecutor(url, "note", Settings()), restart=True)
        assert batch.rows == make_expected_rows(make_texts(40))
        for executor in (
            RemoteExecutor(url, "other", Settings()),
            RemoteExecutor(url, "note", Settings(model="other")),
        ):
            with pytest.raises(NotFound, match="named 'other'"):
                await batch.run(executor=executor, restart=True)
        assert len(batch.rows) == 40  # an unknown name leaves the output intact, even with restart


@pytest.mark.slow
async def test_remote_executor_reaches_requested_concurrency(batch):
    async def on_request(_):
        await wait_until(lambda: backend.peak_active >= 120)

    backend = EchoBackend(on_request)
    batch.write_input(*make_texts(130))
    with run_test_server(create_pipeline({"m": backend})) as http:
        await batch.run(executor=RemoteExecutor(str(http.base_url), NOTE_SCHEMA, Settings()), max_concurrency=120)
    assert (batch.rows, backend.peak_active) == (make_expected_rows(make_texts(130)), 120)


@pytest.mark.parametrize("suffix", [".jsonl", ".xlsx"])
async def test_output_inherits_input_permissions(batch, suffix):
    batch.write_input("a")
    batch.output = batch.output.with_suffix(suffix)
    await batch.run()
    assert batch.output.stat().st_mode == batch.source.stat().st_mode
    batch.source.chmod(0o600)
    await batch.run(restart=True)
    assert batch.output.stat().st_mode & 0o777 == 0o600


async def test_output_inherits_strictest_permissions_in_directory(batch, tmp_path):
    batch.source = tmp_path / "texts"
    batch.source.mkdir()
    (batch.source / "a.txt").touch(0o600)
    await batch.run()
    assert batch.output.stat().st_mode & 0o777 == 0o600


def read_cells(file):
    return list(openpyxl.load_workbook(file).active.iter_rows())


async def test_xlsx_output_preserves_cell_types(batch, tmp_path):
    rows = [["id", "on", "input"], [(417, "00000"), (datetime(2026, 2, 3), "dd/mm/yy"), "a"]]
    batch.source, batch.output = write_workbook(tmp_path / "in.xlsx", Reviews=rows), tmp_path / "out.xlsx"
    value = {"formula": "=1+1", "error": "#N/A", "bell": "\a_x0041_", "n": 2.5, "long": 10**20 + 1, "tags": ["a"]}
    schema = {"type": "object", "properties": {name: {} for name in value}}
    await batch.run(ScriptedBackend(json.dumps(value)), schema=schema)
    _, (id, date_cell, _, formula, error, _, n, long, tags, *_) = read_cells(batch.output)
    assert (id.value, id.number_format, date_cell.value, n.value) == (417, "00000", datetime(2026, 2, 3), 2.5)
    assert [cell.data_type for cell in (formula, error, long, tags)] == ["s"] * 4
    [row] = RowReader(batch.output, TableLayout())
    texts = [row.fields[f"data.{name}"] for name in ("formula", "bell", "long")]
    assert texts == ["=1+1", "\a_x0041_", str(10**20 + 1)]


async def test_xlsx_output_resumes_and_is_never_overwritten(batch):
    async def on_request(_):
        if backend.call_count > 2:
            raise BackendUnavailable("it is down")

    batch.write_input(*make_texts(3), "x" * 40_000)
    batch.output = batch.output.with_suffix(".xlsx")
    with pytest.raises(BackendUnavailable):
        await batch.run(backend := EchoBackend(on_request), max_concurrency=1)
    assert not batch.output.exists()
    await batch.run(backend := EchoBackend())
    _, *rows, long = read_cells(batch.output)
    assert ([row[1].value for row in rows], backend.call_count) == (make_texts(3), 2)
    assert "data.note is truncated to" in long[-1].value

    batch.output.write_text("corrected")
    assert (await batch.run()).rows == 4
    batch.write_input("other")
    with pytest.raises(InvalidRequest, match="different input"):
        await batch.run()
    assert batch.output.read_text() == "corrected"
    assert sorted(file.name for file in batch.output.parent.glob("out*")) == ["out.xlsx", "out.xlsx.progress"]


async def test_progress_file_from_previous_release_resumes(batch, tmp_path):
    directory = shutil.copytree(Path(__file__).with_name("released"), tmp_path / "released")
    batch.source, batch.output = directory / "trips.csv", directory / "trips.jsonl"
    partial_output, backend = batch.output.read_bytes(), ScriptedBackend('{"city": "Rome"}')
    pipeline = Pipeline(load_config(directory / "batch.yaml"), Router({"small": [backend]}))
    await batch.run(executor=LocalExecutor(Job.from_task(pipeline, "city", Settings(), RequestContext())))
    assert batch.output.read_bytes().startswith(partial_output)
    assert ([row["id"] for row in batch.rows], len(backend.requests)) == ([f"{id:03}" for id in range(40)], 28)
