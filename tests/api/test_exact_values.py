"""Numbers keep their precision in every input and output format."""

import copy
import json
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, NaiveDatetime
from typer.testing import CliRunner

import grammars
import serving
from grammars import lossless_json
from serving.api.http import parse_strict_json
from serving.cli import app
from serving.client.blocking import BlockingClient
from serving.client.local import LocalSession
from serving.config.schemas import load_schema
from serving.errors import InvalidRequest
from serving.offline.batch.formats import CsvFormat, JsonLinesFormat
from serving.offline.batch.inputs import Row
from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    ScriptedOutput,
    build_chat_body,
    build_function_tool,
    create_pipeline,
)

DIGITS = "12345678901234567.89"
SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}}}
VALUE = f'{{"total": {DIGITS}}}'
BASE_BODY = {"schema": SCHEMA, "input": "hi"}
LONG_NUMBER = "0.12345678901234567890123"


class Bill(BaseModel):
    total: Decimal = Field(max_digits=20, decimal_places=2)
    counts: dict[int, int] = {}
    paid: NaiveDatetime | None = None


def test_lossless_json_wraps_only_numbers_that_float_would_round():
    text = '[0.1, 1.50, 1e3, 0.10000000000000000001, -1.23456789012345678901e-7, "1.00000000000000000001"]'
    value = lossless_json.loads(text)
    assert value == json.loads(text)
    assert [type(item) for item in value[:3]] == [float] * 3
    assert lossless_json.dumps(copy.deepcopy(value)) == text.replace("1.50, 1e3", "1.5, 1000.0")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/generate", BASE_BODY),
        ("/v1/generate", BASE_BODY | {"stream": True}),
        ("/v1/generate/batch", {"schema": SCHEMA, "inputs": ["hi"]}),
    ],
)
def test_response_data_preserves_precision(http, backend, path, body):
    backend.set_outputs(VALUE)
    assert f'"data":{{"total":{DIGITS}}}' in http.post(path, json=body).text


@pytest.mark.parametrize(
    ("format", "text"), [("yaml", f"total: {DIGITS}\n"), ("xml", f"<data><total>{DIGITS}</total></data>")]
)
def test_yaml_and_xml_preserve_precision(http, backend, format, text):
    backend.set_outputs(VALUE)
    assert http.post("/v1/generate", json=BASE_BODY | {"format": format}).json()["text"] == text


def test_tool_call_arguments_preserve_precision(http, backend):
    backend.set_outputs(f'{{"calls": [{{"name": "pay", "arguments": {VALUE}}}]}}')
    reply = http.post("/v1/chat/completions", json=build_chat_body(tools=[build_function_tool("pay", SCHEMA)])).json()
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] == VALUE


def test_clients_and_batch_files_preserve_precision(http, backend):
    backend.set_outputs(VALUE)
    local = BlockingClient(LocalSession(create_pipeline({"m": ScriptedBackend(VALUE)})))
    for client in (serving.Client(str(http.base_url)), local):
        with client:
            assert client.generate(Bill, "hi").total == Decimal(DIGITS)
            [reply] = client.batch(SCHEMA, ["hi"])
        assert str(reply.data["total"]) == DIGITS
        row = Row(lossless_json.loads(VALUE), raw_json=VALUE)
        assert JsonLinesFormat(["total"]).format_row(row, reply).count(DIGITS) == 2
        assert CsvFormat(["total"], SCHEMA, ",").format_row(row, reply).startswith(f'"{DIGITS}","{DIGITS}"')


def test_extract_command_preserves_precision(monkeypatch, tmp_path):
    pipeline = create_pipeline({"m": ScriptedBackend(VALUE)})
    monkeypatch.setattr("serving.pipeline.pipeline.Pipeline", lambda _: pipeline)
    (tmp_path / "bill.json").write_text(json.dumps(SCHEMA))
    result = CliRunner().invoke(app, ["extract", "--schema", str(tmp_path / "bill.json"), "hi"])
    assert result.stdout == f'{{\n  "total": {DIGITS}\n}}\n'


def test_python_type_has_same_schema_over_http(http, backend):
    backend.set_outputs('{"total": 1.5, "counts": {"1": 2}, "paid": "2024-05-01T10:00:00"}')
    with serving.Client(str(http.base_url)) as client:
        assert client.generate(Bill, "hi").counts == {1: 2}
    assert backend.requests[0].contract.schema == grammars.compile(Bill).schema != Bill.model_json_schema()


@pytest.mark.parametrize("local", [True, False])
def test_client_input_preserves_precision(http, backend, local):
    session = LocalSession(create_pipeline({"m": backend})) if local else None
    with BlockingClient(session) if local else serving.Client(str(http.base_url)) as client:
        client.generate(NOTE_SCHEMA, {"total": Decimal(DIGITS), "on": date(2026, 1, 14), "size": float("nan")})
        with pytest.raises(InvalidRequest, match="infinity"):
            client.generate(NOTE_SCHEMA, {"total": float("inf")})
    assert backend.requests[0].messages[-1].content == f'{{"total": {DIGITS}, "on": "2026-01-14", "size": null}}'
    assert backend.requests[0].input_text.startswith(DIGITS)


def test_schema_file_preserves_precision(tmp_path):
    (tmp_path / "s.json").write_text(f'{{"enum": [{DIGITS}]}}')
    assert str(load_schema("s.json", tmp_path)["enum"][0]) == DIGITS


def test_body_parser_preserves_precision():
    assert str(parse_strict_json(f'{{"rate": [{LONG_NUMBER}, {10**30}]}}')["rate"]) == f"[{LONG_NUMBER}, {10**30}]"


@pytest.mark.parametrize("text", ["NaN", '"\\ud800"', "[" * 500 + "]" * 500, "1" * 5000])
def test_body_parser_rejects_nan_surrogates_and_oversized_values(text):
    with pytest.raises(ValueError, match="line 1"):
        parse_strict_json(text)


RATE_SCHEMA = {"type": "object", "properties": {"rate": {"type": "number"}}}
TOOL_USE_BLOCK = {"type": "tool_use", "id": "a", "name": "set", "input": {"rate": "LONG"}}
TOOL_AND_CALL_BY_ROUTE = {
    "/v1/messages": ({"name": "set", "input_schema": RATE_SCHEMA}, {"content": [TOOL_USE_BLOCK]}),
    "/api/chat": (
        build_function_tool("set", RATE_SCHEMA),
        {"tool_calls": [{"function": {"name": "set", "arguments": TOOL_USE_BLOCK["input"]}}]},
    ),
}


@pytest.mark.parametrize("route", TOOL_AND_CALL_BY_ROUTE)
def test_tool_arguments_preserve_precision_in_request_and_response(http, backend, route):
    tool, call = TOOL_AND_CALL_BY_ROUTE[route]
    calls_json = f'{{"calls": [{{"name": "set", "arguments": {{"rate": {LONG_NUMBER}}}}}]}}'
    backend.set_outputs(ScriptedOutput(calls_json, constrained=False))
    body = {"tools": [tool], "messages": [{"role": "assistant"} | call, {"role": "user", "content": "Again."}]}
    content = json.dumps(body).replace('"LONG"', LONG_NUMBER)
    response = http.post(route, content=content, headers={"content-type": "application/json"})
    assert f'"rate":{LONG_NUMBER}' in response.text
    assert backend.requests[0].messages[-2].content == calls_json


def test_schema_string_preserves_precision(http, backend):
    backend.set_outputs(LONG_NUMBER)
    body = build_chat_body(guided_json=f'{{"enum": [{LONG_NUMBER}]}}')
    assert LONG_NUMBER in http.post("/v1/chat/completions", json=body).text
    assert backend.requests[0].contract.admits(LONG_NUMBER)
    assert not backend.requests[0].contract.admits(str(float(LONG_NUMBER)))
