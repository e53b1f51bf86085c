"""Escapes special-token strings in messages, so that they are tokenized as ordinary text.

vLLM tokenizes after rendering the chat template, so a user's `<|im_end|>` would end the turn. We insert a sentinel into
each special-token string, call /tokenize, remove the sentinel's tokens, and send token IDs instead of messages.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from serving.backends.connection import Connection
from serving.errors import ContextLengthExceeded, InvalidRequest

# Typical special tokens: <|im_end|>, <｜User｜>, </s>, <start_of_turn>, [INST], [gMASK].
_COMMON_TOKEN_PATTERNS = r"<[^\s<>]{1,64}>|\[/?[a-z]?[A-Z][A-Z0-9_]{0,63}\]"
_MARKER = re.compile(r"(?=.*[A-Za-z])(?=.*[<>\[\]|])\S{3,}")
_MAX_CACHED_STRINGS = 4096

Chat = Sequence[Mapping[str, str]]


class _TokenizeResponse(BaseModel):
    tokens: list[int]
    token_strs: list[str]
    max_model_len: int


class SpecialTokenEscaper:
    def __init__(self, connection: Connection, model: str, markers: Sequence[str], context_length: int) -> None:
        self.context_length = context_length
        self._connection = connection
        self._model = model
        self._markers = markers
        self._candidate_pattern = re.compile("|".join([*map(re.escape, markers), _COMMON_TOKEN_PATTERNS]))
        self._non_special_cache: set[tuple[str, str]] = set()  # (tenant, string), mostly HTML tags

    @classmethod
    async def from_server(cls, connection: Connection, model: str) -> "SpecialTokenEscaper":
        """Collect the markers in the chat template, so that they are detected even if no common pattern matches."""
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        body = {"model": model, "messages": chat, "return_token_strs": True}
        response = await connection.request_json("/tokenize", _TokenizeResponse, body)
        markers = list(dict.fromkeys(filter(_MARKER.fullmatch, response.token_strs)))
        return cls(connection, model, markers, response.max_model_len)

    async def find_special_tokens(self, chat: Chat, tenant: str) -> set[str]:
        """Return the substrings of `chat` that the server would tokenize as special tokens."""
        matches = (text for message in chat for text in self._candidate_pattern.findall(message["content"]))
        candidates = {text for text in matches if (tenant, text) not in self._non_special_cache}
        if not candidates or candidates <= set(self._markers):
            return candidates
        response = await self._request_tokens({"prompt": "\n".join(candidates)})
        special_tokens = set(filter(self._candidate_pattern.fullmatch, response.token_strs))  # may be nested: <[INST]>
        if not special_tokens and len(candidates) <= _MAX_CACHED_STRINGS:
            if len(self._non_special_cache) > _MAX_CACHED_STRINGS:
                self._non_special_cache.clear()
            self._non_special_cache.update((tenant, text) for text in candidates)
        return special_tokens

    async def get_token_strings(self, fields: Mapping[str, Any]) -> list[str]:
        """Return the string of each token of the `prompt` or `messages` in `fields`."""
        return (await self._request_tokens(fields)).token_strs

    async def tokenize_escaped(
        self,
        chat: Chat,
        special_tokens: Collection[str],
        template: Mapping[str, Any],
        *,
        suffix: str = "",
        prefix: str = "",
    ) -> list[int]:
        """Return the token IDs of `chat`, then of `suffix` (not escaped) and `prefix` (escaped)."""
        # The tokenizer splits at special tokens first, so a number between two of them has a fixed tokenization.
        boundary = self._markers[0] if self._markers else min(special_tokens, default="")
        sentinel = f"{boundary}{secrets.randbits(64)}{boundary}"
        special_pattern = re.compile("|".join(map(re.escape, special_tokens)) or "(?!)")

        def insert_sentinels(text: str) -> str:
            return special_pattern.sub(lambda match: match[0][0] + sentinel + match[0][1:], text)

        texts = (prefix, *(message["content"] for message in chat))
        sentinel_count = sum(len(special_pattern.findall(text)) for text in texts)
        self._check_prompt_length(2 * sentinel_count)  # before the sentinels enlarge an oversized prompt
        messages = [{**message, "content": insert_sentinels(message["content"])} for message in chat]
        tokens = (await self._request_tokens({"messages": messages, **template})).tokens
        if suffix or prefix:
            tokens += (await self._request_tokens({"prompt": suffix + insert_sentinels(prefix)})).tokens
        separator = (await self._request_tokens({"prompt": sentinel})).tokens if sentinel_count else []
        self._check_prompt_length(len(tokens) - sentinel_count * len(separator))
        if not sentinel_count:
            return tokens
        segments = _split_tokens(tokens, separator)
        if len(segments) != sentinel_count + 1:
            raise InvalidRequest(f"cannot tokenize the special token {min(special_tokens)} as text", param="messages")
        return [token for segment in segments for token in segment]

    def _check_prompt_length(self, token_count: int) -> None:
        if token_count >= self.context_length:
            message = f"The prompt has at least {token_count} tokens, and the context length is {self.context_length}"
            raise ContextLengthExceeded(message, param="messages")

    async def _request_tokens(self, fields: Mapping[str, Any]) -> _TokenizeResponse:
        body = {"model": self._model, "add_special_tokens": False, "return_token_strs": True, **fields}
        return await self._connection.request_json("/tokenize", _TokenizeResponse, body)


def _split_tokens(tokens: list[int], separator: list[int]) -> list[list[int]]:
    segments, start, index = [], 0, 0
    while index < len(tokens):
        if tokens[index] == separator[0] and tokens[index : index + len(separator)] == separator:
            segments.append(tokens[start:index])
            start = index = index + len(separator)
        else:
            index += 1
    return [*segments, tokens[start:]]
