"""Applies the guard's edits on a server without rollback, by sending a new request with the retained prefix."""

import asyncio
import math
import sys
from bisect import bisect_right
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import replace

from grammars import Contract
from serving.decoding.guards import Edit, Guard
from serving.decoding.guards.enforcer import FinishReason
from serving.engine.reasoning_formats import is_reasoning_allowed
from serving.errors import BackendUnavailable, ContextLengthExceeded
from serving.types.generation import BackendRequest, Delta, FinishEvent, Token, Usage

StreamCompletion = Callable[[BackendRequest], AsyncGenerator[Delta | FinishEvent, None]]


async def generate_with_guard(
    stream_completion: StreamCompletion, request: BackendRequest, name: str
) -> AsyncGenerator[Delta | FinishEvent, None]:
    """Yield guarded JSON output. `stream_completion` must enforce each request's grammar after its `prefix`."""
    assert request.contract
    output = _ResumableOutput(request)
    guard = await asyncio.to_thread(Guard, request, request.contract, output)  # a new grammar is slow to parse
    # The guard needs the log-probability of a value that is not in the schema's enum.
    logprobs = 0 if request.logprobs is None and guard.grammar.deferred else request.logprobs

    async def apply_edits(finish_reason: FinishReason | None) -> bool:
        """Apply all pending edits. Return False if they invalidate the request in flight."""
        can_continue = True
        while True:
            if not can_continue:
                finish_reason = "length" if output.token_budget == 0 else None
            is_slow = request.on_limit == "close"
            get_edit = guard.get_next_edit
            edit = await asyncio.to_thread(get_edit, finish_reason) if is_slow else get_edit(finish_reason)
            if not edit:
                return can_continue
            output.apply_edit(edit)
            can_continue = can_continue and edit.stop is not None

    while not guard.finish_reason:
        resumed = output.build_resume_request(guard.grammar, logprobs)
        try:
            async with aclosing(stream_completion(resumed)) as events:
                async for event in events:
                    output.add_event(event)
                    if output.has_stopped_in_reasoning(resumed, event):
                        break
                    finished = isinstance(event, FinishEvent)
                    can_continue = await apply_edits(event.finish_reason if isinstance(event, FinishEvent) else None)
                    length = sys.maxsize if guard.is_desynchronized else guard.committed_length
                    if request.stream and (delta := output.release_delta(length)):
                        yield delta
                    if finished or not can_continue or guard.conflict or guard.finish_reason == "length":
                        break
                else:
                    raise BackendUnavailable(f"backend {name} closed the stream without a `finish_reason`")
        except ContextLengthExceeded:
            if resumed.prefix == request.prefix:
                raise
            await apply_edits("length")  # the prompt fit, so the output has filled the context
    final_delta = output.release_delta() or Delta(usage=output.usage)
    if final_delta.text or final_delta.reasoning or guard.interventions:
        yield replace(final_delta, interventions=guard.interventions)
    is_verified = not guard.is_desynchronized
    yield FinishEvent(guard.finish_reason, output.usage, name, guard_verified=is_verified, conflict=guard.conflict)


class _ResumableOutput:
    """Output accumulated across requests: a released prefix, and a suffix that can still be rolled back."""

    def __init__(self, request: BackendRequest) -> None:
        self.text = bytearray(request.prefix.encode())
        self.usage = Usage()
        self._request = request
        self._released_bytes = len(self.text)
        self._reasoning = ""
        self._has_logprobs = False
        self._tokens: list[Token] = []  # of the unreleased text
        self._usage_checkpoints = [(len(self.text), 0)]  # (byte length, completion tokens) after each delta
        self._previous_usage: Usage | None = None  # usage before the latest request

    @property
    def token_budget(self) -> int | None:
        limit = self._request.max_tokens
        return limit and max(limit - self.usage.completion_tokens, 0)

    def build_resume_request(self, grammar: Contract, logprobs: int | None) -> BackendRequest:
        self._previous_usage = self.usage if len(self._usage_checkpoints) > 1 else None
        prefix, self._has_logprobs = self.text.decode(), logprobs is not None
        budget = self.token_budget
        resumed = replace(self._request, contract=grammar, prefix=prefix, max_tokens=budget, logprobs=logprobs)
        self._request = replace(self._request, reasoning_tokens=0)  # only the first request may reason
        return resumed

    def has_stopped_in_reasoning(self, resumed: BackendRequest, event: Delta | FinishEvent) -> bool:
        """Return whether the model emitted EOS in the unconstrained reasoning block, which requires a new request."""
        stopped = isinstance(event, FinishEvent) and event.finish_reason == "stop"
        return stopped and is_reasoning_allowed(resumed) and not self.text and self.token_budget != 0

    def add_event(self, event: Delta | FinishEvent) -> None:
        """Append `event`. Prompt tokens are counted for the first request only."""
        usage, previous = event.usage, self._previous_usage
        self.usage = usage if previous is None else previous + replace(usage, prompt_tokens=0, cached_tokens=0)
        if isinstance(event, Delta):
            self.text += event.text.encode()
            self._reasoning += event.reasoning
            self._tokens += event.tokens
            self._usage_checkpoints.append((len(self.text), self.usage.completion_tokens))

    def count_tokens(self, length: int) -> int:
        """Return the token count of the first `length` bytes, interpolating linearly within a delta."""
        index = bisect_right(self._usage_checkpoints, (length, math.inf))
        if index in (0, len(self._usage_checkpoints)):  # within the prefix, or at the end
            return self._usage_checkpoints[max(index - 1, 0)][1]
        (start, before), (stop, after) = self._usage_checkpoints[index - 1 : index + 1]
        return before + math.ceil((length - start) / (stop - start) * (after - before))

    def get_logprob(self, start: int, stop: int) -> float:
        return sum(token.logprob or 0.0 for token in self._slice_tokens(start, stop))

    def apply_edit(self, edit: Edit) -> None:
        assert self._released_bytes <= edit.length <= len(self.text)
        stop, inserted_bytes = len(self.text) if edit.stop is None else edit.stop, len(edit.text)
        if self._has_logprobs:
            inserted_tokens = [Token(edit.text, edit.logprob)] if edit.text else []
            suffix_tokens = self._slice_tokens(stop) if edit.stop else ()
            self._tokens = [*self._slice_tokens(0, edit.length), *inserted_tokens, *suffix_tokens]
        if edit.stop is None:
            kept_count = self.count_tokens(edit.length)
            token_count = kept_count + math.ceil(inserted_bytes / 2)
            checkpoints = [(edit.length, kept_count), (edit.length + inserted_bytes, token_count)]
            max_tokens = self._request.max_tokens or sys.maxsize
            self.usage = replace(self.usage, completion_tokens=min(token_count, max_tokens))
        else:
            shift = edit.length + inserted_bytes - stop
            checkpoints = [(end + shift, count) for end, count in self._usage_checkpoints if end >= stop]
        self._usage_checkpoints[bisect_right(self._usage_checkpoints, (edit.length, math.inf)) :] = checkpoints
        self.text[edit.length : stop] = edit.text

    def release_delta(self, length: int = sys.maxsize) -> Delta | None:
        """Release the first `length` bytes, rounded down to a character and token boundary."""
        stop = min(length, len(self.text))
        if self._request.logprobs is not None:
            stop = self._usage_checkpoints[max(bisect_right(self._usage_checkpoints, (stop, math.inf)) - 1, 0)][0]
        while stop < len(self.text) and self.text[stop] & 0xC0 == 0x80:
            stop -= 1
        stop = max(stop, self._released_bytes)
        if stop == self._released_bytes and not self._reasoning:
            return None
        tokens = () if self._request.logprobs is None else tuple(self._slice_tokens(0, stop))
        usage = replace(self.usage, completion_tokens=min(self.count_tokens(stop), self.usage.completion_tokens))
        delta = Delta(self.text[self._released_bytes : stop].decode(), self._reasoning, tokens, usage=usage)
        self._tokens, self._released_bytes, self._reasoning = [*self._slice_tokens(stop)], stop, ""
        return delta

    def _slice_tokens(self, start: int, stop: int = sys.maxsize) -> Iterator[Token]:
        """Yield the tokens of bytes [start, stop), clipped to that range. An empty token belongs to the next byte."""
        offset = self._released_bytes
        for token in self._tokens:
            if offset >= stop:
                return
            piece = token.piece[max(start - offset, 0) : stop - offset]
            if piece or (offset >= start and not token.piece):
                yield token if piece == token.piece else Token(piece, token.logprob)
            offset += len(token.piece)
