"""Streamed deltas and resume requests, for a backend without rollback."""

import asyncio
import json

import pytest

from serving.backends.vllm.guarded_stream import generate_with_guard
from serving.errors import BackendUnavailable
from serving.types.generation import Delta, Usage
from tests.api.support import HANG, ScriptedBackend, ScriptedOutput
from tests.decoding.guards.support import NOTE, compile_object
from tests.outcome import collect_events
from tests.router.support import make_request

pytestmark = pytest.mark.anyio

UNESCAPED_QUOTE = ScriptedOutput(['{"note": ', '"a 5', '" nail', " and", " more"])


def start_guarded_stream(*outputs, **fields):
    backend = ScriptedBackend(*outputs)
    return backend, generate_with_guard(backend.generate, make_request(**{"contract": NOTE, **fields}), "scripted")


@pytest.mark.parametrize(("limit", "max_delta_length"), [({}, 9), ({"maxLength": 400}, 14)])
async def test_stream_buffering_is_bounded(limit, max_delta_length):
    text = json.dumps({"note": "Grey boats lean on the quay while gulls quarrel over a dropped herring."})
    _, events = start_guarded_stream(text, contract=compile_object(note={"type": "string", **limit}), stream=True)
    outcome = await collect_events(events)
    assert outcome.text == text
    assert max(len(delta.text) for delta in outcome.deltas) <= max_delta_length


async def test_resume_request_has_prefix_and_remaining_tokens():
    backend, events = start_guarded_stream(UNESCAPED_QUOTE, '"}', max_tokens=400)
    outcome = await collect_events(events)
    assert (backend.requests[1].prefix, backend.requests[1].max_tokens) == ('{"note": "a 5\\" nail', 394)
    assert (outcome.text, outcome.finish_event.usage) == ('{"note": "a 5\\" nail"}', Usage(10, 7))


@pytest.mark.parametrize("stream", [False, True])
async def test_normalization_needs_no_resume_request(stream):
    contract = compile_object(a={"type": "integer"}, b={"type": "string", "format": "date"}, c={"type": "boolean"})
    backend, events = start_guarded_stream(
        '{"a": 12,480, "b": "4 May 2031", "c": true}', contract=contract, stream=stream
    )
    assert (await collect_events(events)).text == '{"a": 12480, "b": "2031-05-04", "c": true}'
    assert len(backend.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_edit_preserves_reasoning(stream):
    reasoning_delta = Delta(reasoning="Hm.", usage=Usage(10, 2, reasoning_tokens=2))
    text = Delta('{"note": "a 5" nail', usage=Usage(10, 9, reasoning_tokens=2))
    outcome = await collect_events(
        start_guarded_stream(ScriptedOutput([reasoning_delta, text]), '"}', stream=stream)[1]
    )
    assert "".join(delta.reasoning for delta in outcome.deltas) == "Hm."
    assert (json.loads(outcome.text), outcome.finish_event.usage.reasoning_tokens) == ({"note": 'a 5" nail'}, 2)


async def test_repetition_limit_stops_generation():
    backend, events = start_guarded_stream(ScriptedOutput(['{"note": "', *["ha " * 100] * 1000, HANG]))
    outcome = await collect_events(events)
    assert (outcome.finish_event.finish_reason, outcome.interventions, backend.active) == ("length", [], 0)
    assert 16_384 < len(outcome.text) < 19_000


async def test_closing_stream_cancels_backend_request():
    backend, events = start_guarded_stream(ScriptedOutput(['{"note": "ab', HANG]), stream=True)
    await anext(events)
    await events.aclose()
    assert backend.active == 0


async def test_cancellation_propagates_to_resume_request():
    backend, events = start_guarded_stream(UNESCAPED_QUOTE, ScriptedOutput([HANG]))
    consumer = asyncio.create_task(collect_events(events))
    while len(backend.requests) < 2:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert backend.active == 1
    consumer.cancel()
    await asyncio.wait([consumer])
    assert backend.active == 0


async def test_resume_error_propagates():
    _, events = start_guarded_stream(UNESCAPED_QUOTE, ScriptedOutput([BackendUnavailable("gone")]))
    with pytest.raises(BackendUnavailable, match="gone"):
        await collect_events(events)


@pytest.mark.parametrize(
    "text", ['Sure: "a" [b] "c"', '{"note": 7}', '{"\\q": "a"}', '{"note" : "a"}', '{"note": "a"}]']
)
async def test_grammar_violation_is_deferred_to_validation(text):
    backend, events = start_guarded_stream(text, stream=True)
    outcome = await collect_events(events)
    assert (outcome.text, outcome.finish_event.guard_verified, len(backend.requests)) == (text, False, 1)
