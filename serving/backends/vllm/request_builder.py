"""Builds request bodies for one probed vLLM server."""

import asyncio
from dataclasses import dataclass
from typing import Any

from grammars import Contract
from serving.backends.vllm.special_tokens import SpecialTokenEscaper
from serving.backends.wire import CHAT_COMPLETIONS_PATH, build_common_fields, hash_tenant, serialize_messages
from serving.engine.reasoning_formats import ReasoningFormat, is_reasoning_allowed, normalize_messages
from serving.errors import InvalidRequest
from serving.types.generation import BackendRequest, Message


@dataclass(frozen=True, slots=True)
class VllmRequestBuilder:
    model: str
    escaper: SpecialTokenEscaper
    has_reasoning_parser: bool = False  # required for `thinking_token_budget`
    has_system_role: bool = True  # the chat template renders system messages
    has_template_kwargs: bool = True  # Mistral's tokenizer rejects `chat_template_kwargs`
    reasoning_format: ReasoningFormat | None = None
    prompt_suffix: str | None = ""  # required after a prompt rendered with thinking disabled

    def build_template_kwargs(self, *, think: bool) -> dict[str, Any]:
        kwargs = {"enable_thinking": think, "thinking": think}
        return {"chat_template_kwargs": kwargs} if self.has_template_kwargs else {}

    async def build_request(self, request: BackendRequest, grammar: str | None) -> tuple[str, dict[str, Any]]:
        """Return the URL path and the JSON body for `request`."""
        body = self._build_sampling_fields(request)
        if grammar:  # always GBNF, since vLLM's own schema compiler ignores some keywords
            body["structured_outputs"] = {"grammar": grammar}
            # xgrammar lets a special token match its literal text, which vLLM would otherwise omit from the output.
            body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        prefix, budget = request.prefix, request.reasoning_tokens
        chat = serialize_messages(normalize_messages(request.messages, has_system_role=self.has_system_role))
        prefix_messages = serialize_messages([Message("assistant", prefix)] if prefix else [])
        special_tokens = await self.escaper.find_special_tokens([*chat, *prefix_messages], request.tenant)

        # Disable reasoning unless the server can enforce its budget and separate it from the output.
        # vLLM always parses gpt-oss's channels.
        has_channels = self.reasoning_format is not None and bool(self.reasoning_format.answer_prefix)
        if is_reasoning_allowed(request) and (self.has_reasoning_parser or (has_channels and not budget)):
            if not special_tokens:
                thinking = self.build_template_kwargs(think=True) | {"thinking_token_budget": budget} if budget else {}
                return CHAT_COMPLETIONS_PATH, body | thinking | {"messages": chat}
            if budget:  # only /v1/completions accepts token IDs, and it does not separate reasoning from output
                message = f"vLLM does not support `reasoning_tokens` with the special token {min(special_tokens)}"
                raise InvalidRequest(message, param="messages")

        template = self.build_template_kwargs(think=False)
        suffix = self._get_prompt_suffix(constrained=grammar is not None)
        # A reasoning model's template may not continue a message from the end of the reasoning block.
        if suffix or (prefix_messages and self.reasoning_format):
            prompt = await self.escaper.tokenize_escaped(chat, special_tokens, template, suffix=suffix, prefix=prefix)
        else:
            template |= {"add_generation_prompt": not prefix_messages, "continue_final_message": bool(prefix_messages)}
            if not special_tokens:
                return CHAT_COMPLETIONS_PATH, body | template | {"messages": [*chat, *prefix_messages]}
            prompt = await self.escaper.tokenize_escaped([*chat, *prefix_messages], special_tokens, template)
        token_budget = self.escaper.context_length - len(prompt)
        return "/v1/completions", body | {
            "prompt": prompt,
            "logprobs": request.logprobs,
            "max_tokens": min(request.max_tokens or token_budget, token_budget),  # the default is 16
        }

    def _get_prompt_suffix(self, *, constrained: bool) -> str:
        """Return the text that skips reasoning: an empty block if the model could otherwise open one.

        A grammar prevents that, except that a reasoning parser defers the grammar until a block has ended.
        """
        is_blocked_by_grammar = constrained and not self.has_reasoning_parser
        if self.prompt_suffix is not None or self.reasoning_format is None or is_blocked_by_grammar:
            return self.prompt_suffix or ""
        return self.reasoning_format.opening + self.reasoning_format.closing

    def _build_sampling_fields(self, request: BackendRequest) -> dict[str, Any]:
        sampling = request.sampling
        fields = build_common_fields(self.model, request) | {
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            "top_k": sampling.top_k or -1,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
        }
        if request.tenant:
            fields["cache_salt"] = hash_tenant(request.tenant)
        return fields


async def build_suffix_gbnf(contract: Contract, prefix: str) -> str:
    """Return the GBNF for the output after `prefix`. A large grammar is slow to serialize, so this uses a thread."""
    if not prefix and "gbnf" in vars(contract):
        return contract.gbnf
    try:
        return await asyncio.to_thread(lambda: contract.remainder(prefix) if prefix else contract.gbnf)
    except ValueError as error:
        raise InvalidRequest(f"`prefix` ({len(prefix.encode())} bytes) does not match the grammar: {error}") from error
