"""Anthropic's protocol through its SDK, with every response and event validated against the SDK's types."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from serving.errors import BackendUnavailable
from serving.types.generation import Delta
from tests.api.support import NOTE_SCHEMA, ScriptedOutput, build_chat_body, parse_sse_events

PORT_SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOLS = [{"name": "tide", "input_schema": PORT_SCHEMA}, {"name": "file_note", "input_schema": NOTE_SCHEMA}]
TWO_CALLS = json.dumps({"calls": [{"name": "tide", "arguments": {"port": port}} for port in ("Brest", "Cork")]})
BASE_BODY = build_chat_body(model="m", max_tokens=64)
EVENT_ADAPTER = TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
def sdk(http):
    with anthropic.Anthropic(base_url=str(http.base_url), api_key="unused", max_retries=0) as client:
        yield client


def create_checked_message(http, sdk, **fields):
    """Create a message with and without streaming, assert that the two are equal, and return it."""
    non_streamed = Message.model_validate_json(http.post("/v1/messages", json=BASE_BODY | fields).text, strict=True)
    for name, data in parse_sse_events(http.post("/v1/messages", json=BASE_BODY | fields | {"stream": True})):
        assert EVENT_ADAPTER.validate_python(data).type == name
    with sdk.messages.stream(**BASE_BODY | fields) as stream:
        streamed = stream.get_final_message()

    def get_comparable_fields(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage

    assert get_comparable_fields(streamed) == get_comparable_fields(non_streamed)
    return non_streamed


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Good day", ("Good day", "end_turn", None)),
        ("", ("", "end_turn", None)),
        ("one END two", ("one ", "stop_sequence", "END")),
        (ScriptedOutput("Once E", finish_reason="length"), ("Once E", "max_tokens", None)),
    ],
)
def test_text_reports_stop_reason(http, sdk, backend, output, expected):
    backend.set_outputs(output)
    system = [{"type": "text", "text": "Be brief."}]
    message = create_checked_message(http, sdk, system=system, stop_sequences=["X", "END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected
    assert [turn.content for turn in backend.requests[0].messages] == ["Be brief.", "Hello"]


def test_named_tool_choice_forces_call(http, sdk):
    message = create_checked_message(http, sdk, tools=TOOLS, tool_choice={"type": "tool", "name": "file_note"})
    assert ([block.input for block in message.content], message.stop_reason) == ([{"note": "hello"}], "tool_use")


def test_tool_calls_and_results_are_rendered_in_prompt(http, sdk, backend):
    backend.set_outputs(TWO_CALLS)
    first, second = calls = create_checked_message(http, sdk, tools=TOOLS, tool_choice={"type": "any"}).content
    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "5 m"}]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "no gauge", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    backend.set_outputs('{"answer": "5 m"}')
    messages = [*BASE_BODY["messages"], {"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    assert sdk.messages.create(**BASE_BODY | {"messages": messages}, tools=TOOLS).content[0].text == "5 m"
    contents = [message.content for message in backend.requests[0].messages[2:]]
    assert contents == [TWO_CALLS, "tide returned:\n5 m\n\ntide returned:\nError: no gauge\n\nWell?"]


def test_parallel_tool_use_can_be_disabled(sdk, backend):
    backend.set_outputs('{"answer": "No."}')
    sdk.messages.create(**BASE_BODY, tools=TOOLS, tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert not backend.requests[0].contract.admits(TWO_CALLS)


def test_thinking_blocks_require_opt_in(http, sdk, backend):
    backend.set_outputs([Delta(reasoning="Let me "), Delta(reasoning="see."), "Hi"])
    assert [block.type for block in create_checked_message(http, sdk).content] == ["text"]
    thinking_block, text = create_checked_message(http, sdk, thinking={"type": "enabled", "budget_tokens": 32}).content
    assert (thinking_block.thinking, text.text) == ("Let me see.", "Hi")
    assert (backend.requests[0].reasoning_tokens, backend.requests[-1].reasoning_tokens) == (0, 32)


def test_errors_use_anthropic_format(sdk, backend):
    with pytest.raises(anthropic.NotFoundError) as not_found:
        sdk.messages.create(**BASE_BODY | {"model": "absent"})
    assert (not_found.value.body["type"], not_found.value.body["error"]["type"]) == ("error", "not_found_error")
    backend.set_outputs(["Half", BackendUnavailable("gone")])
    with pytest.raises(anthropic.APIStatusError, match="gone"):
        list(sdk.messages.create(**BASE_BODY, stream=True))


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]},
        {"messages": [*BASE_BODY["messages"], {"role": "assistant", "content": "{"}]},
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}},
        {"messages": [{"role": "user", "content": []}]},
        {"container": "c"},
    ],
)
def test_unsupported_fields_are_rejected(sdk, backend, fields):
    with pytest.raises(anthropic.BadRequestError, match="invalid_request_error"):
        sdk.messages.create(**BASE_BODY | fields)
    assert not backend.requests
