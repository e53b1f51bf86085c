"""A pool of HTTP connections to one server. Transport errors are translated to `ServingError`."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Awaitable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, ValidationError

from serving.backends.wire import ChunkParser, convert_http_error
from serving.config.remote import RemoteConfig
from serving.errors import BackendUnavailable, ConfigError, ContextLengthExceeded, Overloaded
from serving.types.generation import Delta, FinishEvent

_CONNECT_TIMEOUT_SECONDS = 3
# uvicorn, which serves vLLM, closes an idle connection after 5 seconds. Expire it first to avoid writing to it.
_KEEPALIVE_SECONDS = 4

Payload = Mapping[str, Any]
Parsed = TypeVar("Parsed", bound=BaseModel)
T = TypeVar("T")


def _read_api_key(config: RemoteConfig) -> str:
    if config.api_key_env is None:
        return ""
    if key := os.environ.get(config.api_key_env, "").strip():
        return key
    raise ConfigError(f"api_key_env: the environment variable {config.api_key_env} is not set")


class Connection:
    def __init__(self, name: str, config: RemoteConfig, address: str | Path) -> None:
        """`address` is the server's base URL or the path of its Unix socket."""
        self._name = name
        self._config = config
        self._base_url = address if isinstance(address, str) else "http://localhost"
        self._active_stream_count = 0
        self._stall_timeout = StallTimeout(config.stall_seconds)
        headers = {"Authorization": f"Bearer {api_key}"} if (api_key := _read_api_key(config)) else {}
        if config.url:
            headers["Host"] = urlsplit(config.url).netloc  # `address` is an IP, but a proxy routes by hostname
        connector = aiohttp.TCPConnector if isinstance(address, str) else partial(aiohttp.UnixConnector, str(address))
        self._session = aiohttp.ClientSession(
            connector=connector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=headers,
        )

    async def request_json(self, path: str, response_model: type[Parsed], body: Payload | None = None) -> Parsed:
        try:
            return response_model.model_validate_json(await self.request_bytes(path, body))
        except ValidationError:
            raise BackendUnavailable(f"backend {self._name} returned a malformed response for {path}") from None

    async def request_bytes(self, path: str, body: Payload | None = None, *, optional: bool = False) -> bytes:
        """Return the response body. If `optional`, return empty bytes on a 404."""
        with self._translate_errors():
            timeout = asyncio.timeout(self._config.stall_seconds)
            async with timeout, await self._send_request(path, body, optional) as response:
                return await response.read() if response.ok else b""

    @contextmanager
    def acquire_slot(self) -> Iterator[None]:
        if self._active_stream_count >= self._config.slots:
            raise Overloaded(f"backend {self._name} has all {self._config.slots} `slots` in use")
        self._active_stream_count += 1
        try:
            yield
        finally:
            self._active_stream_count -= 1

    async def stream_completion(
        self, path: str, body: Payload, *, constrained: bool, has_slot: bool = False
    ) -> AsyncGenerator[Delta | FinishEvent, None]:
        """Stream a completion. Closing the generator disconnects, which makes the server abort the request."""
        parser = ChunkParser(self._name, body.get("top_logprobs", 0))
        with nullcontext() if has_slot else self.acquire_slot(), self._translate_errors():
            queued = True
            async with await self._stall_timeout.wait_for(self._open_completion(path, body), queued=queued) as response:
                while received := await self._stall_timeout.wait_for(response.content.readany(), queued=queued):
                    if delta := parser.parse_delta(received):
                        queued = False
                        self._stall_timeout.record_progress()
                        yield delta
        yield parser.build_finish_event(constrained)

    async def aclose(self) -> None:
        await self._session.close()

    async def _open_completion(self, path: str, body: Payload) -> aiohttp.ClientResponse:
        try:
            return await self._send_request(path, body)
        except ContextLengthExceeded:
            if "max_tokens" not in body:
                raise
        # Some servers reject a `max_tokens` that exceeds the remaining context, which is then the effective limit.
        return await self._send_request(path, {**body, "max_tokens": None})

    async def _send_request(self, path: str, body: Payload | None, optional: bool = False) -> aiohttp.ClientResponse:
        # Following a redirect would send the user's text to an unconfigured server.
        method = "GET" if body is None else "POST"
        response = await self._session.request(method, self._base_url + path, json=body, allow_redirects=False)
        if response.status == HTTPStatus.OK or (optional and response.status == HTTPStatus.NOT_FOUND):
            return response
        async with response:
            raise convert_http_error(self._name, response.status, _extract_error_message(await response.read()))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        # These messages are returned to clients, so they omit the server's address.
        try:
            yield
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise BackendUnavailable(f"backend {self._name} is unreachable ({type(error).__name__})") from error
        except aiohttp.ClientError as error:
            raise BackendUnavailable(f"connection to {self._name} failed ({type(error).__name__})") from error
        except TimeoutError:
            message = f"backend {self._name} sent no data within `stall_seconds` ({self._config.stall_seconds:g})"
            raise BackendUnavailable(message) from None


def _extract_error_message(body: bytes) -> str:
    """Return the `error.message`, `error` or `message` field of `body`; the field differs between servers."""
    try:
        content = json.loads(body)
    except ValueError:
        return body[:200].decode(errors="replace")
    for key in ("error", "message"):
        content = content.get(key, content) if isinstance(content, dict) else content
    return str(content)[:500]


class StallTimeout:
    """Raises `TimeoutError` when a wait on one server makes no progress for `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._last_progress_time = 0.0

    def record_progress(self) -> None:
        self._last_progress_time = self._loop.time()

    async def wait_for(self, awaitable: Awaitable[T], *, queued: bool) -> T:
        """Await `awaitable`. If `queued`, progress on any request to the same server resets the timeout."""
        timer: asyncio.TimerHandle

        def check_timeout() -> None:
            nonlocal timer
            if queued and (deadline := self._last_progress_time + self._timeout_seconds) > self._loop.time():
                timer = self._loop.call_at(deadline, check_timeout)
            else:
                timeout.reschedule(0)

        async with asyncio.timeout(None) as timeout:
            timer = self._loop.call_later(self._timeout_seconds, check_timeout)
            try:
                return await awaitable
            finally:
                timer.cancel()
