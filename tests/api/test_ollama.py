"""Ollama's protocol, through its Python client."""

import json

import ollama
import pytest

from serving.errors import BackendUnavailable
from serving.types.generation import Delta, SamplingParams, Token
from tests.api.support import ScriptedOutput, build_chat_body

BASE_BODY = build_chat_body(model="m")


@pytest.fixture
def client(http):
    return ollama.Client(str(http.base_url))


def get_tide(port: str, day: int | str) -> str:
    """Return the height of the tide."""
    return f"5 m at {port} on day {day}"


def test_models_and_tasks_are_listed(client):
    assert [tag.model for tag in client.list().models] == ["m", "note", "emotion"]


def test_response_streams_by_default(http, backend):
    backend.set_outputs(ScriptedOutput([Delta(reasoning="Hm."), "Once ", "upon"], finish_reason="length"))
    response = http.post("/api/generate", json={"model": "m:latest", "prompt": "Hello", "system": "Be brief."})
    assert response.headers["content-type"] == "application/x-ndjson"
    *chunks, last_chunk = map(ollama.GenerateResponse.model_validate_json, response.text.splitlines())
    expected = [(text, False) for text in ("Hm.", "Once ", "upon")]
    assert [(chunk.thinking or chunk.response, chunk.done) for chunk in chunks] == expected
    assert (last_chunk.done, last_chunk.done_reason, last_chunk.prompt_eval_count, last_chunk.eval_count) == (
        True,
        "length",
        10,
        3,
    )
    assert [message.role for message in backend.requests[0].messages] == ["system", "user"]


def test_options_map_to_settings(client, backend):
    backend.set_outputs([Delta("one two", tokens=(Token(b"one", -0.5), Token(b" two", -1.0)))])
    options = {"num_predict": 9, "repeat_penalty": 1.2, "num_ctx": 4096, "mirostat": 0, "seed": -1, "stop": [" t"]}
    options |= {"on_limit": "close"}
    reply = client.chat(**BASE_BODY, options=options, think=False, keep_alive="5m", logprobs=True)
    assert (reply.message.content, [entry.logprob for entry in reply.logprobs]) == ("one", [-0.5])
    [request] = backend.requests
    assert (request.max_tokens, request.on_limit, request.reasoning_tokens) == (9, "close", 0)
    assert request.sampling == SamplingParams(repetition_penalty=1.2)


def test_json_format_accepts_any_object(client, backend):
    client.generate("m", "Hello", format="json")
    assert backend.requests[0].contract.schema == {"type": "object"}


def test_tool_calls_and_results_are_rendered_in_prompt(client, backend):
    calls_json = json.dumps({"calls": [{"name": "get_tide", "arguments": {"port": "Brest", "day": 2}}]})
    backend.set_outputs(calls_json, calls_json, '{"answer": "5 m"}')
    message = client.chat(**BASE_BODY, tools=[get_tide]).message
    streamed = [chunk.message.tool_calls for chunk in client.chat(**BASE_BODY, tools=[get_tide], stream=True)]
    assert streamed == [message.tool_calls, None]
    result = {"role": "tool", "tool_name": "get_tide", "content": get_tide(**message.tool_calls[0].function.arguments)}
    assert client.chat("m", [*BASE_BODY["messages"], message, result], tools=[get_tide]).message.content == "5 m"
    assert backend.requests[2].messages[-2].content == calls_json
    assert backend.requests[2].messages[-1].content.startswith("get_tide returned:\n5 m at Brest on day 2")


def test_empty_prompt_loads_model(client, backend):
    assert [client.generate("m").done_reason, client.chat("m").done_reason] == ["load", "load"]
    assert not backend.requests


def test_errors_use_ollama_format(client, backend):
    with pytest.raises(ollama.ResponseError, match=r"^no model is named 'absent'.*404"):
        client.generate("absent", "Hello")
    backend.set_outputs(["Half", BackendUnavailable("gone")])
    with pytest.raises(ollama.ResponseError, match="gone"):
        list(client.chat(**BASE_BODY, stream=True))


@pytest.mark.parametrize(
    "fields",
    [
        {"raw": True},
        {"context": [1]},
        {"images": [b"png"]},
        {"options": {"mirostat": 2}},
        {"prompt": "", "keep_alive": 0},
    ],
    ids=str,
)
def test_unsupported_fields_are_rejected(client, backend, fields):
    with pytest.raises(ollama.ResponseError, match="400"):
        client.generate(**{"model": "m", "prompt": "Hello"} | fields)
    assert not backend.requests
