"""Request parsing and response serialization shared by all routes."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing, suppress
from typing import Any

import fastapi
from fastapi import Response
from fastapi.routing import APIRoute
from pydantic_core import from_json, to_json, to_jsonable_python
from starlette.types import Receive, Scope, Send

from grammars import lossless_json
from serving.api.bodies import format_error_for_path
from serving.errors import InvalidRequest, ServingError
from serving.pipeline.contracts.schema_cache import TenantSchemaCache
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.request import RequestContext
from serving.types.error_codes import get_status_and_code

logger = logging.getLogger(__name__)

_ERROR_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    504: {"x-should-retry": "false"},  # otherwise OpenAI's SDK retries twice, each time until the deadline
}


def get_pipeline(request: fastapi.Request) -> Pipeline:
    pipeline: Pipeline = request.app.state.pipeline
    return pipeline


def get_request_context(request: fastapi.Request) -> RequestContext:
    context: RequestContext = request.scope["caller"]
    return context


def get_tenant_contracts(request: fastapi.Request) -> TenantSchemaCache:
    return TenantSchemaCache(get_pipeline(request).contracts, get_request_context(request).tenant)


def build_json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(_encode_json(content), status, headers, "application/json")


def _encode_json(content: Any) -> bytes:
    """Serialize `content` as JSON. A `bytes` value is already serialized, and is returned unchanged."""
    return content if isinstance(content, bytes) else to_json(content)


def dump_lossless_json(body: dict[str, Any]) -> bytes:
    """Serialize `body` without rounding high-precision numbers, which Pydantic's serializer would do."""
    return lossless_json.dumps(body, separators=(",", ":"), default=to_jsonable_python).encode()


def build_error_response(error: ServingError, path: str) -> Response:
    status, _ = get_status_and_code(error)
    return build_json_response(format_error_for_path(path, error), status, _ERROR_HEADERS.get(status))


def to_serving_error(error: Exception, request_id: str) -> ServingError:
    """Return `error` if it is a `ServingError`. Otherwise log it, and expose only `request_id` to the client."""
    if isinstance(error, ServingError):
        return error
    logger.error("request %s failed", request_id, exc_info=error)
    return ServingError(f"internal error: see the server log for request {request_id}")


def parse_strict_json(text: str | bytes) -> Any:
    """Parse untrusted JSON `text`, preserving the precision of its numbers."""
    # Reject what `json` accepts but later stages cannot handle: NaN, lone surrogates and deep nesting.
    from_json(text, allow_inf_nan=False)
    return lossless_json.loads(text)


class StrictJSONRoute(APIRoute):
    def get_route_handler(self) -> Callable[[fastapi.Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle_request(request: fastapi.Request) -> Response:
            try:
                request._json = parse_strict_json((await request.body()).removeprefix(b"\xef\xbb\xbf"))
            except ValueError as error:
                raise InvalidRequest(f"the body is not valid JSON: {error}") from error
            return await handler(request)

        return handle_request if self.body_field else handler


def encode_sse_event(data: Any, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + _encode_json(data) + b"\n\n"


class SSEResponse(Response):
    """Server-sent events. The status line is delayed until the first event, so an early error sets the status."""

    content_type = b"text/event-stream; charset=utf-8"

    def __init__(self, events: AsyncGenerator[bytes, None], on_error: Callable[[ServingError], bytes]) -> None:
        self._events = events
        self._on_error = on_error
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", self.content_type), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        async with aclosing(self._events) as events:
            first_chunk, last_chunk = await anext(events), b""
            timeout_seconds = get_pipeline(fastapi.Request(scope)).config.router.deadline_seconds
            deadline = asyncio.get_running_loop().time() + timeout_seconds

            async def write_chunk(chunk: bytes, more_body: bool = True) -> None:
                async with asyncio.timeout_at(deadline):  # `send` blocks only on backpressure from the client
                    await send({"type": "http.response.body", "body": chunk, "more_body": more_body})

            await send({"type": "http.response.start", "status": 200, "headers": headers})
            try:
                await write_chunk(first_chunk)
                async for chunk in events:
                    await write_chunk(chunk)
            except TimeoutError:
                with suppress(ServingError):
                    await anext(events, None)  # lets the pipeline hit its own deadline and record it as the cause
                return
            except Exception as error:
                last_chunk = self._on_error(to_serving_error(error, scope["caller"].request_id))
        with suppress(TimeoutError):
            await write_chunk(last_chunk, more_body=False)


class NDJSONResponse(SSEResponse):
    content_type = b"application/x-ndjson"
