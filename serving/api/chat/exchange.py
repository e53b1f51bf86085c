"""Converts a `Conversation`, which each chat protocol builds from its body, to a pipeline request."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import fastapi

import grammars
from grammars import Contract
from serving.api.chat.fields import ANY_OBJECT, ClientBody, Function
from serving.api.chat.tools import Answer, ChatEvent, ToolCallFormat, ToolResult, Turn
from serving.api.http import get_pipeline, get_request_context, get_tenant_contracts, parse_strict_json
from serving.config import Settings
from serving.errors import InvalidRequest
from serving.pipeline.contracts.schema_cache import Compiler, TenantSchemaCache
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.prompts.tasks import Task
from serving.pipeline.request import Request, build_request
from serving.types.generation import Message
from serving.types.inputs import Input, get_input_text, is_blank


@dataclass(frozen=True, slots=True)
class Constraint:
    """The output format from the request field `param`. With no `definition`, the output is free text."""

    param: str = ""
    definition: Any = None
    compiler: Compiler = grammars.json_schema


@dataclass(frozen=True, slots=True)
class ToolConfig:
    """The functions that the model may call."""

    functions: Sequence[Function] = ()
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None  # the names that `tool_choice` narrows the functions to, if it does
    parallel: bool | None = None

    @classmethod
    def from_forced_function(cls, functions: Sequence[Function], name: str) -> Self:
        return cls(functions, "required", [name], parallel=False)

    async def build_format(self, answer: Contract | None, contracts: TenantSchemaCache) -> ToolCallFormat:
        tools = {function.name: function.to_tool() for function in self.functions}
        if len(tools) < len(self.functions):
            message = f"`tools` has duplicate function names: {len(tools)} distinct in {len(self.functions)}"
            raise InvalidRequest(message, param="tools")
        if unknown := [name for name in self.allowed or () if name not in tools]:
            raise InvalidRequest(f"tool_choice names {unknown[0]!r}, which is not among the tools", param="tools")
        allowed_tools = [tool for name, tool in tools.items() if self.allowed is None or name in self.allowed]
        if self.mode == "required" and not allowed_tools:
            raise InvalidRequest("`tool_choice` requires a call, but `tools` has no allowed function", param="tools")
        if self.mode == "none":
            return ToolCallFormat(answer)
        return await ToolCallFormat.from_tools(allowed_tools, self.mode, self.parallel, answer, contracts)


@dataclass(frozen=True, slots=True)
class Conversation:
    body: ClientBody
    turns: Sequence[Turn]
    constraint: Constraint = Constraint()
    tool_config: ToolConfig = ToolConfig()
    stop: Sequence[str] = ()
    logprobs: int | None = None  # report each token's log-probability, with this many alternatives
    reasoning_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class PreparedChatRequest:
    """A validated chat request for one choice."""

    model: str
    pipeline: Pipeline
    request: Request
    tool_format: ToolCallFormat

    @classmethod
    async def from_conversation(cls, conversation: Conversation, http: fastapi.Request) -> Self:
        pipeline, contracts, body = get_pipeline(http), get_tenant_contracts(http), conversation.body
        if not conversation.turns:
            raise InvalidRequest("the input is empty: no message has text, a tool call or a tool result")
        task = find_task(body.model, pipeline)
        settings = _resolve_settings(conversation, task)
        model = pipeline.config.resolve_model_name(settings.model)
        tool_format = await conversation.tool_config.build_format(
            await _resolve_contract(conversation.constraint, task, contracts), contracts
        )
        if conversation.logprobs is not None and tool_format.instructions:
            raise InvalidRequest("`logprobs` cannot be combined with `tools`: use `confidence`", param="logprobs")
        turns, input_text = _apply_template(task, conversation.turns)
        request = build_request(
            turns,
            input_text,
            tool_format.contract,
            task,
            convert_chat_turns=tool_format.convert_turns,
            tool_instructions=tool_format.instructions,
            settings=settings,
            tool_mode="arguments" if tool_format.forced_function else "calls" if tool_format.instructions else None,
            stop=() if tool_format.contract else tuple(conversation.stop),
            logprobs=conversation.logprobs,
            stream=body.stream,
            caller=get_request_context(http),
        )
        return cls(model, pipeline, request, tool_format.with_stop_strings(conversation.stop))

    def copy_for_choice(self, choice_index: int) -> Self:
        """Return a copy whose seed is derived from `choice_index`, since equal seeds would give identical choices."""
        settings = self.request.settings
        if settings.seed is None or not choice_index:
            return self
        reseeded = settings.model_copy(update={"seed": settings.seed ^ choice_index})
        return replace(self, request=replace(self.request, settings=reseeded))

    async def generate_answer(self) -> Answer:
        return self.tool_format.parse_answer(await self.pipeline.run(self.request))

    def stream_events(self) -> AsyncGenerator[ChatEvent, None]:
        return self.tool_format.parse_stream(self.pipeline.stream(self.request))


def find_task(model: str | None, pipeline: Pipeline) -> Task | None:
    """Return the task named `model`, unless a model has the same name."""
    return None if model is None or model in pipeline.config.model_by_alias else pipeline.tasks.get(model)


def resolve_model_name(model: str | None, pipeline: Pipeline) -> str:
    task = find_task(model, pipeline)
    return pipeline.config.resolve_model_name(task.config.model if task else model)


def _resolve_settings(conversation: Conversation, task: Task | None) -> Settings:
    settings: Settings = conversation.body
    if conversation.reasoning_tokens != settings.reasoning_tokens:
        settings = settings.model_copy(update={"reasoning_tokens": conversation.reasoning_tokens})
    return settings.model_copy(update={"model": None}).with_defaults(task.config) if task else settings


async def _resolve_contract(constraint: Constraint, task: Task | None, contracts: TenantSchemaCache) -> Contract | None:
    """Return the output contract. The request's format overrides the task's schema, unless it is plain JSON mode."""
    if task and constraint.definition in (None, ANY_OBJECT):
        return task.contract
    if constraint.definition is None:
        return None
    return await contracts.compile_schema(constraint.definition, constraint.param, constraint.compiler)


def _apply_template(task: Task | None, turns: Sequence[Turn]) -> tuple[list[Turn], str]:
    """Return `turns` with `task`'s template applied to each user message, and the input text."""
    rendered_turns, input_texts = list(turns), []
    for index, turn in enumerate(turns):
        if isinstance(turn, ToolResult):
            input_texts.append(turn.content)
        elif isinstance(turn, Message) and turn.role == "user":
            input: Input = turn.content
            if task:
                input = _parse_task_input(task, turn.content)
                rendered_turns[index] = task.render_input(input)
            input_texts.append(get_input_text(input))
    if task and is_blank(input_texts):
        raise InvalidRequest(f"{task.name} is a task, but `messages` has no user message with input", param="messages")
    return rendered_turns, "\n".join(input_texts)


def _parse_task_input(task: Task, text: str) -> Input:
    """Return `text`, parsed as a JSON object only if the task's template requires named fields."""
    try:
        task.render_input(text)
    except InvalidRequest:
        with suppress(ValueError):
            if isinstance(fields := parse_strict_json(text), dict):
                return fields
        raise
    return text
