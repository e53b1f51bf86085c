import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from serving.api.access import AccessControl
from tests.api.support import (
    NOTE_SCHEMA,
    ScriptedBackend,
    assert_error,
    build_chat_body,
    build_function_tool,
    create_pipeline,
    run_test_server,
    wait_until,
)

BASE_BODY = {"schema": NOTE_SCHEMA, "input": "Hello"}


def test_api_keys_authenticate_and_identify_tenants():
    backend = ScriptedBackend('{"note": "hi"}')
    with run_test_server(create_pipeline({"m": backend}), AccessControl(["first", "second"], local=False)) as http:
        for header in ({}, {"authorization": "Bearer firs"}, {"authorization": "Basic first"}):
            assert_error(http.post("/v1/generate", json=BASE_BODY, headers=header), 401, "invalid_api_key")
        assert_error(http.get("/v1/models"), 401, "invalid_api_key")
        assert http.get("/healthz").status_code == http.get("/readyz").status_code == 200
        for key in ("first", "second"):
            headers = {"authorization": f"Bearer {key}", "host": "llm.example.com"}
            http.post("/v1/generate", json=BASE_BODY, headers=headers).raise_for_status()
            batch_body = {"schema": NOTE_SCHEMA, "inputs": ["a"]}
            http.post("/v1/generate/batch", json=batch_body, headers=headers).raise_for_status()
            http.post("/v1/chat/completions", json=build_chat_body(), headers=headers).raise_for_status()
            http.post("/v1/responses", json={"input": "Hi"}, headers=headers).raise_for_status()
    assert [request.tenant for request in backend.requests] == ["key-1"] * 4 + ["key-2"] * 4


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "other.example", "origin": "http://other.example"},
        {"host": "localhost.other.example"},
    ],
    ids=str,
)
def test_cross_origin_request_is_rejected(http, backend, headers):
    assert_error(http.post("/v1/generate", json=BASE_BODY, headers=headers), 403, "forbidden")
    assert not backend.requests


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1", "[::1]:8000"])
def test_same_origin_request_is_accepted(http, host):
    http.post("/v1/generate", json=BASE_BODY, headers={"host": host, "origin": f"http://{host}"}).raise_for_status()


@pytest.mark.parametrize("headers", [{}, {"content-type": "text/plain"}])
def test_post_requires_json_content_type(http, headers):
    assert_error(http.post("/v1/generate", content=b"{}", headers=headers), 415, "unsupported_media_type")


def test_request_id_is_echoed_only_if_valid(http):
    assert http.get("/healthz", headers={"x-request-id": "job-7"}).headers["x-request-id"] == "job-7"
    assert http.get("/healthz", headers={"x-request-id": "a b"}).headers["x-request-id"].isalnum()


def test_limit_error_names_the_exceeded_limit():
    limits = {"body_bytes": 2000, "schema_bytes": 300, "upload_seconds": 0.2}
    with run_test_server(create_pipeline({"m": ScriptedBackend()}, limits=limits)) as http:
        content_length_response = http.post("/v1/generate", json=BASE_BODY | {"input": "x" * 2000})
        headers = {"content-type": "application/json"}
        chunked = http.post("/v1/generate", content=iter([b" " * 1500] * 2), headers=headers)
        for response in (content_length_response, chunked):
            assert "body_bytes" in assert_error(response, 413, "too_large")["message"]
        schema = http.post("/v1/generate", json=BASE_BODY | {"schema": {"description": "x" * 300}})
        body = build_chat_body(tools=[build_function_tool(name, NOTE_SCHEMA) for name in "abc"])
        tools = http.post("/v1/chat/completions", json=body)
        for response in (schema, tools):
            assert "schema_bytes" in assert_error(response, 413, "too_large")["message"]
        with socket.create_connection((http.base_url.host, http.base_url.port), timeout=30) as connection:
            connection.sendall(
                b"POST /v1/generate HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
            )
            assert connection.recv(12) == b"HTTP/1.1 400"


def test_body_value_count_ignores_string_contents():
    with run_test_server(create_pipeline({"m": ScriptedBackend('{"note": "hi"}')}, limits={"body_values": 20})) as http:
        http.post("/v1/generate", json=BASE_BODY | {"input": '\\",[{' * 100}).raise_for_status()
        response = http.post("/v1/generate/batch", json={"schema": {}, "inputs": ["\\"] * 20})
        assert "body_values" in assert_error(response, 413, "too_large")["message"]


def test_expensive_schema_is_rejected_and_server_recovers():
    limits = {"compile_seconds": 0.3, "compile_megabytes": 100, "verbatim_bytes": 5}
    ranges = [{"type": "number", "minimum": n * 1.37, "maximum": n * 911.77 + 9, "multipleOf": 7} for n in range(9000)]
    with run_test_server(create_pipeline({"m": ScriptedBackend('{"note": "hi"}')}, limits=limits)) as http:
        response = http.post("/v1/chat/completions", json=build_chat_body(guided_json={"prefixItems": ranges}))
        assert "limits.compile_seconds" in assert_error(response, 400, "unsupported_schema")["message"]
        verbatim = BASE_BODY | {"schema": {"type": "string", "x-verbatim": True}, "input": "你好"}
        assert "verbatim_bytes" in assert_error(http.post("/v1/generate", json=verbatim), 413, "too_large")["message"]
        http.post("/v1/generate", json=BASE_BODY).raise_for_status()


def test_killed_compile_worker_is_replaced():
    existing_children = set(psutil.Process().children())
    with run_test_server(create_pipeline({"m": ScriptedBackend('{"note": "hi"}')})) as http:
        http.post("/v1/generate", json=BASE_BODY | {"schema": {"anyOf": [NOTE_SCHEMA]}}).raise_for_status()
        [worker] = set(psutil.Process().children()) - existing_children
        worker.kill()
        http.post("/v1/generate", json=BASE_BODY | {"schema": {"allOf": [NOTE_SCHEMA]}}).raise_for_status()
    assert set(psutil.Process().children()) <= existing_children


def test_slow_compile_does_not_block_other_requests(http, monkeypatch):
    from serving.pipeline.contracts import schema_cache

    compile_started, release, compiled = threading.Event(), threading.Event(), schema_cache.compile_eagerly

    def compile_after_event(source, *args):
        if source.get("title") == "costly":
            compile_started.set()
            release.wait(60)
        return compiled(source, *args)

    monkeypatch.setattr(schema_cache, "compile_eagerly", compile_after_event)
    with ThreadPoolExecutor() as executor:
        body = BASE_BODY | {"schema": NOTE_SCHEMA | {"title": "costly"}}
        slow_request = executor.submit(http.post, "/v1/generate", json=body)
        wait_until(compile_started.is_set)
        http.get("/readyz").raise_for_status()
        http.post("/v1/generate", json=BASE_BODY | {"schema": NOTE_SCHEMA | {"title": "cheap"}}).raise_for_status()
        assert not slow_request.done()
        release.set()
        slow_request.result().raise_for_status()
