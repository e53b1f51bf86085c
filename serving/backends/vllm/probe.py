"""Detects a vLLM server's capabilities, and verifies that it enforces grammars."""

import json
import re
import secrets
from contextlib import aclosing
from dataclasses import replace

from pydantic import BaseModel

from serving.backends.connection import Connection
from serving.backends.vllm.request_builder import VllmRequestBuilder
from serving.backends.vllm.special_tokens import SpecialTokenEscaper
from serving.backends.wire import ModelList, serialize_messages
from serving.engine.reasoning_formats import REASONING_FORMATS
from serving.errors import BackendUnavailable, InvalidRequest
from serving.types.generation import BackendRequest, Delta, Message

_MIN_REASONING_BUDGET_VERSION = (0, 19)  # an older server silently ignores `thinking_token_budget`
_TOKEN_WHITESPACE = "ĊĠ▁ \n"
_PROBE_REQUEST = BackendRequest((Message("user", "Say hello."),), reasoning_tokens=0)


class _Version(BaseModel):
    version: str

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.version)[:2]))


class _TokenCount(BaseModel):
    count: int


async def probe_server(connection: Connection, model: str) -> VllmRequestBuilder:
    names = [entry.id for entry in (await connection.request_json("/v1/models", ModelList)).data]
    if model not in names:
        raise BackendUnavailable(f"server has the models {', '.join(names)}, not {model}: set `model` in models.yaml")
    version = await connection.request_json("/version", _Version)
    escaper = await SpecialTokenEscaper.from_server(connection, model)
    builder = VllmRequestBuilder(model, escaper, has_system_role=await _has_system_role(connection, model))
    builder = replace(builder, has_template_kwargs=await _is_request_accepted(connection, builder, reasoning_tokens=0))
    if version.release >= _MIN_REASONING_BUDGET_VERSION:  # it rejects a budget unless it has a reasoning parser
        with_parser = replace(builder, has_reasoning_parser=True)
        builder = with_parser if await _is_request_accepted(connection, with_parser, reasoning_tokens=1) else builder
    builder = await _detect_reasoning_format(builder)
    if not await _is_grammar_enforced(connection, builder):
        raise BackendUnavailable(f"vLLM {version.version} did not enforce the probe's `structured_outputs` grammar")
    return builder


async def _has_system_role(connection: Connection, model: str) -> bool:
    """Return whether the template renders the system message (which has the schema). Some reject or drop it."""

    async def count_tokens(instructions: str) -> int:
        chat = serialize_messages([Message("system", instructions), *_PROBE_REQUEST.messages])
        return (await connection.request_json("/tokenize", _TokenCount, {"model": model, "messages": chat})).count

    try:
        return await count_tokens("Be brief.") < await count_tokens("Be brief, and be kind.")
    except InvalidRequest:
        return False


async def _detect_reasoning_format(builder: VllmRequestBuilder) -> VllmRequestBuilder:
    """Detect the reasoning tags from the vocabulary, and `prompt_suffix` from the end of a rendered prompt."""
    tags = await builder.escaper.get_token_strings({"prompt": "".join(each.start for each in REASONING_FORMATS)})
    if (reasoning_format := next((each for each in REASONING_FORMATS if each.start in tags), None)) is None:
        return builder
    chat = {"messages": serialize_messages(_PROBE_REQUEST.messages)} | builder.build_template_kwargs(think=False)
    prompt = "".join(await builder.escaper.get_token_strings(chat)).rstrip(_TOKEN_WHITESPACE)
    return replace(builder, reasoning_format=reasoning_format, prompt_suffix=reasoning_format.get_answer_suffix(prompt))


async def _is_grammar_enforced(connection: Connection, builder: VllmRequestBuilder) -> bool:
    """Constrain the output to a random string that is not in the prompt, and return whether it was generated."""
    nonce = secrets.token_hex(3)
    expected = json.dumps(nonce)
    path, body = await builder.build_request(_PROBE_REQUEST, f"root ::= {json.dumps(expected)}")
    text = ""
    async with aclosing(connection.stream_completion(path, body, constrained=True)) as events:
        async for event in events:
            text += event.text if isinstance(event, Delta) else ""
            if len(text) > 2 * len(expected):
                break
    return text.strip() == expected


async def _is_request_accepted(connection: Connection, builder: VllmRequestBuilder, *, reasoning_tokens: int) -> bool:
    request = replace(_PROBE_REQUEST, reasoning_tokens=reasoning_tokens, max_tokens=1)
    path, body = await builder.build_request(request, None)
    try:
        # With streaming, a rejection would log a traceback in vLLM at every start.
        await connection.request_bytes(path, body | {"stream": False, "stream_options": None})
    except InvalidRequest:
        return False
    return True
