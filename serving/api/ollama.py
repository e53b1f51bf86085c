"""Ollama's `/api/chat`, `/api/generate` and `/api/tags`. A stream is NDJSON, each line in the response's format."""

import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from hashlib import sha256
from typing import Annotated, Any, ClassVar, Literal

import fastapi
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from grammars import lossless_json
from serving.api.bodies import Content, OllamaError, build_error_responses, format_ollama_error
from serving.api.chat import fields
from serving.api.chat.exchange import Constraint, Conversation, PreparedChatRequest, ToolConfig, resolve_model_name
from serving.api.chat.reports import Json, serialize_extensions, serialize_logprobs
from serving.api.chat.tools import Answer, ToolCall, Turn, TurnList
from serving.api.http import NDJSONResponse, StrictJSONRoute, build_json_response, dump_lossless_json, get_pipeline
from serving.errors import InvalidRequest
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.request import generate_request_id
from serving.types.generation import Delta, Message

routes = fastapi.APIRouter(route_class=StrictJSONRoute, responses=build_error_responses(OllamaError))

_ContentFormatter = Callable[[Delta, Sequence[ToolCall]], Json]
_START_TIME = datetime.now(UTC)
EmptyList = Annotated[list[Any], Field(max_length=0)]

# `models.yaml` controls how a model is loaded. The last four options only tune a sampler or a penalty.
_IGNORED_OPTIONS = frozenset(
    {"num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "numa", "low_vram", "f16_kv"}
    | {"use_mmap", "use_mlock", "mirostat_tau", "mirostat_eta", "repeat_last_n", "penalize_newline"}
)
# Values that disable a sampler, select a random seed, or let the output fill the context.
_NO_OP_OPTIONS = (("mirostat", 0), ("tfs_z", 1), ("typical_p", 1), ("seed", -1), ("num_predict", -2))


class OllamaBody(fields.ClientBody):
    field_aliases: ClassVar[Mapping[str, str]] = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}

    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: dict[str, Any] = Field(default={}, description="Any field of the body may be given here instead")
    stop: fields.Stops = Field(default=[])
    think: bool | fields.Effort | None = None
    logprobs: bool = False
    top_logprobs: fields.TopLogprobCount | None = None
    keep_alive: float | str | None = Field(default=None, description="Not used: see router.idle_seconds")

    @model_validator(mode="before")
    @classmethod
    def _flatten_options(cls, body: Any) -> Any:
        """Merge `options` into the body. Ollama's clients forward any option, but drop unknown top-level fields."""
        if not isinstance(body, dict) or not isinstance(options := body.get("options"), dict):
            return body
        effective = (pair for pair in options.items() if pair[0] not in _IGNORED_OPTIONS and pair not in _NO_OP_OPTIONS)
        return body | {name: value for name, value in effective if value is not None}

    def build_turns(self) -> Sequence[Turn]:
        """Return the conversation's turns, which are empty if the request only loads its model."""
        raise NotImplementedError

    def build_tool_config(self) -> ToolConfig:
        return ToolConfig()

    def to_conversation(self) -> Conversation:
        schema = fields.ANY_OBJECT if self.format == "json" else None if self.format == "" else self.format
        logprobs = fields.get_logprob_count(self.logprobs, self.top_logprobs)
        budget = self.get_reasoning_budget(self.think)
        turns, constraint = self.build_turns(), Constraint("format", schema)
        return Conversation(self, turns, constraint, self.build_tool_config(), self.stop, logprobs, budget)


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    system: str = ""

    # Accepted only with their no-op values.
    raw: Literal[False] = False
    suffix: Literal[""] = ""
    template: Literal[""] = ""
    context: EmptyList | None = None
    images: EmptyList | None = None

    def build_turns(self) -> Sequence[Turn]:
        system = [Message("system", self.system)] if self.system else []
        return [*system, Message("user", self.prompt)] if self.prompt.strip() else []


class Invocation(BaseModel):
    name: str
    arguments: dict[str, Any] = {}


class OllamaCall(BaseModel):
    id: str | None = None
    function: Invocation


class OllamaMessage(BaseModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: Content = ""
    tool_calls: list[OllamaCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    images: EmptyList | None = None


def _split_type_unions(function: Any) -> Any:
    """Convert `"type": "integer, string"`, as Ollama's Python client writes a union, to a list of types."""
    match function:
        case {"parameters": {"properties": dict(properties)}}:
            for schema in properties.values():
                if isinstance(schema, dict) and isinstance(types := schema.get("type"), str) and ", " in types:
                    schema["type"] = types.split(", ")
    return function


class OllamaTool(BaseModel):
    type: Literal["function"] = "function"
    function: Annotated[fields.Function, BeforeValidator(_split_type_unions)]


class OllamaChatBody(OllamaBody):
    messages: list[OllamaMessage] = Field(default=[])
    tools: list[OllamaTool] = Field(default=[], max_length=fields.MAX_TOOL_COUNT)

    def build_turns(self) -> Sequence[Turn]:
        turns = TurnList()
        for message in self.messages:
            if message.role == "tool":
                turns.add_result(message.content, message.tool_call_id, message.tool_name)
            elif message.content or not message.tool_calls:
                turns.append(Message(message.role, message.content))
            for call in message.tool_calls or ():
                turns.add_call(ToolCall(call.function.name, lossless_json.dumps(call.function.arguments)), call.id)
        return turns

    def build_tool_config(self) -> ToolConfig:
        return ToolConfig([tool.function for tool in self.tools])


@routes.post("/api/chat", name="ollama_chat")
async def create_chat(body: OllamaChatBody, request: fastapi.Request) -> fastapi.Response:
    return await _create_response(body, request, _format_chat_content)


@routes.post("/api/generate", name="ollama_generate")
async def create_generation(body: OllamaGenerateBody, request: fastapi.Request) -> fastapi.Response:
    return await _create_response(body, request, lambda delta, _: {"response": delta.text} | _format_thinking(delta))


@routes.get("/api/tags", name="ollama_tags")
async def list_tags(request: fastapi.Request) -> fastapi.Response:
    """List the models, their aliases and the tasks."""
    # A model may be remote or not yet downloaded, so its size is unknown.
    placeholders = {"modified_at": _START_TIME, "size": 0, "details": {}}
    names = _list_model_names(get_pipeline(request))
    tags = [{"name": name, "model": name, "digest": sha256(name.encode()).hexdigest()} | placeholders for name in names]
    return build_json_response({"models": tags})


def _list_model_names(pipeline: Pipeline) -> list[str]:
    return [*dict.fromkeys([*pipeline.config.model_by_alias, *pipeline.tasks])]


async def _create_response(
    body: OllamaBody, request: fastapi.Request, format_content: _ContentFormatter
) -> fastapi.Response:
    pipeline = get_pipeline(request)
    if body.model and body.model not in _list_model_names(pipeline):
        body = body.model_copy(update={"model": body.model.removesuffix(":latest")})
    encoder = _ChunkEncoder(resolve_model_name(body.model, pipeline), format_content, body.logprobs)
    conversation = body.to_conversation()
    if not conversation.turns:
        if body.format or body.keep_alive in (0, "0", "0s", "0m"):  # asks for an output or an unload
            raise InvalidRequest("an empty `prompt` only loads a model, so `format` and `keep_alive: 0` are invalid")
        await pipeline.router.start([encoder.model])
        return build_json_response(encoder.encode_chunk(Delta(), done=True, done_reason="load"))
    prepared = await PreparedChatRequest.from_conversation(conversation, request)
    if body.stream:
        lines = _encode_stream(prepared, encoder)
        return NDJSONResponse(lines, lambda error: dump_lossless_json(format_ollama_error(error)) + b"\n")
    answer = await prepared.generate_answer()
    delta = Delta(answer.content or "", answer.result.reasoning, answer.tokens)
    return build_json_response(encoder.encode_final_chunk(delta, answer.calls, answer))


class _ChunkEncoder:
    def __init__(self, model: str, format_content: _ContentFormatter, include_logprobs: bool) -> None:
        self.model = model
        self._format_content = format_content
        self._include_logprobs = include_logprobs
        self._start_ns = time.perf_counter_ns()

    def encode_chunk(self, delta: Delta, calls: Sequence[ToolCall] = (), **extra: object) -> bytes:
        envelope = {"model": self.model, "created_at": datetime.now(UTC), "done": False}
        logprob_fields = {"logprobs": serialize_logprobs(delta.tokens)} if self._include_logprobs else {}
        return dump_lossless_json(envelope | self._format_content(delta, calls) | logprob_fields | extra) + b"\n"

    def encode_final_chunk(self, delta: Delta, calls: Sequence[ToolCall], answer: Answer) -> bytes:
        result = answer.result
        return self.encode_chunk(
            delta,
            calls,
            done=True,
            done_reason="length" if result.truncated else "stop",
            total_duration=time.perf_counter_ns() - self._start_ns,
            prompt_eval_count=result.usage.prompt_tokens,
            eval_count=result.usage.completion_tokens,
            **serialize_extensions(result),
        )


async def _encode_stream(prepared: PreparedChatRequest, encoder: _ChunkEncoder) -> AsyncGenerator[bytes, None]:
    async with aclosing(prepared.stream_events()) as events:
        async for event in events:
            match event:
                case Delta():
                    yield encoder.encode_chunk(event)
                case ToolCall():  # always complete, since this protocol cannot force a call
                    yield encoder.encode_chunk(Delta(), [event])
                case Answer():
                    yield encoder.encode_final_chunk(Delta(), (), event)


def _format_chat_content(delta: Delta, calls: Sequence[ToolCall]) -> Json:
    message = {"role": "assistant", "content": delta.text} | _format_thinking(delta)
    return {"message": message | ({"tool_calls": [_format_tool_call(call) for call in calls]} if calls else {})}


def _format_tool_call(call: ToolCall) -> Json:
    function = {"index": call.index, "name": call.name, "arguments": lossless_json.loads(call.arguments)}
    return {"id": f"call_{generate_request_id()}", "function": function}


def _format_thinking(delta: Delta) -> Json:
    return {"thinking": delta.reasoning} if delta.reasoning else {}
