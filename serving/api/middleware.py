"""ASGI middleware that authorizes a request, reads its body within limits, and cancels it on client disconnect."""

import asyncio
import re
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.api.access import AccessControl
from serving.api.http import build_error_response, to_serving_error
from serving.config import Limits
from serving.decoding.values.scanner import exceeds_value_count
from serving.errors import BackendUnavailable, Cancelled, InvalidRequest, TooLarge
from serving.pipeline.request import RequestContext, generate_request_id

_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")


@dataclass(slots=True)
class DrainState:
    in_flight: int = 0
    draining: bool = False


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, access: AccessControl, limits: Limits, drain_state: DrainState) -> None:
        self._app = app
        self._access = access
        self._limits = limits
        self._drain_state = drain_state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers: dict[bytes, bytes] = dict(scope["headers"])
        id_header = headers.get(b"x-request-id", b"")
        request_id = id_header.decode() if _REQUEST_ID.fullmatch(id_header) else generate_request_id()
        response_started = False

        async def send_with_id(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            tenant = self._access.authorize_request(scope["method"], scope["path"], headers)
            scope["caller"] = RequestContext(request_id, tenant)
            if scope["method"] == "POST":
                await self._handle_post(scope, headers, receive, send_with_id)
            else:
                await self._app(scope, receive, send_with_id)
        except Exception as error:
            serving_error = to_serving_error(error, request_id)
            if not response_started:
                await build_error_response(serving_error, scope["path"])(scope, receive, send_with_id)

    async def _handle_post(self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, send: Send) -> None:
        if self._drain_state.draining:
            raise BackendUnavailable("the server is shutting down")
        self._drain_state.in_flight += 1
        try:
            body = await self._read_body(int(headers.get(b"content-length", 0)), receive)
            await self._run_until_disconnect(scope, body, receive, send)
        finally:
            self._drain_state.in_flight -= 1

    async def _read_body(self, content_length: int, receive: Receive) -> bytes:
        body, more_body = bytearray(), True
        try:
            async with asyncio.timeout(self._limits.upload_seconds):
                while more_body and max(content_length, len(body)) <= self._limits.body_bytes:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise Cancelled("the client disconnected before sending the complete body")
                    body += message.get("body", b"")
                    more_body = message.get("more_body", False)
        except TimeoutError:
            reason = f"the body upload exceeded limits.upload_seconds ({self._limits.upload_seconds:g})"
            raise InvalidRequest(reason) from None
        if max(content_length, len(body)) > self._limits.body_bytes:
            raise TooLarge(f"the body size exceeds limits.body_bytes ({self._limits.body_bytes})")
        # Each JSON value can allocate a Python object and a validation error, hundreds of times its encoded size.
        if exceeds_value_count(body, self._limits.body_values):
            raise TooLarge(f"the body's JSON value count exceeds limits.body_values ({self._limits.body_values})")
        return bytes(body)

    async def _run_until_disconnect(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the application. After the body, the only message that `receive` can return is `http.disconnect`."""

        async def replay_body() -> Message:
            return {"type": "http.request", "body": body}

        async def cancel_on_disconnect(cancel_scope: asyncio.Timeout) -> None:
            await receive()
            cancel_scope.reschedule(0)

        try:
            async with asyncio.timeout(None) as cancel_scope:
                watcher = asyncio.create_task(cancel_on_disconnect(cancel_scope))
                try:
                    await self._app(scope, replay_body, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not cancel_scope.expired():
                raise
