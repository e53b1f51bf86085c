"""The engine-independent draft-and-verify loop. The caller runs the forward passes and owns the KV cache."""

import codecs
import logging
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from grammars.errors import JsonPath
from serving.decoding.buffer import OutputBuffer
from serving.decoding.guards import Edit, Guard
from serving.decoding.logits_processors import create_logits_processors
from serving.decoding.sampler import Sampler, compute_softmax, get_top_tokens
from serving.decoding.spec_decode import DraftPosition, DraftProposer, DraftSpan, DraftStatistics
from serving.decoding.values.scanner import State
from serving.decoding.vocabulary import Logits
from serving.types.generation import BackendRequest, Delta, Intervention, SamplingParams, Token, Usage

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class DraftState:
    """Speculative decoding state shared by the reasoning and answer decoders of one request."""

    enabled: bool = True
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Decoder:
    """Decodes into `output`. Call `start`, then `propose_draft` and `verify_draft` until `finish_reason` is set."""

    def __init__(
        self,
        request: BackendRequest,
        output: OutputBuffer,
        sampling: SamplingParams,
        draft_state: DraftState,
        is_reasoning_finished: Callable[[], bool] | None = None,
    ) -> None:
        """Pass `is_reasoning_finished` to decode a reasoning block. Verification stops once it returns True."""
        self.output, self.text = output, output.text
        self.output_processor = OutputProcessor(output, request.logprobs, is_reasoning=bool(is_reasoning_finished))
        self.finish_reason: Literal["stop", "length"] | None = None
        self._request = request
        self._draft_state = draft_state
        self._is_reasoning_finished = is_reasoning_finished or (lambda: False)
        self._sampler = Sampler(sampling)
        self._logits_processors = create_logits_processors(output, request)
        self._proposer: DraftProposer | None = None
        self._positions: list[DraftPosition] = []  # one per row of logits that the latest draft may get
        self._hint: int | None = None  # the first forced token that token healing omitted
        self._is_edited = False  # by the guard, in this step
        self._max_length = self._token_offset = 0
        self.guard = Guard(request, request.contract, self) if request.contract and output.is_json else None
        self._grammar = self.guard.grammar if self.guard else None

    def start_decoding(self, max_length: int, token_offset: int = 0) -> None:
        """Append the initial forced tokens.

        `max_length` limits the tokens in `output`. Its length plus `token_offset` is the completion token count.
        """
        self._max_length, self._token_offset = max_length, token_offset
        self._hint = self._append_forced_tokens()
        self._finish_step()

    def count_tokens(self, length: int) -> int:
        return self._token_offset + bisect_left(self.output.ends, length)

    def get_logprob(self, start: int, stop: int) -> float:
        return self.output_processor.get_logprob(start, stop)

    @property
    def stable_length(self) -> int:
        """The number of output tokens that no later edit can roll back."""
        length = self._get_processor_stable_length()
        length = len(self.output.tokens) if length is None else length
        return min(length, bisect_right(self.output.ends, self.guard.committed_length) - 1) if self.guard else length

    @property
    def _token_budget(self) -> int:
        return self._max_length - len(self.output.tokens)

    def propose_draft(self, statistics: DraftStatistics) -> list[DraftSpan]:
        """Return draft spans. An error only disables drafting, since a draft can reach otherwise unreachable states."""
        if not self._draft_state.enabled:
            return []
        request, output, length = self._request, self.output, len(self.output.tokens)
        try:
            if self._proposer is None:
                schema = request.contract and request.contract.schema
                self._proposer = DraftProposer(statistics, output, request.lookup_text, schema, self._get_enum_members)
            spans, self._positions = self._proposer.propose(
                self._hint, self._token_budget - 1, self._append_forced_tokens, self._should_stop_draft
            )
        except Exception:
            logger.exception("Drafting failed, and is disabled for this request")
            self._draft_state.enabled, self._proposer, spans = False, None, []
        finally:
            output.rollback_to(length)
        return spans

    def verify_draft(self, spans: list[DraftSpan], logits: Logits) -> None:
        """Sample a token from each row of `logits`, until one differs from the draft token in `spans`."""
        output, proposer, positions, self._positions = self.output, self._proposer, self._positions, []
        self._draft_state.drafted_tokens += sum(len(span.tokens) for span in spans)
        for index, row in enumerate(logits):
            for processor in self._logits_processors:
                row = processor.process_logits(row)
            if self._try_processor_edit(row):
                break
            token = self._sampler.sample_token(row, output)
            if proposer and positions:
                proposer.record_token(positions[index], token)
            if token in output.vocabulary.eog_tokens:
                self.finish_reason = "stop"
                break
            self.output_processor.record_logprob(token, row, required=self._is_logprob_required())
            if index == len(spans) or token != spans[index].tokens[0]:
                output.append_tokens([token])
                self._hint = self._append_forced_tokens()
                if proposer:
                    proposer.record_lookahead(positions[index + 1 :], logits[index + 1 :])
                break
            output.append_tokens(spans[index].tokens)
            self._hint = spans[index].hint
            self._draft_state.accepted_tokens += len(spans[index].tokens)
            if self._is_reasoning_finished() or (self._should_run_guard(token) and self._run_guard()):
                break
        if not self._is_reasoning_finished():
            self._finish_step()

    def update_draft_statistics(self) -> None:
        if self._proposer and self.finish_reason == "stop":
            self._proposer.record_output()

    def _should_stop_draft(self) -> bool:
        """Return whether the draft completes the output, or a value that is regenerated under the strict grammar."""
        is_strict = self.guard is not None and self._grammar is self._request.contract
        has_ended = self.output.is_complete or (is_strict and self.output.cursor.state is State.BEFORE_VALUE)
        return has_ended and self._get_processor_stable_length() is None

    def _get_enum_members(self, path: JsonPath) -> list[str]:
        return self.guard.get_constraints(path).enum_strings if self.guard else []

    def _get_processor_stable_length(self) -> int | None:
        """Return the stable token count if a logits processor may edit later tokens at the next step, else None."""
        lengths = (processor.get_stable_length() for processor in self._logits_processors)
        sent_count = self.output_processor.sent_count
        return min((length for length in lengths if length is not None and length >= sent_count), default=None)

    def _append_forced_tokens(self) -> int | None:
        is_stable = self._get_processor_stable_length() is None
        return self.output.append_forced_tokens(self._token_budget) if is_stable else None

    def _try_processor_edit(self, logits: Logits) -> bool:
        """Apply the first logits processor edit that the grammar accepts and that modifies no emitted token."""
        for processor in self._logits_processors:
            if self._grammar and (edit := processor.propose_edit(logits, self._grammar)):
                length = bisect_right(self.output.ends, edit.length) - 1
                if length >= self.output_processor.sent_count and self.output.try_rewrite(length, edit.text):
                    self.output_processor.record_edit(length, edit)
                    self._hint = self._append_forced_tokens()
                    return True
        return False

    def _is_logprob_required(self) -> bool:
        """Return whether the guard may need the next token's logprob: in an enum, or after an unescaped quote."""
        cursor = self.output.cursor
        if self.guard is None or cursor.state is State.AFTER_VALUE:
            return self.guard is not None and self.text.endswith(b'"')
        in_value = cursor.state is State.IN_STRING or cursor.state is State.IN_SCALAR
        return in_value and self.guard.get_constraints(cursor.path).may_be_enum

    def _should_run_guard(self, token: int) -> bool:
        """Return whether to run the guard: after each span, for draft invariance, except in an unconstrained string."""
        if self.guard is None:
            return False
        in_string = self.output.cursor.state is State.IN_STRING and b'"' not in self.output.vocabulary.pieces[token]
        return not (in_string and self.guard.get_constraints(self.output.cursor.path).allows_any_string)

    def _finish_step(self) -> None:
        if self._token_budget < 0 and not self._is_edited:
            self.output.rollback_to(self._max_length)  # forced tokens exceeded the limit
        self._run_guard()
        self._is_edited = False

    def _run_guard(self) -> bool:
        """Apply the guard's edits, and return whether the output was edited or has finished."""
        self._update_finish_reason()
        if self.guard:
            while edit := self.guard.get_next_edit(self.finish_reason):
                self._apply_guard_edit(edit)
            self.finish_reason = self.guard.finish_reason
        return self._is_edited or self.finish_reason is not None

    def _update_finish_reason(self) -> None:
        if self.finish_reason is None:
            is_exhausted = self._token_budget <= 0
            if self.output.is_complete and (self._get_processor_stable_length() is None or is_exhausted):
                self.finish_reason = "stop"
            elif is_exhausted:
                self.finish_reason = "length"

    def _apply_guard_edit(self, edit: Edit) -> None:
        """Apply `edit` in place, so that the KV cache of the preceding tokens stays valid."""
        output = self.output
        matcher = None if edit.grammar is self._grammar else edit.grammar.matcher(output.vocabulary.tokenizer)
        self.output_processor.record_edit(output.replace_suffix(edit.length, edit.text, matcher), edit)
        edited_length, self._grammar, self._is_edited, self.finish_reason = len(output.tokens), edit.grammar, True, None
        self._hint = self._append_forced_tokens() if self._token_budget > 0 else None
        output.rollback_to(max(self._max_length, edited_length))
        self._update_finish_reason()


class OutputProcessor:
    """Converts output tokens to deltas: incremental UTF-8 decoding, logprobs and pending interventions."""

    def __init__(self, output: OutputBuffer, logprobs: int | None, *, is_reasoning: bool = False) -> None:
        self.sent_count = len(output.tokens)  # sent tokens cannot be rolled back
        self.interventions: list[Intervention] = []
        self._output = output
        self._logprobs = None if is_reasoning else logprobs
        self._is_reasoning = is_reasoning
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scores: dict[int, Token] = {}  # sampled tokens, keyed by output index

    def record_logprob(self, token: int, logits: Logits, *, required: bool) -> None:
        """Record the logprob of `token` before it is appended, if the request asks for logprobs or `required`."""
        if self._logprobs is None and not required:
            return
        pieces, probabilities = self._output.vocabulary.pieces, compute_softmax(logits)

        def compute_logprob(token: int) -> float:
            return math.log(max(float(probabilities[token]), 1e-45))

        top_tokens = get_top_tokens(logits, self._logprobs or 0)
        alternatives = tuple((pieces[other], compute_logprob(other)) for other in top_tokens)
        self._scores[len(self._output.tokens)] = Token(pieces[token], compute_logprob(token), alternatives)

    def get_logprob(self, start: int, stop: int) -> float:
        ends = self._output.ends
        overlapping = range(bisect_right(ends, start) - 1, bisect_left(ends, stop))
        return sum(self._scores[index].logprob or 0.0 for index in overlapping if index in self._scores)

    def record_edit(self, length: int, edit: Edit) -> None:
        """Record the intervention and logprob of `edit`, which replaced the tokens from index `length`."""
        output = self._output
        for index in [index for index in self._scores if index >= length]:
            del self._scores[index]
        if edit.intervention:
            self.interventions.append(edit.intervention)
        if edit.logprob is not None and length < len(output.tokens):
            index = max(len(output.tokens) - 2, length)  # the last token may be only punctuation
            self._scores[index] = Token(output.vocabulary.pieces[output.tokens[index]], edit.logprob)

    def take_delta(self, stop: int, usage: Usage) -> Delta | None:
        """Return the unsent tokens before index `stop` as a delta of complete characters, or None if it is empty."""
        output, start, interventions = self._output, self.sent_count, tuple(self.interventions)
        self.sent_count, self.interventions = stop, []
        text = self._decoder.decode(output.text[output.ends[start] : output.ends[stop]])
        tokens: tuple[Token, ...] = ()
        if self._logprobs is not None:
            pieces = [output.vocabulary.pieces[token] for token in output.tokens[start:stop]]
            tokens = tuple(self._scores.pop(index, Token(piece, None)) for index, piece in enumerate(pieces, start))
        if not (text or tokens or interventions):
            return None
        if self._is_reasoning:
            return Delta(reasoning=text, interventions=interventions, usage=usage)
        return Delta(text, tokens=tokens, interventions=interventions, usage=usage)
