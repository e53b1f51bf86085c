"""The journal entries that the pipeline records."""

import math
from dataclasses import replace

import pytest

import grammars
from serving.config import Settings
from serving.errors import BackendUnavailable, Overloaded
from serving.observability.journal import Store
from serving.pipeline.jobs.job import Job
from serving.pipeline.request import RequestContext
from serving.types.generation import Delta, Message, Token
from tests.api.support import (
    NOTE_SCHEMA,
    TAGS_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    build_chat_body,
    build_response_format,
    create_pipeline,
    run_test_server,
)

pytestmark = pytest.mark.anyio

TASKS = {
    "tags": {"schema": TAGS_SCHEMA, "prompt": "Tag: {{ input }}", "examples": [{"input": "a", "output": ["a"]}]},
    "titled": {"schema": TAGS_SCHEMA, "prompt": "Tag: {{ input.title }}", "max_tokens": 9},
}


@pytest.fixture
def record_request(tmp_path):
    async def record_request(reply, input="天很蓝", task=None, **settings):
        """Run one request in this process, and return the journal's entries."""
        path = tmp_path / "journal.db"
        pipeline = create_pipeline({"m": ScriptedBackend(reply)}, tasks=TASKS, journal=str(path), router={"retries": 0})
        job = Job.from_task(pipeline, task or "tags", Settings(**settings), RequestContext("abc", "key-2"))
        await (job if task else replace(job, task=None, contract=grammars.compile(TAGS_SCHEMA))).run_or_error(input)
        await pipeline.aclose()
        return [stored.entry for stored in Store(path).iter_entries()]

    return record_request


async def test_failure_records_raw_and_repaired_attempts(record_request):
    raw = '```json\n["蓝", "蓝",]\n```'
    [entry] = await record_request(ScriptedOutput(raw, constrained=False), retries=1)
    assert (entry.reason, entry.request_id, entry.tenant) == ("validation_failed", "abc", "key-2")
    assert (entry.input, entry.json_schema, entry.settings["retries"]) == ("天很蓝", TAGS_SCHEMA, 1)
    assert [(attempt.raw, attempt.cleaned) for attempt in entry.attempts] == [(raw, '["蓝", "蓝"]')] * 2
    assert "unique" in entry.attempts[0].problems[0]


async def test_value_is_recorded_only_below_min_confidence(record_request):
    reply = ScriptedOutput([Delta('["a"]', tokens=(Token(b'["a"]', math.log(0.6)),))])
    assert await record_request(reply, min_confidence=0.5) == []
    [entry] = await record_request(reply, min_confidence=0.7)
    assert (entry.reason, entry.value, entry.confidence) == ("low_confidence", '["a"]', {"/0": pytest.approx(0.6)})
    assert entry.message.endswith("/0")


@pytest.mark.parametrize(
    ("reply", "reasons"),
    [
        (ScriptedOutput('["a', finish_reason="length"), ["output_limit"]),
        (ScriptedOutput([BackendUnavailable("down")]), ["backend_unavailable"]),
        (ScriptedOutput([Overloaded("full")]), []),
    ],
)
async def test_errors_are_recorded_except_overload(record_request, reply, reasons):
    assert [entry.reason for entry in await record_request(reply)] == reasons


async def test_input_is_recorded_without_prompt_template(record_request):
    [entry] = await record_request('["a", "a"]', task="tags")
    assert (entry.input, entry.prompt[-1].content) == ("天很蓝", "Tag: 天很蓝")
    entry, _ = await record_request('["a", "a"]', {"title": "Sky"}, task="titled", seed=1)
    assert entry.settings == {"seed": 1}
    assert entry.input == {"title": "Sky"}


def test_chat_request_records_original_messages(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    with run_test_server(
        create_pipeline({"m": ScriptedBackend(ScriptedOutput('{"no', "length"))}, journal=str(tmp_path / "j.db"))
    ) as http:
        body = build_chat_body(messages=messages, response_format=build_response_format(NOTE_SCHEMA))
        http.post("/v1/chat/completions", json=body)
    entry = Store(tmp_path / "j.db").get_entry(1).entry
    assert entry.input == tuple(Message(**message) for message in messages)
    assert "note" in entry.prompt[0].content
