"""Conflicts, repetition loops and interventions in the response of each route."""

import json

import pytest

from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    assert_error,
    build_chat_body,
    build_function_tool,
    create_pipeline,
    get_content_deltas,
    parse_sse_events,
    run_test_server,
)
from tests.api.test_behaviour import CHAT, ROUTES, build_request_body
from tests.decoding.guards.support import (
    STRING,
    build_array_schema,
    build_repetition,
    compile_object,
    script_ranked_outputs,
)
from tests.engine.scripted import ScriptedModel, create_scripted_backend

BOXES = compile_object(n={"type": "integer", "maximum": 100}).schema
BOXES_OR_NULL = compile_object(n={"type": ["integer", "null"], "maximum": 100}).schema
TAGS = compile_object(tags=build_array_schema(STRING)).schema
LOOP = build_repetition('{"tags": [', '"oak", ')
SCRIPTS = {
    "harbour": script_ranked_outputs('{"note": "Grey boats lean on the quay"}'),
    "boxes": script_ranked_outputs('{"n": 250}', '{"n": 25}'),
    "loop": script_ranked_outputs(LOOP),
}


@pytest.fixture(scope="module")
def backend():
    return ScriptedBackend()


@pytest.fixture(scope="module")
def http(backend):
    backends = {name: create_scripted_backend(ScriptedModel(script)) for name, script in SCRIPTS.items()}
    with run_test_server(create_pipeline(backends | {"scripted": backend})) as http:
        yield http


def parse_result(response, route):
    """Return `(value, interventions, needs_review)` from `response`."""
    assert response.status_code == 200, response.text
    body = response.json()
    if route == CHAT:
        body = body["choices"][0]
        value = json.loads(body["message"]["content"])
    else:
        value = json.loads(body["output"][0]["content"][0]["text"]) if route == "/v1/responses" else body["data"]
    return value, body["interventions"], body.get("needs_review")


@pytest.mark.parametrize("route", ROUTES)
def test_conflict_error_has_pointer_keyword_and_text(http, route):
    response = http.post(route, json=build_request_body(route, BOXES, "Send 250 boxes.", model="boxes"))
    error = assert_error(response, 422, "value_conflict")
    assert (error["pointer"], error["keyword"], error["text"]) == ("/n", "maximum", "250")


def test_conflicting_value_is_never_streamed(http):
    response = http.post(CHAT, json=build_request_body(CHAT, BOXES, "Send 250 boxes.", model="boxes", stream=True))
    assert "value_conflict" in response.text
    assert '"content":"2' not in response.text.replace(" ", "")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("schema", "value", "kind"), [(BOXES_OR_NULL, None, "nulled"), (BOXES, 25, "overridden")])
def test_replaced_value_is_reported(http, route, schema, value, kind):
    response = http.post(
        route, json=build_request_body(route, schema, "Send 250 boxes.", model="boxes", on_conflict="force")
    )
    assert parse_result(response, route) == ({"n": value}, [{"kind": kind, "pointer": "/n", "wanted": "250"}], True)


def test_nulled_value_is_streamed_without_confidence(http):
    body = build_request_body(CHAT, BOXES_OR_NULL, "Send 250 boxes.", model="boxes", stream=True, confidence=True)
    response = http.post(CHAT, json=body)
    assert json.loads("".join(get_content_deltas(response))) == {"n": None}
    assert '"kind": "nulled"' in json.dumps(parse_sse_events(response))
    assert '"confidence": {}' in json.dumps(parse_sse_events(response))


@pytest.mark.parametrize("route", ROUTES)
def test_repetition_loop_returns_output_limit_error(http, route):
    response = http.post(route, json=build_request_body(route, TAGS, model="loop", max_tokens=200))
    assert "repetition loop" in assert_error(response, 422, "output_limit")["message"]


def test_repetition_loop_is_retried_at_higher_temperature(http, backend):
    backend.set_outputs(ScriptedOutput(LOOP[:600], finish_reason="length"), '{"tags": ["oak", "ash"]}')
    body = http.post("/v1/generate", json={"schema": TAGS, "input": "Two trees.", "model": "scripted"}).json()
    first, second = backend.requests[-2:]
    assert (body["data"], body["attempts"], body["interventions"]) == ({"tags": ["oak", "ash"]}, 2, [])
    assert (second.messages, first.sampling.temperature, second.sampling.temperature) == (first.messages, 0, 0.7)


def test_repetition_in_input_is_not_a_loop(http, backend):
    backend.set_outputs(ScriptedOutput(LOOP[:600], finish_reason="length"), '{"tags": ["oak"]}')
    response = http.post("/v1/generate", json={"schema": TAGS, "input": "oak\n" * 200, "model": "scripted"})
    assert "allow more tokens" in assert_error(response, 422, "output_limit")["message"]


@pytest.mark.parametrize(
    ("corrected", "options", "expected"),
    [
        ('{"total": 350}', {}, "value_conflict"),
        ('{"total": -530}', {}, "value_conflict"),
        ('{"total": 350}', {"on_conflict": "force"}, ["overridden"]),
        ('{"total": null}', {}, ["nulled"]),
        ('{"total": 200}', {}, []),
    ],
)
def test_retry_cannot_replace_copied_value_with_ungrounded_value(http, backend, corrected, options, expected):
    backend.set_outputs(corrected)
    body = {
        "schema": compile_object(total={"type": ["number", "null"]}).schema,
        "input": "Parts 150, labour 200. Total due: 530.00",
        "rejected": [{"text": '{"total": 530.0}', "problems": ["the lines add up to 350"]}],
    }
    result = http.post("/v1/generate", json=body | options | {"model": "scripted"}).json()
    assert (
        result["error"]["code"] if "error" in result else [entry["kind"] for entry in result["interventions"]]
    ) == expected


@pytest.mark.parametrize("route", ROUTES)
def test_truncation_at_token_limit_is_reported(http, route):
    body = build_request_body(
        route, NOTE_SCHEMA, "Describe a harbour in 300 words.", model="harbour", max_tokens=16, on_limit="close"
    )
    expected_interventions = [{"kind": "shortened", "pointer": "/note"}]
    assert parse_result(http.post(route, json=body), route) == ({"note": "Grey"}, expected_interventions, True)


@pytest.mark.parametrize(
    ("field", "text", "constrained", "unconstrained", "expected"),
    [
        ({"type": "integer"}, "It took 11.5 hours.", "11", "11.5", "value_conflict"),
        ({"type": "number", "minimum": 0}, "温度为-6.5度", "6.5", "-6.5", "value_conflict"),
        ({"enum": ["S", "L", None]}, "Size XXL", '"L"', '"XXL"', (None, ["nulled"])),
        ({"type": "string", "maxLength": 9}, "Mail jo.li@ex.org", '"li@ex.org"', '"jo.li@ex.org"', "value_conflict"),
        ({"type": "string", "pattern": "^[A-Za-z]+$"}, "Ms Núñez", '"Nu"', '"Núñez"', "value_conflict"),
        ({"type": "integer"}, "One tea at 1.50", "1", "1", (1, [])),
    ],
)
def test_suspected_conflict_is_regenerated_without_prompt_constraints(
    field, text, constrained, unconstrained, expected
):
    contract = compile_object(a=field)

    def predict_token(prompt, output):
        original = constrained if contract.outline.encode() in prompt else unconstrained
        return script_ranked_outputs(f'{{"a": {original}}}', f'{{"a": {constrained}}}')(prompt, output)

    with run_test_server(create_pipeline({"model": create_scripted_backend(ScriptedModel(predict_token))})) as http:
        output = http.post("/v1/generate", json={"schema": contract.schema, "input": text}).json()
    kinds = [entry["kind"] for entry in output.get("interventions", ())]
    assert (output["error"]["code"] if "error" in output else (output["data"]["a"], kinds)) == expected


def test_suspected_conflict_is_detected_with_multiple_tools():
    call = '{"calls": [{"name": "pay", "arguments": {"n": %d}}]}'
    tools = [
        build_function_tool("pay", compile_object(n={"type": "number", "maximum": 100}).schema),
        build_function_tool("note", NOTE_SCHEMA),
    ]

    def predict_token(prompt, output):
        return script_ranked_outputs(call % (100 if b"100" in prompt else 250), call % 100)(prompt, output)

    with run_test_server(create_pipeline({"model": create_scripted_backend(ScriptedModel(predict_token))})) as http:
        output = http.post(
            "/v1/chat/completions", json=build_chat_body("Pay 250", tools=tools, tool_choice="required")
        ).json()
    assert output["error"]["code"] == "value_conflict"
