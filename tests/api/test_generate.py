import json
from xml.etree import ElementTree

import jsonschema_rs
import pytest
import yaml

from serving.errors import BackendUnavailable, ContextLengthExceeded, DeadlineExceeded, Overloaded
from serving.types.generation import Delta, Intervention, Token
from tests.api.support import NOTE_SCHEMA, TAGS_SCHEMA, ScriptedOutput, assert_error, parse_sse_events

BASE_BODY = {"schema": NOTE_SCHEMA, "input": "Say hello"}
VERBATIM_SCHEMA = NOTE_SCHEMA | {"properties": {"note": {"type": "string", "x-verbatim": True}}}


def test_response_includes_usage_and_interventions(http, backend):
    backend.set_outputs([Delta('{"note": "hi"}', interventions=(Intervention("shortened", "/note"),))])
    response = http.post("/v1/generate", json=BASE_BODY)
    assert response.json() == {
        "id": response.headers["x-request-id"],
        "data": {"note": "hi"},
        "model": "m",
        "backend": "scripted",
        "usage": {
            "prompt_tokens": 10,
            "completion_tokens": 1,
            "total_tokens": 11,
            "cached_tokens": 0,
            "reasoning_tokens": 0,
        },
        "attempts": 1,
        "interventions": [{"kind": "shortened", "pointer": "/note"}],
        "needs_review": True,
    }


def test_null_data_is_returned(http, backend):
    backend.set_outputs("null")
    assert http.post("/v1/generate", json={"schema": {"type": "null"}, "input": "Hi"}).json()["data"] is None


def test_settings_are_passed_to_backend(http, backend):
    http.post("/v1/generate", json=BASE_BODY)
    settings = {"temperature": 0.5, "seed": 7, "max_tokens": 99, "on_limit": "close", "reasoning_tokens": 5}
    http.post("/v1/generate", json=BASE_BODY | settings | {"model": "lab/m", "top_p": None})
    default, overridden = backend.requests
    assert (default.sampling.temperature, default.max_tokens, default.on_limit) == (0, None, "error")
    assert default.input_text == "Say hello"
    assert (overridden.sampling.temperature, overridden.sampling.seed) == (0.5, 7)
    assert (overridden.max_tokens, overridden.on_limit, overridden.reasoning_tokens) == (99, "close", 5)


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        ({"input": "x"}, "`schema` or `task`"),
        (BASE_BODY | {"task": "note"}, "`schema` or `task`"),
        ({"schema": NOTE_SCHEMA}, "`input` or `messages`"),
        (BASE_BODY | {"temprature": 1}, "temprature"),
        (BASE_BODY | {"max_tokens": 0}, "max_tokens"),
        (BASE_BODY | {"schema": "examples.product:ProductInfo"}, "schema"),  # a request cannot import Python code
        ([], "dictionary"),
    ],
)
def test_invalid_body_error_names_the_field(http, backend, body, expected_text):
    assert expected_text in assert_error(http.post("/v1/generate", json=body), 400, "invalid_request")["message"]
    assert not backend.requests


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b'{"input": "\\ud800", "schema": {}}', b'{"input": "", "schema": {"const": NaN}}', b"[" * 99_999],
    ids=["empty", "cut", "surrogate", "nan", "deep"],
)
def test_malformed_json_returns_400(http, body):
    response = http.post("/v1/generate", content=body, headers={"content-type": "application/json"})
    assert "not valid JSON" in assert_error(response, 400, "invalid_request")["message"]


def test_not_found_error_lists_valid_names(http):
    response = http.post("/v1/generate", json=BASE_BODY | {"model": "x"})
    assert "one of m" in assert_error(response, 404, "not_found")["message"]
    response = http.post("/v1/generate", json={"task": "x", "input": ""})
    assert "note" in assert_error(response, 404, "not_found")["message"]
    assert_error(http.get("/v1/nothing"), 404, "not_found")
    assert http.get("/v1/generate").headers["allow"] == "POST"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("failure", "status", "code"),
    [
        (Overloaded("full"), 429, "overloaded"),
        (DeadlineExceeded("late"), 504, "deadline_exceeded"),
        (ContextLengthExceeded("long"), 400, "context_length_exceeded"),
        (KeyError("secret"), 500, "internal_error"),
    ],
)
def test_error_before_first_event_sets_http_status(http, backend, stream, failure, status, code):
    backend.set_outputs([failure])
    response = http.post("/v1/generate", json=BASE_BODY | {"stream": stream})
    assert "secret" not in assert_error(response, status, code)["message"]
    assert ("retry-after" in response.headers) == (status == 429)


def test_validation_error_lists_every_attempt(http, backend):
    backend.set_outputs('["a", "a"]', '["b", "b"]')
    error = assert_error(http.post("/v1/generate", json=BASE_BODY | {"schema": TAGS_SCHEMA}), 422, "validation_failed")
    assert [attempt["text"] for attempt in error["attempts"]] == ['["a", "a"]', '["b", "b"]', '["b", "b"]']
    assert all(attempt["problems"] for attempt in error["attempts"])
    assert error["text"] == '["b", "b"]'


def test_stream_emits_partials_then_result(http, backend):
    backend.set_outputs([Delta(reasoning="Hm."), '{"no', 'te": "he', "llo\\", 'n"}'])
    events = parse_sse_events(http.post("/v1/generate", json=BASE_BODY | {"stream": True}))
    assert events[0] == ("reasoning", {"text": "Hm."})
    partials = [data["data"] for name, data in events if name == "partial"]
    assert partials[:2] == [{}, {"note": "he"}]
    name, result = events[-1]
    assert (name, result["data"], result["reasoning"]) == ("result", {"note": "hello\n"}, "Hm.")


def test_stream_emits_retry_event(http, backend):
    backend.set_outputs(['["a", "a"]'], ['["b"]'])
    events = parse_sse_events(http.post("/v1/generate", json=BASE_BODY | {"schema": TAGS_SCHEMA, "stream": True}))
    assert [name for name, _ in events] == ["partial", "retry", "partial", "result"]
    assert (events[-1][1]["data"], events[-1][1]["attempts"]) == (["b"], 2)


def test_failed_stream_ends_with_error_event(http, backend):
    backend.set_outputs(['{"note": "he', BackendUnavailable("gone")])
    name, data = parse_sse_events(http.post("/v1/generate", json=BASE_BODY | {"stream": True}))[-1]
    assert (name, data["error"]["code"]) == ("error", "backend_unavailable")


def test_stream_size_is_not_quadratic(http, backend):
    backend.set_outputs(json.dumps({"note": "word " * 6000}))
    assert len(http.post("/v1/generate", json=BASE_BODY | {"stream": True}).content) < 30_000 * 150


def test_low_confidence_sets_needs_review(http, backend):
    tokens = (Token(b'{"note":', None), Token(b' "a', -0.5), Token(b'"}', -0.5))
    backend.set_outputs([Delta('{"note": "a"}', tokens=tokens)])
    reply = http.post("/v1/generate", json=BASE_BODY | {"min_confidence": 0.5}).json()
    assert reply["confidence"] == {"/note": pytest.approx(0.3679, abs=1e-4)}
    assert reply["needs_review"] is True


def test_verbatim_string_reports_input_span(http, backend):
    backend.set_outputs(ScriptedOutput('{"note": "made up"}', constrained=False), '{"note": "oat milk"}')
    reply = http.post("/v1/generate", json={"schema": VERBATIM_SCHEMA, "input": "🧭 买 oat\n milk today"}).json()
    assert (reply["data"], reply["spans"], reply["attempts"]) == ({"note": "oat milk"}, {"/note": [4, 13]}, 2)


def test_real_model_returns_verbatim_span_and_confidence(model_http):
    text = "Buy oat milk today"
    reply = model_http.post("/v1/generate", json={"schema": VERBATIM_SCHEMA, "input": text, "confidence": True}).json()
    assert text[slice(*reply["spans"]["/note"])] == reply["data"]["note"]
    assert 0 < reply["confidence"]["/note"] < 1


def test_ignored_keyword_produces_warning(http):
    schema = NOTE_SCHEMA | {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}
    [warning] = http.post("/v1/generate", json=BASE_BODY | {"schema": schema}).json()["warnings"]
    assert "const" in warning


def test_yaml_and_xml_serialize_same_value(http, backend):
    value = {"名字": "a <b> & c\r\n", "two words": ["1e3", "no", 1.5, None, True]}
    backend.set_outputs(json.dumps(value))
    body = {"schema": {"type": "object"}, "input": "Hi"}
    text = http.post("/v1/generate", json=body | {"format": "yaml"}).json()["text"]
    assert yaml.safe_load(text) == value
    assert '"1e3"' in text
    name, words = ElementTree.fromstring(http.post("/v1/generate", json=body | {"format": "xml"}).json()["text"])
    assert (name.tag, name.text) == ("名字", value["名字"])
    assert words.get("key") == "two words"
    assert [item.text for item in words] == ["1e3", "no", "1.5", None, "true"]
    backend.set_outputs('{"bell": "\\u0007"}')
    response = http.post("/v1/generate", json=body | {"format": "xml"})
    assert assert_error(response, 400, "invalid_request")["param"] == "format"


def test_batch_preserves_order_and_isolates_errors(http, backend):
    backend.set_outputs('{"note": "0"}', ScriptedOutput('{"no', finish_reason="length"), '{"note": "2"}')
    results = http.post("/v1/generate/batch", json={"task": "note", "inputs": ["a", "b", "c"]}).json()["results"]
    index_by_input = {request.input_text: index for index, request in enumerate(backend.requests)}
    expected = [{"note": "0"}, "output_limit", {"note": "2"}]
    actual = [result.get("data") or result["error"]["code"] for result in results]
    assert actual == [expected[index_by_input[input]] for input in "abc"]


def test_batch_input_count_is_limited(http):
    assert_error(http.post("/v1/generate/batch", json={"schema": NOTE_SCHEMA, "inputs": [""] * 1001}), 413, "too_large")
    assert http.post("/v1/generate/batch", json={"schema": NOTE_SCHEMA, "inputs": []}).json() == {"results": []}


def test_task_has_dedicated_route(http, backend):
    assert http.post("/v1/tasks/note", json={"input": "milk"}).json()["data"] == {"note": "hello"}
    assert backend.requests[0].messages[-1].content == "Note this: milk"
    expected = {"id": "note", "description": "Takes a note", "schema": NOTE_SCHEMA}
    assert http.get("/v1/tasks").json()["data"][0] == expected


def test_openapi_document_types_each_task(http, backend):
    document = http.get("/openapi.json").json()
    success = document["paths"]["/v1/tasks/emotion"]["post"]["responses"]["200"]["content"]["application/json"]
    validator = jsonschema_rs.validator_for(success["schema"] | {"components": document["components"]})
    backend.set_outputs('{"emotion": "joy", "confidence": 1, "keywords": []}')
    reply = http.post("/v1/tasks/emotion", json={"input": "Hooray"}).json()
    assert validator.is_valid(reply)
    assert not validator.is_valid(reply | {"data": reply["data"] | {"emotion": "hunger"}})
