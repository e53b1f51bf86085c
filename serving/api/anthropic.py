"""Anthropic's `/v1/messages`. A message is a list of content blocks, each streamed as start, delta and stop events."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Annotated, Any, Literal, Self

import fastapi
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from grammars import lossless_json
from serving.api.bodies import AnthropicError, Content, Schema, build_error_responses, format_anthropic_error
from serving.api.chat.exchange import Constraint, Conversation, PreparedChatRequest, ToolConfig
from serving.api.chat.fields import MAX_TOOL_COUNT, ClientBody, Effort, Function, Stops
from serving.api.chat.reports import Json, serialize_extensions
from serving.api.chat.tools import Answer, ChatEvent, ToolCall, Turn, TurnList
from serving.api.http import SSEResponse, StrictJSONRoute, build_json_response, dump_lossless_json, encode_sse_event
from serving.pipeline.request import generate_request_id
from serving.types.generation import Delta, Message, Usage

routes = fastapi.APIRouter(route_class=StrictJSONRoute, responses=build_error_responses(AnthropicError))


class TextBlock(BaseModel):
    type: Literal["text"]
    text: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = ""
    is_error: bool | None = None


class ThinkingBlock(BaseModel):
    """Accepted because clients send it back, but omitted from the prompt, as chat templates omit earlier reasoning."""

    type: Literal["thinking", "redacted_thinking"]


def _normalize_content(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Block = Annotated[TextBlock | ToolUseBlock | ToolResultBlock | ThinkingBlock, Field(discriminator="type")]


class BlockMessage(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[Block], BeforeValidator(_normalize_content, json_schema_input_type=str | list[Block])]


class CustomTool(Function):
    type: Literal["custom"] | None = None
    parameters: dict[str, Any] = Field(alias="input_schema")


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(BaseModel, extra="forbid"):
    format: OutputFormat | None = None
    effort: Effort | None = None


class Thinking(BaseModel):
    type: Literal["disabled", "enabled", "adaptive"] = "disabled"
    budget_tokens: int | None = Field(default=None, ge=1)


class MessagesBody(ClientBody):
    messages: list[BlockMessage] = Field(min_length=1)
    system: Content = ""
    stop_sequences: Stops = Field(default=[])
    tools: list[CustomTool] = Field(default=[], max_length=MAX_TOOL_COUNT)
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        default=None, description="The deprecated name of `output_config.format`"
    )
    thinking: Thinking = Thinking()

    # Accepted and ignored, since they cannot affect the output.
    metadata: dict[str, Any] | None = None
    cache_control: dict[str, Any] | None = None
    service_tier: str | None = None
    inference_geo: str | None = None
    speed: str | None = None

    @model_validator(mode="after")
    def _validate_output_format(self) -> Self:
        if self.output_format and self.output_config.format:
            raise ValueError("output_format and output_config.format are mutually exclusive")
        if self.messages[-1].role == "assistant":
            raise ValueError("assistant prefill in `messages` is not supported: for JSON, set output_config.format")
        return self

    @property
    def thinking_enabled(self) -> bool:
        """Whether thinking was requested. It is opt-in, since clients read `content[0]` as the answer."""
        return self.thinking.type != "disabled" or bool(self.reasoning_tokens)

    def to_conversation(self) -> Conversation:
        format = self.output_config.format or self.output_format
        budget = self.thinking.budget_tokens if self.thinking_enabled else None
        return Conversation(
            self,
            self._build_turns(),
            Constraint("output_config.format", format.schema_ if format else None),
            self._build_tool_config(),
            self.stop_sequences,
            reasoning_tokens=budget or self.get_reasoning_budget(self.output_config.effort, self.thinking_enabled),
        )

    def _build_turns(self) -> list[Turn]:
        turns = TurnList()
        if self.system:
            turns.append(Message("system", self.system))
        for message in self.messages:
            for block in message.content:  # tool results precede a message's text, and tool calls follow it
                if isinstance(block, ToolResultBlock):
                    turns.add_result(f"Error: {block.content}" if block.is_error else block.content, block.tool_use_id)
            if texts := [block.text for block in message.content if isinstance(block, TextBlock)]:
                turns.append(Message(message.role, "\n".join(texts)))
            for block in message.content:
                if isinstance(block, ToolUseBlock):
                    turns.add_call(ToolCall(block.name, lossless_json.dumps(block.input)), block.id)
        return turns

    def _build_tool_config(self) -> ToolConfig:
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolConfig.from_forced_function(self.tools, choice.name)
        parallel = None if choice.disable_parallel_tool_use is None else not choice.disable_parallel_tool_use
        return ToolConfig(self.tools, "required" if choice.type == "any" else choice.type, parallel=parallel)


@routes.post("/v1/messages", name="messages")
async def create_message(body: MessagesBody, request: fastapi.Request) -> fastapi.Response:
    prepared = await PreparedChatRequest.from_conversation(body.to_conversation(), request)
    message_id = f"msg_{prepared.request.caller.request_id}"
    envelope = {"id": message_id, "type": "message", "role": "assistant", "model": prepared.model}
    if body.stream:
        events = _MessageEventEncoder(body.thinking_enabled).encode_all(envelope, prepared.stream_events())
        return SSEResponse(events, lambda error: encode_sse_event(format_anthropic_error(error), "error"))
    answer = await prepared.generate_answer()
    result = answer.result
    blocks = [_build_thinking_block(result.reasoning)] if result.reasoning and body.thinking_enabled else []
    blocks += [_build_tool_use_block(call.name, lossless_json.loads(call.arguments)) for call in answer.calls]
    if answer.content is not None:
        blocks.append(_build_text_block(answer.content))
    message = envelope | {"content": blocks, **_build_stop_fields(answer), "usage": _build_usage(result.usage)}
    return build_json_response(dump_lossless_json(message | serialize_extensions(result)))


def _build_text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def _build_thinking_block(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": ""}


def _build_tool_use_block(name: str, input: Json) -> Json:
    return {"type": "tool_use", "id": f"toolu_{generate_request_id()}", "name": name, "input": input}


def _build_stop_fields(answer: Answer) -> Json:
    text_stop_reason = "stop_sequence" if answer.stop else "max_tokens" if answer.result.truncated else "end_turn"
    return {"stop_reason": "tool_use" if answer.calls else text_stop_reason, "stop_sequence": answer.stop}


def _build_usage(usage: Usage) -> Json:
    """Convert `usage` to Anthropic's format, in which `input_tokens` excludes cached tokens."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }


def _encode_event(event_type: str, **fields: Any) -> bytes:
    return encode_sse_event({"type": event_type, **fields}, event_type)


class _MessageEventEncoder:
    def __init__(self, thinking_enabled: bool) -> None:
        self._thinking_enabled = thinking_enabled
        self._index = -1
        self._open_block: str | int | None = None  # the open block's type, or a tool call's index

    async def encode_all(self, envelope: Json, events: AsyncGenerator[ChatEvent, None]) -> AsyncGenerator[bytes, None]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _build_usage(Usage())}
        preamble = _encode_event("message_start", message=envelope | empty)
        async with aclosing(events):
            async for event in events:
                yield preamble + b"".join(self._encode_chat_event(event))
                preamble = b""

    def _encode_chat_event(self, event: ChatEvent) -> Iterator[bytes]:
        match event:
            case ToolCall():
                yield from self._start_block(event.index, _build_tool_use_block(event.name, {}))
                yield self._encode_delta(type="input_json_delta", partial_json=event.arguments)
            case Delta():
                if event.reasoning and self._thinking_enabled:
                    yield from self._start_block("thinking", _build_thinking_block(""))
                    yield self._encode_delta(type="thinking_delta", thinking=event.reasoning)
                if event.text:
                    yield from self._start_block("text", _build_text_block(""))
                    yield self._encode_delta(type="text_delta", text=event.text)
            case Answer(result=result):
                if event.content is not None:  # empty content also gets a block
                    yield from self._start_block("text", _build_text_block(""))
                yield _encode_event("content_block_stop", index=self._index)
                delta, usage = _build_stop_fields(event), _build_usage(result.usage)
                yield _encode_event("message_delta", delta=delta, usage=usage, **serialize_extensions(result))
                yield _encode_event("message_stop")

    def _start_block(self, block_key: str | int, block: Json) -> Iterator[bytes]:
        """Close the open block and start `block`, unless `block_key` is already open."""
        if self._open_block != block_key:
            if self._open_block is not None:
                yield _encode_event("content_block_stop", index=self._index)
            self._open_block, self._index = block_key, self._index + 1
            yield _encode_event("content_block_start", index=self._index, content_block=block)

    def _encode_delta(self, **delta: str) -> bytes:
        return _encode_event("content_block_delta", index=self._index, delta=delta)
