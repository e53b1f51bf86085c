"""`/v1/responses`. A response is a list of output items, each streamed as added, delta and done events."""

import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Literal

import fastapi

from grammars.cache import LruCache
from serving.api import http
from serving.api.chat.exchange import PreparedChatRequest
from serving.api.chat.reports import Json, serialize_extensions, serialize_logprobs
from serving.api.chat.tools import Answer, ChatEvent, ToolCall
from serving.api.openai.common import ResponseFormat
from serving.api.openai.responses_body import ID_PREFIXES, ResponsesBody
from serving.errors import InvalidRequest, ServingError, TooLarge
from serving.pipeline.request import Result, generate_request_id
from serving.types.error_codes import build_error_body
from serving.types.generation import Delta, Token

routes = fastapi.APIRouter(route_class=http.StrictJSONRoute)

ItemType = Literal["reasoning", "message", "function_call"]
_TEXT_EVENTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}
_MAX_CACHE_BYTES_PER_TENANT = 16 * 2**20


class MessageCache:
    """An in-memory cache of recent output messages, used to resolve `item_reference` inputs."""

    def __init__(self) -> None:
        self._texts = defaultdict[str, LruCache[str]](partial(LruCache, _MAX_CACHE_BYTES_PER_TENANT))

    def add_message(self, tenant: str, id: str, text: str) -> None:
        self._texts[tenant].put(id, text, len(text.encode()))

    def create_resolver(self, tenant: str, body_bytes: int) -> Callable[[str], str]:
        """Return a lookup function for one request. The messages that it resolves may total at most `body_bytes`."""
        remaining_bytes = body_bytes

        def resolve_reference(id: str) -> str:
            nonlocal remaining_bytes
            if (text := self._texts[tenant].get(id)) is None:
                hint = "send `store: false`, so that the client sends earlier items in full"
                raise InvalidRequest(f"item_reference {id!r} is not in the message cache: {hint}", param="input")
            if (remaining_bytes := remaining_bytes - len(text.encode())) < 0:
                raise TooLarge(f"the total size of the referenced items exceeds limits.body_bytes ({body_bytes})")
            return text

        return resolve_reference


@routes.post("/v1/responses", name="responses")
async def create_response(body: ResponsesBody, request: fastapi.Request) -> fastapi.Response:
    caller = http.get_request_context(request)
    message_cache: MessageCache = request.app.state.message_cache
    max_bytes = http.get_pipeline(request).config.limits.body_bytes
    resolve_reference = message_cache.create_resolver(caller.tenant, max_bytes)
    prepared = await PreparedChatRequest.from_conversation(body.to_conversation(resolve_reference), request)
    envelope = _build_envelope(body, caller.request_id, prepared.model)

    def finalize_response(items: list[_OutputItem], result: Result) -> Json:
        for item in items:
            if item.type == "message" and body.store is not False:
                message_cache.add_message(caller.tenant, item.id, item.text)
        return _build_final_response(envelope, items, result)

    if body.stream:
        encoder = _ResponseEventEncoder(envelope, finalize_response)
        return http.SSEResponse(encoder.encode_all(prepared.stream_events()), encoder.encode_error)
    answer = await prepared.generate_answer()
    items = [_OutputItem("reasoning", answer.result.reasoning)] if answer.result.reasoning else []
    items += [_OutputItem("function_call", call.arguments, call=call) for call in answer.calls]
    if answer.content is not None:
        items.append(_OutputItem("message", answer.content, list(answer.tokens) if body.logprobs else []))
    return http.build_json_response(finalize_response(items, answer.result))


@dataclass(slots=True)
class _OutputItem:
    type: ItemType
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    call: ToolCall | None = None
    id_suffix: str = field(default_factory=generate_request_id)

    @property
    def id(self) -> str:
        return ID_PREFIXES[self.type] + self.id_suffix

    def to_content_part(self) -> Json:
        if self.type == "reasoning":
            return {"type": "reasoning_text", "text": self.text}
        logprobs = serialize_logprobs(self.tokens)
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs}

    def to_json(self, status: str) -> Json:
        item: Json = {"type": self.type, "id": self.id, "status": status}
        if self.call:
            return item | {"call_id": f"call_{self.id_suffix}", "name": self.call.name, "arguments": self.text}
        item["content"] = [] if status == "in_progress" else [self.to_content_part()]
        return item | {"summary": []} if self.type == "reasoning" else item | {"role": "assistant"}


def _build_envelope(body: ResponsesBody, request_id: str, model: str) -> Json:
    return {
        "id": f"resp_{request_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "instructions": body.instructions,
        "metadata": body.metadata or {},
        "max_output_tokens": body.max_tokens,
        "temperature": body.temperature,
        "top_p": body.top_p,
        "text": {"format": _serialize_format(body.text.format)},
        "reasoning": body.reasoning,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "store": False,
    }


def _serialize_format(format: ResponseFormat | None) -> Json:
    """Echo the request's `format`, since LangChain parses a response only if it declares its format."""
    if format is None or format.schema_ is None:
        return {"type": format.type if format else "text"}
    return format.model_dump(by_alias=True) | {"type": "json_schema", "name": format.name or "reply"}


def _get_status(result: Result) -> str:
    return "incomplete" if result.truncated else "completed"


def _build_final_response(envelope: Json, items: list[_OutputItem], result: Result) -> Json:
    usage = result.usage
    return envelope | {
        "status": _get_status(result),
        "completed_at": None if result.truncated else int(time.time()),
        "incomplete_details": {"reason": "max_output_tokens"} if result.truncated else None,
        "output": [item.to_json(_get_status(result) if item is items[-1] else "completed") for item in items],
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
        **serialize_extensions(result),
    }


class _ResponseEventEncoder:
    def __init__(self, envelope: Json, finalize_response: Callable[[list[_OutputItem], Result], Json]) -> None:
        self._envelope = envelope
        self._finalize_response = finalize_response
        self._items: list[_OutputItem] = []  # the last item is in progress
        self._sequence_numbers = count()

    async def encode_all(self, events: AsyncGenerator[ChatEvent, None]) -> AsyncGenerator[bytes, None]:
        preamble = self._encode_event("created", response=self._envelope)
        preamble += self._encode_event("in_progress", response=self._envelope)
        async with aclosing(events):
            async for event in events:
                yield preamble + b"".join(self._encode_chat_event(event))
                preamble = b""

    def encode_error(self, error: ServingError) -> bytes:
        """Encode `error` twice: the SDK raises on an `error` event, and other clients expect `response.failed`."""
        detail = build_error_body(error)["error"]
        failed = self._envelope | {"status": "failed", "error": {"code": "server_error", "message": detail["message"]}}
        flat = detail | {"type": "error", "error": detail, "sequence_number": next(self._sequence_numbers)}
        return http.encode_sse_event(flat, "error") + self._encode_event("failed", response=failed)

    def _encode_chat_event(self, event: ChatEvent) -> Iterator[bytes]:
        match event:
            case ToolCall():
                yield from self._append_text("function_call", event.arguments, call=event)
            case Delta():
                if event.reasoning:
                    yield from self._append_text("reasoning", event.reasoning)
                if event.text:
                    yield from self._append_text("message", event.text, event.tokens)
            case Answer(result=result):
                if all(item.type == "reasoning" for item in self._items):
                    yield from self._append_text("message", "")
                yield from self._close_item(_get_status(result))
                yield self._encode_event(_get_status(result), response=self._finalize_response(self._items, result))

    def _append_text(
        self, kind: ItemType, text: str, tokens: tuple[Token, ...] = (), call: ToolCall | None = None
    ) -> Iterator[bytes]:
        item = self._items[-1] if self._items else None
        if item is None or item.type != kind or (item.call and call and item.call.index != call.index):
            if item:
                yield from self._close_item("completed")
            self._items.append(item := _OutputItem(kind, call=call))
            index = len(self._items) - 1
            yield self._encode_event("output_item.added", output_index=index, item=item.to_json("in_progress"))
            if not call:
                yield self._encode_item_event("content_part.added", part=item.to_content_part())
        item.text += text
        item.tokens += tokens
        logprob_fields = {"logprobs": serialize_logprobs(tokens)} if kind == "message" else {}
        yield self._encode_item_event(f"{_TEXT_EVENTS[kind]}.delta", delta=text, **logprob_fields)

    def _close_item(self, status: str) -> Iterator[bytes]:
        item = self._items[-1]
        done_event = f"{_TEXT_EVENTS[item.type]}.done"
        if item.call:
            yield self._encode_item_event(done_event, name=item.call.name, arguments=item.text)
        else:
            logprob_fields = {"logprobs": serialize_logprobs(item.tokens)} if item.type == "message" else {}
            yield self._encode_item_event(done_event, text=item.text, **logprob_fields)
            yield self._encode_item_event("content_part.done", part=item.to_content_part())
        yield self._encode_event("output_item.done", output_index=len(self._items) - 1, item=item.to_json(status))

    def _encode_item_event(self, kind: str, /, **fields: Any) -> bytes:
        item = self._items[-1]
        location = {} if item.call else {"content_index": 0}
        return self._encode_event(kind, item_id=item.id, output_index=len(self._items) - 1, **location, **fields)

    def _encode_event(self, kind: str, /, **fields: Any) -> bytes:
        name = f"response.{kind}"
        return http.encode_sse_event({"type": name, "sequence_number": next(self._sequence_numbers), **fields}, name)
