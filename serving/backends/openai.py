"""A backend for any OpenAI-compatible chat server. It may ignore the schema, so output is treated as unconstrained."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from pydantic import ValidationError

from serving.backends.connection import Connection
from serving.backends.protocol import Health
from serving.backends.wire import CHAT_COMPLETIONS_PATH, ModelList, build_common_fields, hash_tenant, serialize_messages
from serving.config.remote import OpenAIConfig
from serving.errors import ContextLengthExceeded, InvalidRequest
from serving.types.generation import BackendRequest, Delta, FinishEvent

_TURN_MARKER = re.compile(r"<[|｜][^\s<>]{1,64}[|｜]>|<(start|end)_of_turn>|\[/?INST\]")
_NON_TRUNCATING_SERVERS = {"llamacpp", "vllm", "strictserve"}  # these reject an oversized prompt
_SHORT_PROMPT_BYTES = 1900  # a token is at least 1 byte, and Ollama's smallest default context is 2,048 tokens
_TEMPLATE_BYTES = 32  # chat template overhead per message
_PADDING = "\n\nThat is all."


class OpenAIBackend:
    def __init__(self, name: str, source: str, config: OpenAIConfig, address: str) -> None:
        self.name = name
        self._model = config.model or source
        self._connection = Connection(name, config, address)
        self._checks_prompts = config.check_prompts
        self._server_type = ""  # `owned_by` from /v1/models
        self._verified_context_tokens = _SHORT_PROMPT_BYTES

    async def start(self) -> None:
        pass

    async def get_health(self) -> Health:
        listing = await self._connection.request_bytes("/v1/models", optional=True)
        with suppress(ValidationError, IndexError):
            self._server_type = ModelList.model_validate_json(listing).data[0].owned_by
        return Health(ready=True)

    async def generate(self, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        self._reject_unsupported_features(request)
        body, needs_truncation_check = self._build_body(request), self._can_be_truncated(request)
        if needs_truncation_check and request.stream:  # streamed output cannot be retracted
            await self._check_not_truncated(body, await self._count_prompt_tokens(body))
        async with aclosing(self._stream_completion(request, body)) as events:
            async for event in events:
                if needs_truncation_check and not request.stream and isinstance(event, FinishEvent):
                    await self._check_not_truncated(body, event.usage.prompt_tokens)
                yield event

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def _stream_completion(
        self, request: BackendRequest, body: dict[str, Any]
    ) -> AsyncGenerator[Delta | FinishEvent, None]:
        schema = request.contract.schema if request.contract else None
        schema_fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}
        for extra in (schema_fields, {}) if isinstance(schema, dict) else ({},):
            has_output = False
            try:
                events = self._connection.stream_completion(CHAT_COMPLETIONS_PATH, body | extra, constrained=False)
                async with aclosing(events):
                    async for event in events:
                        has_output = True
                        yield event
                return
            except InvalidRequest as error:
                # Retry without `response_format`: the schema is also in the prompt, and the output is validated.
                if has_output or not extra or isinstance(error, ContextLengthExceeded):
                    raise

    def _can_be_truncated(self, request: BackendRequest) -> bool:
        if not self._checks_prompts or self._server_type in _NON_TRUNCATING_SERVERS:
            return False
        prompt_bytes = sum(len(message.content.encode()) + _TEMPLATE_BYTES for message in request.messages)
        return prompt_bytes > self._verified_context_tokens

    async def _check_not_truncated(self, body: dict[str, Any], prompt_token_count: int) -> None:
        """Raise `ContextLengthExceeded` if the server truncated the prompt or dropped its oldest turns.

        In both cases, padding the oldest turn leaves `prompt_token_count` unchanged, so no tokenizer is needed.
        """
        if not prompt_token_count:
            return
        messages = list(body["messages"])
        oldest_index = next((index for index, message in enumerate(messages) if message["role"] != "system"), 0)
        messages[oldest_index] = messages[oldest_index] | {"content": messages[oldest_index]["content"] + _PADDING}
        if await self._count_prompt_tokens(body | {"messages": messages}) == prompt_token_count:
            raise ContextLengthExceeded(
                f"backend {self.name} truncated the prompt to {prompt_token_count} tokens. Shorten the input, or "
                "increase that server's context length (OLLAMA_CONTEXT_LENGTH for Ollama).",
                param="messages",
            )
        self._verified_context_tokens = max(self._verified_context_tokens, prompt_token_count)

    async def _count_prompt_tokens(self, body: dict[str, Any]) -> int:
        """Return the server's prompt token count, or 0 if it reports no usage or rejects the request."""
        with suppress(InvalidRequest):
            body = body | {"max_tokens": 1}
            events = self._connection.stream_completion(CHAT_COMPLETIONS_PATH, body, constrained=False)
            return [event async for event in events][-1].usage.prompt_tokens
        return 0

    def _build_body(self, request: BackendRequest) -> dict[str, Any]:
        body = build_common_fields(self._model, request) | {"messages": serialize_messages(request.messages)}
        sampling = request.sampling
        if self._server_type == "llamacpp":  # override its default top_k and min_p
            body |= {"top_k": sampling.top_k, "min_p": sampling.min_p, "repeat_penalty": sampling.repetition_penalty}
        else:  # OpenAI rejects these fields, so send only non-default values
            defaults = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
            body |= {name: value for name in defaults if (value := getattr(sampling, name)) != defaults[name]}
        if request.reasoning_tokens == 0:
            body["reasoning_effort"] = "none"
        if request.tenant:
            body["user"] = hash_tenant(request.tenant)
        return body

    def _reject_unsupported_features(self, request: BackendRequest) -> None:
        if request.prefix:
            raise InvalidRequest(f"backend {self.name} does not support continuing from an output `prefix`")
        if request.reasoning_tokens:
            raise InvalidRequest(f"backend {self.name} does not support reasoning_tokens={request.reasoning_tokens}")
        for message in request.messages:
            if marker := _TURN_MARKER.search(message.content):
                raise InvalidRequest(f"{self.name} may parse {marker[0]} as a control token", param="messages")
