"""Relevance classification for nullable object schemas."""

import json
import math

import pytest
from pydantic import BaseModel

import grammars
from serving.client.blocking import BlockingClient
from serving.client.local import LocalSession
from serving.errors import ContextLengthExceeded, InvalidRequest
from serving.pipeline.request import build_request
from serving.types.generation import Delta, Token
from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    build_chat_body,
    build_response_format,
    create_pipeline,
    parse_sse_events,
    run_test_server,
)

NULLABLE_SCHEMA = {"anyOf": [NOTE_SCHEMA, {"type": "null"}]}
VALUE = '{"note": "milk"}'


class ShoppingNote(BaseModel):
    """Things to buy. Write them in lower case."""

    first_item: str


def build_classifier_output(probability, description="It is a note.\n"):
    """Return an output whose label is Yes with `probability`."""
    word = Token(b"Yes", math.log(probability), ((b"Yes", math.log(probability)), (b"No", math.log(1 - probability))))
    return ScriptedOutput([Delta(description), Delta("Yes", tokens=(word,))])


def create_client(backend):
    return BlockingClient(LocalSession(create_pipeline({"m": backend})))


def test_positive_below_threshold_returns_null_for_review():
    with create_client(ScriptedBackend(build_classifier_output(0.7))) as client:
        reply = client.reply(NULLABLE_SCHEMA, "The office is shut.")
    assert (reply.data, reply.needs_review, [intervention.kind for intervention in reply.interventions]) == (
        None,
        True,
        ["nulled"],
    )


@pytest.mark.parametrize(
    ("first", "second", "is_null"), [(0.9, 0.95, False), (0.9, 0.7, True), (0.97, 0.2, True), (0.98, 0.6, False)]
)
def test_probability_near_threshold_runs_fallback_classifier(first, second, is_null):
    backend = ScriptedBackend(build_classifier_output(first), build_classifier_output(second, description=""), VALUE)
    with create_client(backend) as client:
        reply = client.reply(NULLABLE_SCHEMA, "Milk")
    assert (reply.data is None, reply.usage.prompt_tokens) == (is_null, 20 if is_null else 30)
    assert backend.requests[0].messages[0] != backend.requests[1].messages[0]


def test_chunk_that_overflows_classifier_is_split_again():
    backend = ScriptedBackend(ScriptedOutput([ContextLengthExceeded("too long")]), "It is a greeting.\nNo")
    with create_client(backend) as client:
        assert client.generate(NULLABLE_SCHEMA, "Hello there. " * 140, split=True, part_size=1500) is None
    full_length, *chunk_lengths = (len(request.messages[-1].content) for request in backend.requests)
    assert len(chunk_lengths) >= 3
    assert max(chunk_lengths) < full_length


@pytest.mark.parametrize(
    ("system", "is_classified"), [("Be brief.", False), ("The list: " + "milk, eggs, " * 10 + "tea", True)]
)
def test_document_in_system_message_is_classified(system, is_classified):
    backend = ScriptedBackend(build_classifier_output(0.99), VALUE)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Extract it."}]
    with run_test_server(create_pipeline({"m": backend})) as http:
        http.post(
            "/v1/chat/completions",
            json={"messages": messages, "response_format": build_response_format(NULLABLE_SCHEMA)},
        )
    text = f"{system}\nExtract it." if is_classified else "Extract it."
    assert f"Text: {text}\n" in backend.requests[0].messages[-1].content


def test_negative_returns_null_without_generation():
    backend = ScriptedBackend(build_classifier_output(0.3))
    with create_client(backend) as client:
        reply = client.reply(ShoppingNote | None, "The office is shut.", confidence=True)
    assert (reply.data, reply.attempts, reply.confidence) == (None, 1, {"": pytest.approx(0.7)})
    [classifier_request] = backend.requests
    assert (
        "shopping note (Things to buy), with first item\n\nText: The office is shut."
        in classifier_request.messages[-1].content
    )


@pytest.mark.parametrize(
    "first", [build_classifier_output(0.99), "It is a note.\nYes", ScriptedOutput("Anything at all", constrained=False)]
)
def test_positive_generates_value_and_sums_usage(first):
    with create_client(ScriptedBackend(first, VALUE)) as client:
        reply = client.reply(NULLABLE_SCHEMA, "Milk")
    assert (reply.data, reply.attempts, reply.usage.prompt_tokens) == ({"note": "milk"}, 1, 20)


def test_truncated_description_counts_as_positive():
    backend = ScriptedBackend(ScriptedOutput("It is a list" + ", and more" * 20, finish_reason="length"), VALUE)
    with create_client(backend) as client:
        assert client.generate(NULLABLE_SCHEMA, "Milk") == {"note": "milk"}


def test_rejected_logprobs_request_is_retried_without_logprobs():
    backend = ScriptedBackend(ScriptedOutput([InvalidRequest("logprobs is not supported")]), "It is a greeting.\nNo")
    with create_client(backend) as client:
        assert client.generate(NULLABLE_SCHEMA, "Hello") is None
    assert [(request.logprobs, request.reasoning_tokens) for request in backend.requests] == [(5, 0), (None, None)]


@pytest.mark.parametrize(
    ("other", "value"), [({"type": "string"}, "shut"), ({"type": "array", "items": NOTE_SCHEMA}, [])]
)
def test_union_with_third_type_skips_classifier(other, value):
    backend = ScriptedBackend(json.dumps(value))
    with create_client(backend) as client:
        assert client.generate({"anyOf": [*NULLABLE_SCHEMA["anyOf"], other]}, "The office is shut.") == value
    assert len(backend.requests) == 1


@pytest.mark.parametrize(
    "schema",
    [
        NOTE_SCHEMA,
        {},
        {"properties": NOTE_SCHEMA["properties"]},
        {"type": ["object", "null"]},
        NULLABLE_SCHEMA | {"not": {"type": "null"}},
    ],
)
def test_other_schemas_skip_classifier(schema):
    backend = ScriptedBackend(VALUE)
    with create_client(backend) as client:
        assert (client.generate(schema, "Milk"), len(backend.requests)) == ({"note": "milk"}, 1)


def test_all_routes_and_streams_return_null():
    pipeline = create_pipeline(
        {"m": ScriptedBackend("It is a greeting.\nNo")}, tasks={"maybe": {"schema": NULLABLE_SCHEMA}}
    )
    with run_test_server(pipeline) as http:
        assert http.post("/v1/tasks/maybe", json={"input": "Hello"}).json()["data"] is None
        name, last_event = parse_sse_events(
            http.post("/v1/generate", json={"schema": NULLABLE_SCHEMA, "input": "Hello", "stream": True})
        )[-1]
        assert (name, last_event["data"]) == ("result", None)
        body = build_chat_body(response_format=build_response_format(NOTE_SCHEMA | {"type": ["object", "null"]}))
        assert http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == "null"
        lines = http.post("/v1/chat/completions", json=body | {"stream": True}).text.splitlines()
        chunks = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
        assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == "null"


class Order(BaseModel):
    size: str | None
    parts: list["Order"] = []


@pytest.mark.parametrize(
    ("schema", "has_null_hint"), [(Order, True), (list[Order], True), (NOTE_SCHEMA, False), (NULLABLE_SCHEMA, False)]
)
def test_null_hint_requires_nullable_field(schema, has_null_hint):
    [system] = build_request((), "", grammars.compile(schema), None).prompt.render_messages()
    assert ("Write null" in system.content) == has_null_hint
