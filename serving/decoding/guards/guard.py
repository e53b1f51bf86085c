"""The guard of one output: schema enforcement, repetition limits, and truncation at the token limit."""

from collections import Counter

from grammars import Contract
from serving.decoding.guards.edits import Edit, PartialOutput
from serving.decoding.guards.enforcer import FinishReason, SchemaEnforcer
from serving.decoding.guards.repetition import MAX_REPETITION_BYTES, exceeds_repetition_limit
from serving.decoding.guards.truncation import JsonTruncator
from serving.types.generation import BackendRequest, Intervention

_MAX_EDITS_PER_OFFSET = 40  # a model that reverts this many edits is in a loop


class Guard(SchemaEnforcer):
    def __init__(self, request: BackendRequest, contract: Contract, output: PartialOutput) -> None:
        super().__init__(request, contract, output)
        can_truncate = request.on_limit == "close"
        self._truncator = JsonTruncator(output, contract, self._strict_matcher, request) if can_truncate else None
        self._next_repetition_check = MAX_REPETITION_BYTES
        self._edit_counts = Counter[int]()  # by offset

    @property
    def committed_length(self) -> int:
        """The byte length of the output prefix that no edit can change, and that is therefore safe to stream."""
        length = self._committed_length
        return min(length, self._truncator.committed_length) if self._truncator else length

    @property
    def interventions(self) -> tuple[Intervention, ...]:
        return tuple(dict.fromkeys(intervention for _, intervention in self._interventions))

    def get_next_edit(self, finish_reason: FinishReason | None = None) -> Edit | None:
        """Return the next edit, or None, given the backend's `finish_reason`. Call again after applying the edit."""
        truncator = self._truncator
        edit = self._find_edit(finish_reason == "stop")
        if len(self._text) >= self._next_repetition_check:
            self._next_repetition_check = len(self._text) + MAX_REPETITION_BYTES // 16
            if exceeds_repetition_limit(self._text, self.index.raw_text):
                finish_reason = "length"
        if not edit and self._has_excess_digits():
            finish_reason = "length"
        if truncator and not (edit or self.finish_reason or self.is_desynchronized):
            if finish_reason == "length" or truncator.is_budget_exhausted:
                edit, finish_reason = self._truncate_output(truncator), "length"
            elif self._request.stream:
                truncator.advance_committed_length()
        if edit:
            self._edit_counts[edit.length] += 1
            if self._edit_counts[edit.length] > _MAX_EDITS_PER_OFFSET:
                edit, finish_reason = None, "length"
        self.grammar = edit.grammar if edit else self.grammar
        self.finish_reason = None if edit else self.finish_reason or finish_reason
        return edit

    def _truncate_output(self, truncator: JsonTruncator) -> Edit | None:
        if not (truncation := truncator.plan_truncation(self.committed_length)):
            return None
        length, suffix, pointers = truncation
        self._record_truncation(length, suffix, pointers)
        return Edit(length, suffix, self._relaxed_grammar)
