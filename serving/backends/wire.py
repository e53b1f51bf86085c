"""The OpenAI streaming wire format, as implemented by vLLM and other compatible servers."""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from hashlib import sha256
from http import HTTPStatus
from itertools import accumulate, chain
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from serving.backends.sse import SseParser
from serving.errors import BackendUnavailable, ContextLengthExceeded, InvalidRequest, Overloaded, ServingError
from serving.types.generation import BackendRequest, Delta, FinishEvent, Message, Token, Usage

CHAT_COMPLETIONS_PATH = "/v1/chat/completions"

_IGNORED_EVENT_DATA = (b"[DONE]", b"")
_CLIENT_ERRORS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_CONTEXT_OVERFLOW = re.compile(r"context (length|size|window)|maximum model length|max_model_len", re.IGNORECASE)
_QUEUE_OVERFLOW = re.compile("currently busy|backlog limit")  # vLLM's 503 messages that mean overload, not failure


def serialize_messages(messages: Iterable[Message]) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in messages]


def build_common_fields(model: str, request: BackendRequest) -> dict[str, Any]:
    """Return the fields that every compatible server accepts. Defaults are explicit, since they differ by server."""
    sampling = request.sampling
    fields = {
        "model": model,
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
    }
    if sampling.seed is not None:
        fields["seed"] = sampling.seed % 2**63
    if request.max_tokens is not None:
        fields["max_tokens"] = request.max_tokens
    if request.logprobs is not None:
        fields |= {"logprobs": True, "top_logprobs": request.logprobs}
    return fields


def hash_tenant(tenant: str) -> str:
    """Return an opaque identifier for `tenant`, with a length and character set that any server accepts."""
    return sha256(tenant.encode()).hexdigest()


def convert_http_error(name: str, status: int | str | None, message: str) -> ServingError:
    is_queue_full = status == HTTPStatus.SERVICE_UNAVAILABLE and _QUEUE_OVERFLOW.search(message)
    if is_queue_full or status == HTTPStatus.TOO_MANY_REQUESTS:
        return Overloaded(f"backend {name} is overloaded (status {status})")
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):  # `message` may contain the key
        return BackendUnavailable(f"backend {name} rejected the API key: set api_key_env in models.yaml")
    if status not in _CLIENT_ERRORS:
        return BackendUnavailable(f"backend {name} failed with status {status or 'unknown'}: {message}")
    if _CONTEXT_OVERFLOW.search(message):
        return ContextLengthExceeded(message, param="messages")
    return InvalidRequest(f"backend {name} rejected the request: {message}")


class _Model(BaseModel):
    id: str = ""
    owned_by: str = ""


class ModelList(BaseModel):
    data: list[_Model]


class _TokenLogprob(BaseModel):
    token: str
    logprob: float


class _SampledToken(_TokenLogprob):
    top_logprobs: list[_TokenLogprob] = []


class _Logprobs(BaseModel):
    content: list[_SampledToken] | None = None
    # /v1/completions returns three parallel lists instead.
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []

    def to_tokens(self, alternative_count: int) -> Iterator[Token]:
        chat = [
            (sampled.token, sampled.logprob, [(other.token, other.logprob) for other in sampled.top_logprobs])
            for sampled in self.content or ()
        ]
        plain = zip(self.tokens, self.token_logprobs, map(dict.items, self.top_logprobs), strict=False)
        for token, logprob, top in chain(chat, plain):
            top_k = sorted(top, key=lambda item: -item[1])[:alternative_count]  # vLLM lists the sampled token first
            yield Token(token.encode(), logprob, tuple((other.encode(), value) for other, value in top_k))


class _ChoiceDelta(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # llama-server's name for `reasoning`


class _Choice(BaseModel):
    delta: _ChoiceDelta | None = None
    text: str | None = None  # /v1/completions only
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None


class _TokenDetails(BaseModel):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class _DraftMetrics(BaseModel):
    num_draft_tokens: int = 0
    num_accepted_draft_tokens: int = 0


_NO_DRAFT_METRICS = _DraftMetrics()


class _Metrics(BaseModel):
    speculative_decoding: _DraftMetrics | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int | None = None
    prompt_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None

    def to_usage(self, drafts: _DraftMetrics) -> Usage:
        prompt, completion = self.prompt_tokens_details, self.completion_tokens_details
        return Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens or 0,
            cached_tokens=(prompt and prompt.cached_tokens) or 0,
            reasoning_tokens=(completion and completion.reasoning_tokens) or 0,
            drafted_tokens=drafts.num_draft_tokens,
            accepted_tokens=drafts.num_accepted_draft_tokens,
        )


class _StreamError(BaseModel):
    message: str = ""
    code: int | str | None = None


class _Chunk(BaseModel):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    metrics: _Metrics | None = None  # vLLM only, sent with the final usage
    error: _StreamError | None = None  # may arrive at any point after the 200 status


class ChunkParser:
    """Parses a stream of server-sent events into deltas."""

    def __init__(self, name: str, alternative_count: int) -> None:
        self._name = name
        self._alternative_count = alternative_count
        self._usage = Usage()
        self._finish_reason: Literal["stop", "length"] | None = None
        self._sse_parser = SseParser(name)
        # Tokens of an incomplete character, whose text arrives with its last token.
        self._pending_tokens: list[Token] = []

    def parse_delta(self, received: bytes) -> Delta | None:
        """Merge the events in `received` into one delta, which lowers the per-token overhead under load."""
        text = reasoning = ""
        tokens: list[Token] = []
        usage, drafts = None, None
        events = self._sse_parser.parse_events(received)
        for chunk in [self._parse_chunk(data) for _, data in events if data.strip() not in _IGNORED_EVENT_DATA]:
            if chunk.usage:
                usage, drafts = chunk.usage, chunk.metrics and chunk.metrics.speculative_decoding
            for choice in chunk.choices:
                delta = choice.delta or _ChoiceDelta(content=choice.text)
                text += delta.content or ""
                reasoning += delta.reasoning or delta.reasoning_content or ""
                if choice.logprobs:
                    tokens += self._select_text_tokens(delta.content or "", choice.logprobs)
                if choice.finish_reason:
                    self._set_finish_reason(choice.finish_reason)
        if usage:
            self._usage = usage.to_usage(drafts or _NO_DRAFT_METRICS)
        return Delta(text, reasoning, tuple(tokens), usage=self._usage) if text or reasoning else None

    def build_finish_event(self, constrained: bool) -> FinishEvent:
        if self._finish_reason is None:
            raise BackendUnavailable(f"backend {self._name} closed the stream without a `finish_reason`")
        return FinishEvent(self._finish_reason, self._usage, self._name, constrained)

    def _select_text_tokens(self, text: str, logprobs: _Logprobs) -> list[Token]:
        """Return the tokens of `text`, excluding the reasoning and end-of-turn tokens that the server also lists."""
        tokens, self._pending_tokens = [*self._pending_tokens, *logprobs.to_tokens(self._alternative_count)], []
        while tokens and not tokens[-1].piece:
            self._pending_tokens.insert(0, tokens.pop())
        if not text:
            return []
        expected = text.encode()
        # A loaded server merges events, so one event may contain both reasoning and the start of the output.
        for candidates in (tokens, tokens[:-1]):
            pieces = [token.piece for token in candidates]
            start_index = bisect_left([0, *accumulate(map(len, pieces))], sum(map(len, pieces)) - len(expected))
            if b"".join(pieces[start_index:]) == expected:
                return candidates[start_index:]
        return tokens

    def _parse_chunk(self, event: bytes) -> _Chunk:
        try:
            chunk = _Chunk.model_validate_json(event)
        except ValidationError:
            raise BackendUnavailable(f"backend {self._name} sent a malformed stream event") from None
        if chunk.error:
            raise convert_http_error(self._name, chunk.error.code, chunk.error.message)
        return chunk

    def _set_finish_reason(self, finish_reason: str) -> None:
        if finish_reason not in ("stop", "length"):  # such as "abort", from a server that is shutting down
            raise BackendUnavailable(f"backend {self._name} returned the unexpected `finish_reason` {finish_reason!r}")
        self._finish_reason = "stop" if finish_reason == "stop" else "length"
