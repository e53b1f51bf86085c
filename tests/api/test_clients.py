"""The Python clients. Each call must behave identically over HTTP and in process."""

import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import BaseModel, field_validator

import serving
from serving.client.blocking import BlockingClient
from serving.client.local import LocalSession
from serving.errors import (
    BackendUnavailable,
    ContextLengthExceeded,
    DeadlineExceeded,
    InvalidRequest,
    InvalidSchema,
    NotFound,
    OutputLimit,
    ValidationFailed,
)
from tests.api.support import HANG, NOTE_SCHEMA, ScriptedBackend, ScriptedOutput, create_pipeline, wait_until


class UppercaseNote(BaseModel):
    note: str

    @field_validator("note")
    @classmethod
    def check_uppercase(cls, note):
        if not note.isupper():
            raise ValueError("use capitals")
        return note


@pytest.fixture(params=["remote", "local"])
def client(request, http, backend):
    if request.param == "remote":
        client = serving.Client(f"{http.base_url}/v1/")
    else:
        client = BlockingClient(LocalSession(create_pipeline({"m": backend}, tasks={"note": {"schema": NOTE_SCHEMA}})))
    with client:
        yield client


def test_generate_accepts_model_type_schema_or_task(client, backend):
    backend.set_outputs('{"note": "HI"}', '{"note": "a"}', '{"note": "b"}', "[1, 2]")
    assert client.generate(UppercaseNote, "Hello") == UppercaseNote(note="HI")
    assert client.generate(NOTE_SCHEMA, "Hello") == {"note": "a"}
    assert client.generate("note", "Hello") == {"note": "b"}
    assert client.generate(tuple[int, int], "Hello", seed=3) == (1, 2)
    assert backend.requests[-1].sampling.seed == 3


def test_validator_error_is_sent_as_retry_feedback(client, backend):
    backend.set_outputs('{"note": "hi"}', '{"note": "HI"}')
    reply = client.reply(UppercaseNote, "Hello")
    assert (reply.data, reply.attempts) == (UppercaseNote(note="HI"), 2)
    *_, rejected_output, feedback = backend.requests[1].messages
    assert rejected_output.content == '{"note": "hi"}'
    assert "use capitals" in feedback.content
    assert backend.requests[1].input_text == "Hello"


def test_feedback_overflowing_context_raises_validation_failed(client, backend):
    backend.set_outputs('{"note": "hi"}', [ContextLengthExceeded("too long")])
    with pytest.raises(ValidationFailed, match=r"after 1 attempt: .*use capitals"):
        client.generate(UppercaseNote, "Hello")


def test_errors_preserve_class_and_details(client, backend):
    with pytest.raises(ValidationFailed) as failed:
        client.generate(UppercaseNote, "Hello", retries=1)
    assert [attempt.text for attempt in failed.value.attempts] == ['{"note": "hello"}'] * 2
    backend.set_outputs(ScriptedOutput('{"no', finish_reason="length"))
    with pytest.raises(OutputLimit) as limit:
        client.generate(NOTE_SCHEMA, "Hello")
    assert limit.value.text == '{"no'
    with pytest.raises(InvalidSchema) as invalid:
        client.generate({"$ref": "#/nowhere"}, "Hello")
    assert invalid.value.keyword == "$ref"
    with pytest.raises(NotFound):
        client.generate(NOTE_SCHEMA, "Hello", model="other")
    with pytest.raises(InvalidRequest, match="temprature"):
        client.generate(NOTE_SCHEMA, "Hello", temprature=1)


def test_stream_yields_partials_then_reply(client, backend):
    backend.set_outputs(['{"note": "A\u2028', 'B"}'])
    first, *_, last_item = client.stream(UppercaseNote, "Hello")
    assert first == serving.Partial(data={"note": "A\u2028"})
    assert isinstance(last_item, serving.Reply)
    assert last_item.data == UppercaseNote(note="A\u2028B")


def test_closing_stream_cancels_generation(client, backend):
    backend.set_outputs(['{"note": "A', HANG])
    for _ in client.stream(NOTE_SCHEMA, "Hello"):
        assert backend.active == 1
        break
    wait_until(lambda: backend.active == 0)


def test_batch_returns_reply_or_error_per_input(client, backend):
    backend.set_outputs('{"note": "quiet"}', ScriptedOutput("{", finish_reason="length"), '{"note": "LOUD"}')
    outcomes = client.batch(UppercaseNote, ["Hello"] * 300)
    assert sum(isinstance(outcome, OutputLimit) for outcome in outcomes) == 1
    assert sum(getattr(outcome, "data", None) == UppercaseNote(note="LOUD") for outcome in outcomes) == 299


@pytest.mark.anyio
async def test_async_client_generates_and_streams(http, backend):
    backend.set_outputs('{"note": "HI"}')
    async with serving.AsyncClient(str(http.base_url)) as client:
        assert await client.generate(UppercaseNote, "Hello") == UppercaseNote(note="HI")
        assert [update async for update in client.stream(UppercaseNote, "Hello")][-1].data == UppercaseNote(note="HI")


@pytest.mark.anyio
async def test_async_client_runs_concurrent_requests(http, backend):
    backend.set_outputs([HANG])
    async with serving.AsyncClient(str(http.base_url)) as client:
        calls = asyncio.gather(*(client.generate(NOTE_SCHEMA, "Hello") for _ in range(150)), return_exceptions=True)
        await asyncio.to_thread(wait_until, lambda: backend.active == 150)
        calls.cancel()
        await asyncio.wait([calls])
    await asyncio.to_thread(wait_until, lambda: backend.active == 0)


def test_batch_above_body_limit_is_split(client):
    assert [reply.data for reply in client.batch(NOTE_SCHEMA, ["x" * 2**20] * 9)] == [{"note": "hello"}] * 9


def test_unreachable_server_raises_backend_unavailable():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(BackendUnavailable, match="cannot reach"):
            serving.Client(f"http://127.0.0.1:{unused_socket.getsockname()[1]}").generate(NOTE_SCHEMA, "Hello")


@pytest.mark.slow
def test_async_client_works_across_event_loops_without_close(http, caplog):
    async def generate_once():
        return await serving.AsyncClient(str(http.base_url)).generate(NOTE_SCHEMA, "Hello")

    client = serving.AsyncClient(str(http.base_url))
    values = [asyncio.run(client.generate(NOTE_SCHEMA, "Hello")), asyncio.run(client.generate(NOTE_SCHEMA, "Hello"))]
    assert [*values, asyncio.run(generate_once())] == [{"note": "hello"}] * 3
    del client
    gc.collect()
    assert "Unclosed" not in caplog.text


def test_timeout_raises_deadline_exceeded(http, backend):
    backend.set_outputs([HANG], ['{"note": "A', HANG])
    with serving.Client(str(http.base_url), timeout=0.5) as client:
        with pytest.raises(DeadlineExceeded):
            client.generate(NOTE_SCHEMA, "Hello")
        with pytest.raises(DeadlineExceeded):
            list(client.stream(NOTE_SCHEMA, "Hello"))


def test_proxy_environment_variable_is_used(http, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", str(http.base_url))
        monkeypatch.setenv("no_proxy", "elsewhere")
        with serving.Client(f"http://127.0.0.1:{unused_socket.getsockname()[1]}") as client:
            assert client.generate(NOTE_SCHEMA, "Hello") == {"note": "hello"}


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_connect_request_omits_api_key(monkeypatch, scheme):
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        socket.socket() as unused_socket,
        ThreadPoolExecutor() as executor,
    ):
        unused_socket.bind(("127.0.0.1", 0))
        proxy.settimeout(10)
        monkeypatch.setenv("https_proxy", f"{scheme}127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "elsewhere")
        with serving.Client(
            f"https://127.0.0.1:{unused_socket.getsockname()[1]}", api_key="secret", timeout=10
        ) as client:
            future = executor.submit(client.generate, NOTE_SCHEMA, "Hello")
            with proxy.accept()[0] as connection:
                head = connection.recv(2**16)
                connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
            assert isinstance(future.exception(), BackendUnavailable)
    assert head.startswith(b"CONNECT ") and head.endswith(b"\r\n\r\n")
    assert b"secret" not in head


def test_url_password_is_redacted_from_errors():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        client = serving.Client(f"http://me:secret@127.0.0.1:{unused_socket.getsockname()[1]}", api_key="key")
        with pytest.raises(BackendUnavailable, match="cannot reach") as connection_error:
            client.generate(NOTE_SCHEMA, "Hello")
    assert "secret" not in str(connection_error.value)


def test_closed_client_raises_runtime_error():
    client = BlockingClient(LocalSession(create_pipeline({"m": ScriptedBackend()})))
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.generate(NOTE_SCHEMA, "Hello")
