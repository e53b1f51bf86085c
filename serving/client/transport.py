"""JSON over HTTP to a strictserve server, with error responses converted to `ServingError`s."""

import asyncio
import io
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from grammars import lossless_json
from serving.backends.sse import SseParser
from serving.backoff import retry_on_overload
from serving.client.session import DEFAULT_URL
from serving.errors import BackendUnavailable, ConfigError, DeadlineExceeded, Overloaded, ServingError
from serving.types.error_codes import parse_error_body

_CONNECT_TIMEOUT_SECONDS = 10
_MAX_OVERLOAD_RETRIES = 2


class Transport:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        base_url = _parse_base_url(url)
        host = base_url.netloc.rpartition("@")[2]
        self._base_url = base_url.geturl()
        self._safe_url = base_url._replace(netloc=host).geturl()  # without credentials, for error messages
        self._timeout = timeout
        self._proxy = _get_proxy_url(base_url.scheme, host)
        self._headers = {"content-type": "application/json"}
        if key := api_key or os.environ.get("STRICTSERVE_API_KEY", "").split(",")[0].strip():
            # Credentials in the URL are for a reverse proxy, and occupy the Authorization header.
            self._headers |= {"x-api-key": key} if base_url.username else {"authorization": f"Bearer {key}"}
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None, None]]] = {}

    async def request_json(self, path: str, body: object = None) -> Any:
        async with self._open_response(path, body) as response:
            return lossless_json.loads(await response.read())

    async def stream_events(self, path: str, body: object) -> AsyncGenerator[tuple[str, Any], None]:
        """Yield `(name, data)` for each server-sent event."""
        parser = SseParser(self._safe_url, max_event_bytes=sys.maxsize)  # a result's size is unbounded
        async with self._open_response(path, body) as response:
            async for chunk in response.content.iter_any():
                for name, data in parser.parse_events(chunk):
                    yield name, lossless_json.loads(data)

    async def aclose(self) -> None:
        if entry := self._sessions.pop(asyncio.get_running_loop(), None):
            await entry[1].aclose()

    @asynccontextmanager
    async def _open_response(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            send = partial(self._send_request, path, body)
            async with await retry_on_overload(send, _MAX_OVERLOAD_RETRIES, initial_delay_seconds=1.5) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
                raise DeadlineExceeded(f"{self._safe_url} did not respond within timeout={self._timeout}") from error
            raise BackendUnavailable(f"cannot reach {self._safe_url}: {type(error).__name__}: {error}") from error

    async def _send_request(self, path: str, body: object) -> aiohttp.ClientResponse:
        method, data = ("GET", None) if body is None else ("POST", io.BytesIO(encode_json(body)))
        session = await self._get_session()
        async with asyncio.timeout(self._timeout):  # the session's timeout does not cover sending
            # Passed per request: session-level headers are also sent to a proxy, exposing the API key in plaintext.
            response = await session.request(
                method, self._base_url + path, data=data, headers=self._headers, allow_redirects=False
            )
        if response.status == HTTPStatus.OK:
            return response
        async with response:
            raise self._parse_error(response, await response.read())

    def _parse_error(self, response: aiohttp.ClientResponse, body: bytes) -> ServingError:
        try:
            return parse_error_body(lossless_json.loads(body)["error"])
        except (ValueError, LookupError, TypeError):  # for example, a proxy's HTML error page
            error_class = Overloaded if response.status == HTTPStatus.TOO_MANY_REQUESTS else BackendUnavailable
            return error_class(f"{self._safe_url} returned HTTP {response.status} {response.reason}")

    async def _get_session(self) -> aiohttp.ClientSession:
        """Return the running loop's session. Connections are bound to a loop, which a client may predate or outlive."""
        if (loop := asyncio.get_running_loop()) not in self._sessions:
            self._sessions = {other: entry for other, entry in self._sessions.items() if not other.is_closed()}
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),  # the server's queue limits concurrency
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=self._timeout),
                proxy=self._proxy,
            )
            self._sessions[loop] = session, (closer := _close_on_exit(session))
            await anext(closer)
        return self._sessions[loop][0]


async def _close_on_exit(session: aiohttp.ClientSession) -> AsyncGenerator[None, None]:
    """Close `session` when the loop finalizes this generator (on collection or shutdown), so `aclose` is optional."""
    async with session:
        yield


def encode_json(body: object) -> bytes:
    """Serialize `body` losslessly, unlike aiohttp. A lone surrogate is escaped, so that the server reports it."""
    return lossless_json.dumps(body).encode(errors="backslashreplace")


def _get_proxy_url(scheme: str, host: str) -> str | None:
    proxy = None if proxy_bypass(host) else getproxies().get(scheme) or getproxies().get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _parse_base_url(url: str) -> SplitResult:
    with suppress(ValueError):
        base_url = urlsplit(url.rstrip("/").removesuffix("/v1"))
        if base_url.scheme in ("http", "https") and base_url.hostname and base_url.port != 0:
            return base_url
    raise ConfigError(f"invalid server URL {url!r}: expected a URL such as {DEFAULT_URL}")
