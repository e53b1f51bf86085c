"""Regression tests for bugs reported against other servers. Decoding bugs are tested with the engine."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.types.generation import Delta
from tests.api.support import (
    HANG,
    NOTE_SCHEMA,
    ScriptedOutput,
    assert_error,
    build_chat_body,
    build_function_tool,
    build_response_format,
    get_content_deltas,
    parse_sse_events,
    wait_until,
)

CHAT = "/v1/chat/completions"
ROUTES = ["/v1/generate", CHAT, "/v1/responses"]


def build_request_body(route, schema, text="Hello", **fields):
    if route == CHAT:
        return build_chat_body(text, response_format=build_response_format(schema), **fields)
    if route == "/v1/generate":
        return {"schema": schema, "input": text} | fields
    return {"input": text, "text": {"format": {"type": "json_schema", "name": "reply", "schema": schema}}} | fields


def get_content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@pytest.mark.parametrize("route", ROUTES)
def test_token_limit_returns_output_limit_error(model_http, route):
    schema = NOTE_SCHEMA | {"properties": {"note": {"type": "string", "minLength": 150}}}
    body = build_request_body(route, schema, "Describe a harbour in 300 words.", max_tokens=12)
    error = assert_error(model_http.post(route, json=body), 422, "output_limit")
    assert "max_tokens (12)" in error["message"]
    assert error["text"].startswith("{")
    streamed = model_http.post(route, json=body | {"stream": True})
    error_codes = [data["error"]["code"] for _, data in parse_sse_events(streamed) if data.get("error")]
    assert error_codes == ["output_limit"]
    assert not any(word in streamed.text for word in ('"stop"', "response.completed", "event: result"))


def test_number_truncated_at_token_limit_is_an_error(http, backend):
    backend.set_outputs(*(ScriptedOutput(text, finish_reason="length") for text in ("12", '{"note": "done"}')))
    assert_error(http.post(CHAT, json=build_request_body(CHAT, {"type": "integer"})), 422, "output_limit")
    assert http.post(CHAT, json=build_request_body(CHAT, NOTE_SCHEMA)).json()["choices"][0]["finish_reason"] == "stop"


def test_stop_strings_are_ignored_inside_json(http):
    response = http.post(CHAT, json=build_request_body(CHAT, NOTE_SCHEMA, stop=["}", ","]))
    assert json.loads(get_content(response)) == {"note": "hello"}


def test_stream_does_not_split_multibyte_characters(model_http):
    body = build_request_body(CHAT, {"const": "𠮷野 🧭"})
    deltas = get_content_deltas(model_http.post(CHAT, json=body | {"stream": True}))
    assert "".join(deltas) == get_content(model_http.post(CHAT, json=body))
    assert json.loads("".join(deltas)) == "𠮷野 🧭"


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "schema": NOTE_SCHEMA}},
        {"response_format": {"type": "json_object", "schema": NOTE_SCHEMA}},
        {"guided_json": NOTE_SCHEMA},
        {"guided_json": json.dumps(NOTE_SCHEMA)},
        {"json_schema": NOTE_SCHEMA},
        {"structured_outputs": {"json": NOTE_SCHEMA}},
    ],
    ids=["flat", "json_object", "guided", "guided-text", "json_schema", "structured_outputs"],
)
def test_every_schema_parameter_is_enforced(http, backend, fields):
    get_content(http.post(CHAT, json=build_chat_body(**fields)))
    assert backend.requests[0].contract.schema == NOTE_SCHEMA


@pytest.mark.parametrize(
    "format",
    [
        {"type": "json_schema"},
        {"type": "json_schema", "json_schema": {"name": "x"}},
        {"type": "text", "schema": NOTE_SCHEMA},
    ],
)
def test_inconsistent_response_format_is_rejected(http, format):
    assert_error(http.post(CHAT, json=build_chat_body(response_format=format)), 400, "invalid_request")


def test_json_mode_requires_an_object(http, backend):
    backend.set_outputs(ScriptedOutput("[1]", constrained=False), '{"any": "thing"}')
    response = http.post(CHAT, json=build_chat_body(response_format={"type": "json_object"}))
    assert get_content(response) == '{"any": "thing"}'


def test_unenforced_schema_is_an_error(http, backend):
    body = build_request_body(CHAT, {"type": "string", "pattern": "^(ab$"})
    assert_error(http.post(CHAT, json=body), 400, "unsupported_schema")
    backend.set_outputs("Hello there!")  # from a backend that reports the output as constrained
    assert_error(http.post(CHAT, json=build_request_body(CHAT, NOTE_SCHEMA)), 503, "backend_unavailable")
    backend.set_outputs(ScriptedOutput("Hello there!", constrained=False))
    assert_error(http.post(CHAT, json=build_request_body(CHAT, NOTE_SCHEMA)), 422, "validation_failed")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("schema", [{"properties": {"size": 7}}, {"$ref": "#/$defs/Missing"}, {"enum": []}], ids=str)
def test_invalid_schema_does_not_crash_server(http, route, schema):
    assert_error(http.post(route, json=build_request_body(route, schema)), 400, "unsupported_schema")
    assert http.post(route, json=build_request_body(route, NOTE_SCHEMA)).status_code == 200


def test_schema_error_names_keyword_and_pointer(http):
    fields = {f"f{number}": {"type": "string"} for number in range(30)} | {"f17": {"$ref": "#/$defs/Missing"}}
    response = http.post(CHAT, json=build_request_body(CHAT, {"properties": fields}))
    error = assert_error(response, 400, "unsupported_schema")
    assert (error["keyword"], error["pointer"]) == ("$ref", "/properties/f17")
    assert "/properties/f17" in error["message"]


def test_reasoning_is_separated_from_json_content(http, backend):
    backend.set_outputs([Delta(reasoning="A greeting."), '{"note": ', '"hi"}'])
    message = http.post(CHAT, json=build_request_body(CHAT, NOTE_SCHEMA)).json()["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"]) == ('{"note": "hi"}', "A greeting.")
    body = build_request_body(CHAT, NOTE_SCHEMA, stream=True, chat_template_kwargs={"enable_thinking": False})
    streamed = http.post(CHAT, json=body)
    assert get_content_deltas(streamed) == ['{"note": ', '"hi"}']
    assert parse_sse_events(streamed)[1][1]["choices"][0]["delta"]["reasoning"] == "A greeting."
    assert [request.reasoning_tokens for request in backend.requests] == [None, 0]
    backend.set_outputs(ScriptedOutput([Delta(reasoning="On and on")], finish_reason="length"))
    assert_error(http.post(CHAT, json=build_request_body(CHAT, NOTE_SCHEMA)), 422, "output_limit")


def test_tools_combine_with_response_format(http, backend):
    tide = build_function_tool("tide_height", {"type": "object", "properties": {"port": {"type": "string"}}})
    body = build_request_body(CHAT, NOTE_SCHEMA, "How high is the tide at Brest now?", tools=[tide])
    outputs = '{"calls": [{"name": "tide_height", "arguments": {"port": "Brest"}}]}', '{"answer": {"note": "High"}}'
    backend.set_outputs(*outputs)
    [call] = http.post(CHAT, json=body).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"] == {"name": "tide_height", "arguments": '{"port": "Brest"}'}
    assert get_content(http.post(CHAT, json=body)) == '{"note": "High"}'
    contract = backend.requests[0].contract
    assert all(map(contract.admits, outputs))
    assert not contract.admits('{"answer": "High"}')


@pytest.mark.parametrize("choice", [{"type": "function", "function": {"name": "file_note"}}, "required"], ids=str)
def test_forced_tool_choice_returns_call(model_http, choice):
    tools = [build_function_tool("file_note", NOTE_SCHEMA)]
    body = build_chat_body("Good morning", tools=tools, tool_choice=choice, max_tokens=200)
    [call] = model_http.post(CHAT, json=body).json()["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "file_note"
    assert list(json.loads(call["function"]["arguments"])) == ["note"]


@pytest.mark.parametrize("route", ROUTES)
def test_schema_descriptions_are_in_prompt(http, backend, route):
    backend.set_outputs('{"length": 200}')
    schema = {"type": "object", "properties": {"length": {"type": "integer", "description": "in centimetres"}}}
    http.post(route, json=build_request_body(route, schema, "The plank is two metres long."))
    system, user = backend.requests[0].messages
    assert "in centimetres" in system.content
    assert user.content == "The plank is two metres long."


def test_keys_follow_schema_order(model_http):
    fields = {"working": {"type": "string", "maxLength": 20}, "answer": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": ["answer", "working"]}
    body = build_request_body(CHAT, schema, "Is 7 odd?")
    assert list(json.loads(get_content(model_http.post(CHAT, json=body)))) == ["working", "answer"]


def test_constrained_and_unconstrained_requests_share_a_batch(model_http):
    free_body = build_chat_body("Say hello.", max_tokens=4)
    bodies = [build_request_body(CHAT, {"const": n}) if n % 3 else free_body for n in range(24)]
    with ThreadPoolExecutor(24) as executor:
        outputs = list(executor.map(lambda body: get_content(model_http.post(CHAT, json=body)), bodies))
    for n, output in enumerate(outputs):
        assert output.strip() == str(n) if n % 3 else output[0].isalpha()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
def test_client_disconnect_cancels_generation(http, backend, route, stream):
    backend.set_outputs(['{"note": "', HANG])
    body = json.dumps(build_request_body(route, NOTE_SCHEMA, stream=stream)).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        connection.sendall(head.encode() + b"\r\n\r\n" + body)
        wait_until(lambda: backend.active == 1)
    wait_until(lambda: backend.active == 0)


@pytest.mark.parametrize("route", ROUTES)
def test_context_overflow_reports_token_counts(model_http, route):
    text = "The code is 4711.\n" + "and so on " * 2000
    response = model_http.post(route, json=build_request_body(route, NOTE_SCHEMA, text, stream=True))
    message = assert_error(response, 400, "context_length_exceeded")["message"]
    prompt_tokens, context_length = (int(word) for word in message.replace(",", " ").split() if word.isdigit())
    assert (prompt_tokens > 6000, context_length) == (True, 4096)
