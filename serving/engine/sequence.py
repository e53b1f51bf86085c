"""One request in the engine: its prompt, KV cache slot, reasoning and answer phases, and output events."""

from collections.abc import Callable
from typing import Literal

from serving.decoding.buffer import OutputBuffer
from serving.decoding.decoder import Decoder, DraftState
from serving.decoding.spec_decode import DraftSpan
from serving.decoding.vocabulary import Logits
from serving.engine.cache import KVCacheSlot
from serving.engine.reasoning import ReasoningState
from serving.engine.reasoning_formats import is_reasoning_allowed
from serving.engine.template import Prompt
from serving.errors import ServingError
from serving.types.generation import BackendRequest, Delta, FinishEvent, Intervention, Usage

SequenceEvent = Delta | FinishEvent | ServingError

_MIN_DELTA_TOKENS = 24  # without streaming, waking the event loop at each step would only slow decoding


class Sequence:
    def __init__(
        self,
        request: BackendRequest,
        prompt: Prompt,
        answer: OutputBuffer,
        *,
        context: int,
        backend: str,
        emit: Callable[[SequenceEvent], None],
    ) -> None:
        self.request = request
        self.emit = emit
        self.prefix_token_ids = list(prompt.tokens)  # all tokens before the current decoder's output
        self.slot: KVCacheSlot | None = None
        self.cached_tokens: int | None = None
        self.cancelled = False
        self._backend = backend
        self._prompt_tokens = len(self.prefix_token_ids) + len(answer.tokens)
        token_budget = min(context - self._prompt_tokens, request.max_tokens or context)
        self._max_length = self._prompt_tokens + token_budget
        self._reasoning: ReasoningState | None = None  # None once the answer starts
        self._reasoning_tokens = 0
        is_open, is_unconstrained = prompt.is_reasoning_open, not (request.contract or answer.tokens)
        # Under a grammar, the model cannot open a reasoning block by itself.
        if prompt.reasoning_format and (is_open or is_reasoning_allowed(request) or is_unconstrained):
            self._reasoning = ReasoningState(prompt.reasoning_format, answer.vocabulary, request, is_open, token_budget)
        self._draft_state = DraftState()
        # Created now even if reasoning comes first, so that the engine thread does not build the guard.
        self.decoder = self._answer_decoder = Decoder(request, answer, request.sampling, self._draft_state)
        self._start_decoder()

    def __len__(self) -> int:
        return len(self.prefix_token_ids) + len(self.decoder.output.tokens)

    @property
    def finish_reason(self) -> Literal["stop", "length"] | None:
        return self.decoder.finish_reason

    def get_tokens(self, start: int = 0) -> list[int]:
        return self.prefix_token_ids[start:] + self.decoder.output.tokens[max(start - len(self.prefix_token_ids), 0) :]

    def verify_draft(self, spans: list[DraftSpan], logits: Logits) -> None:
        self.decoder.verify_draft(spans, logits)
        if self._reasoning and (self.finish_reason == "stop" or self._reasoning.is_finished()):
            self._advance_phase(self._reasoning)

    def emit_output(self) -> None:
        """Emit the tokens that can no longer be rolled back, and a `FinishEvent` if the sequence has finished."""
        decoder, guard = self.decoder, self.decoder.guard
        if reason := decoder.finish_reason:
            decoder.output_processor.interventions += guard.interventions if guard else ()
            self._emit_delta(length := len(decoder.output.tokens))
            usage, conflict = self._get_usage(length), guard.conflict if guard else None
            self.emit(FinishEvent(reason, usage, self._backend, guard_verified=bool(guard), conflict=conflict))
            decoder.update_draft_statistics()
            return
        length = (self._reasoning or decoder).stable_length
        if length - decoder.output_processor.sent_count >= (1 if self.request.stream else _MIN_DELTA_TOKENS):
            self._emit_delta(length)

    def _start_decoder(self) -> None:
        if state := self._reasoning:
            self.decoder = Decoder(self.request, state.output, state.sampling, self._draft_state, state.is_finished)
        else:
            self.decoder = self._answer_decoder
        prefix_length = len(self.prefix_token_ids)
        self.decoder.start_decoding(self._max_length - prefix_length, prefix_length - self._prompt_tokens)

    def _advance_phase(self, reasoning: ReasoningState) -> None:
        """Switch from the probe token to the reasoning block, or from either to the answer."""
        opening = [] if reasoning.is_open else reasoning.try_open_block()
        self.prefix_token_ids += opening
        if not (opening and reasoning.budget):
            processor = self.decoder.output_processor
            if 0 < reasoning.budget <= len(reasoning.output.tokens):
                processor.interventions.append(Intervention("reasoning_cut", ""))
            block = reasoning.close_block(processor.sent_count) if reasoning.is_open else []
            self._emit_delta(len(reasoning.output.tokens))
            self.prefix_token_ids += block
            self._reasoning = None
        del self.prefix_token_ids[self._max_length :]
        self._reasoning_tokens = len(self.prefix_token_ids) - self._prompt_tokens
        self._start_decoder()

    def _emit_delta(self, stop: int) -> None:
        if delta := self.decoder.output_processor.take_delta(stop, self._get_usage(stop)):
            self.emit(delta)

    def _get_usage(self, output_length: int) -> Usage:
        # The tokens that close a truncated value may exceed the limit, and are not counted.
        completion_tokens = min(len(self.prefix_token_ids) + output_length, self._max_length) - self._prompt_tokens
        return Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=completion_tokens,
            cached_tokens=min(self.cached_tokens or 0, self._prompt_tokens),
            reasoning_tokens=completion_tokens if self._reasoning else self._reasoning_tokens,
            drafted_tokens=self._draft_state.drafted_tokens,
            accepted_tokens=self._draft_state.accepted_tokens,
        )
