"""Validates one attempt's output: schema, repair, grounding, conflicts and tool calls."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import Any

from grammars import Violation
from serving.decoding.grounding.checker import GroundingResult
from serving.decoding.grounding.conflicts import find_changed_values, find_possible_conflicts, is_conflict_confirmed
from serving.decoding.guards.repetition import is_repetition_loop
from serving.decoding.values import scanner
from serving.errors import Attempt, OutputLimit, ServingError, ValueConflict
from serving.pipeline.output_stream import OutputStream, create_checker
from serving.pipeline.request import Request
from serving.pipeline.tool_calls import ToolCallValidator
from serving.types.generation import Conflict, Delta, Intervention, Token

_MAX_PROBLEM_COUNT = 10
_MAX_PROBLEM_LENGTH = 400  # validators quote the value, which may be most of the reply
_TRUNCATION_PROBLEM = "the reply reached the token limit before it was complete"


class PendingAttempt:
    def __init__(self, request: Request, tool_validator: ToolCallValidator, *, is_last: bool) -> None:
        self.request, self._tool_validator, self._index = request, tool_validator, request.build_index()
        self.stream = OutputStream(request, self._index, tool_validator, is_last=is_last)
        self.grounding = GroundingResult()
        self.text = ""  # after repair and grounding
        self.value: Any = None
        self.data: Any = None
        self.is_repaired = self._is_truncated = self._is_conflict_final = False
        self._conflict_interventions: list[Intervention] = []  # to input values that another attempt copied
        self.conflict: Conflict | None = None

    @property
    def is_repetition_loop(self) -> bool:
        return self._is_truncated and self.request.is_json and is_repetition_loop(self.text, self._index)

    @property
    def is_final(self) -> bool:
        """Whether a retry would fail identically, since it has the same input and token budget."""
        return self._is_conflict_final or (self._is_truncated and not self.is_repetition_loop)

    @property
    def interventions(self) -> list[Intervention]:
        """All interventions, excluding grounding interventions on a value that already has a lossy intervention."""
        earlier = [each for delta in self.stream.deltas for each in delta.interventions] + self._conflict_interventions
        lossy_pointers = {intervention.pointer for intervention in earlier if intervention.lossy}
        later = [
            each
            for each in self.grounding.interventions
            if each.pointer not in lossy_pointers or each.kind == "respelt"
        ]
        corrected = {each.pointer for each in later if each.kind == "respelt" and each.pointer not in lossy_pointers}
        return [*(each for each in earlier if each.kind != "respelt" or each.pointer not in corrected), *later]

    def validate_output(self, model: str, rejected: Sequence[str]) -> Attempt:
        """Validate the output. `rejected` contains the earlier outputs that received retry feedback."""
        self.text = self.value = self.data = raw = self.stream.output.text
        self.conflict = self.stream.finish_event.conflict
        self._is_conflict_final = self.conflict is not None
        problems = (_format_conflict(self.conflict),) if self.conflict else self._find_validation_errors()
        if rejected and not problems and self.request.is_json:
            problems = self._check_changed_values(rejected)
        return Attempt(raw, problems, model, self.stream.finish_event.backend)

    def find_possible_conflicts(self) -> list[Conflict]:
        """Return input values that the model may have altered to satisfy a constraint shown in the prompt."""
        contract = self.request.contract
        if not (contract and self.stream.finish_event.guard_verified):
            return []
        originals = {each.pointer: each.wanted for each in self.interventions if each.kind == "overridden"}
        conflicts = find_possible_conflicts(contract, self.data, self._index, originals)
        prompt = self.request.prompt
        is_suspect = conflicts and prompt.render_without_constraints(contract) != prompt.render_messages()
        return conflicts if is_suspect else []

    def check_tool_calls(self) -> tuple[str, ...]:
        clamped_pointers = self.grounding.clamped_pointers
        return self._tool_validator.find_problems(self.data, self.interventions, clamped_pointers, self._index)

    def resolve_conflicts(
        self, candidates: Sequence[Conflict], unconstrained_interventions: Sequence[Intervention]
    ) -> tuple[str, ...]:
        """Resolve the `candidates` that the guard rejected when regenerating without constraints in the prompt."""
        for candidate, intervention in product(candidates, unconstrained_interventions):
            is_same_value = intervention.lossy and intervention.pointer == candidate.pointer
            if not (is_same_value and is_conflict_confirmed(candidate, intervention.wanted or "")):
                continue
            if intervention.kind == "nulled" and self._replace_with_null(intervention.pointer):
                self._conflict_interventions.append(intervention)
            elif self.request.settings.on_conflict == "force":
                overridden = Intervention("overridden", intervention.pointer, intervention.wanted)
                self._conflict_interventions.append(overridden)
            else:
                self.conflict, self._is_conflict_final = replace(candidate, text=intervention.wanted or ""), True
                return (_format_conflict(self.conflict),)
        return ()

    def _replace_with_null(self, pointer: str) -> bool:
        before, text = self.text, self.text.encode()
        leaf = next(leaf for leaf in scanner.iter_leaves(text) if leaf.pointer == pointer)
        nulled = (text[: leaf.start] + b"null" + text[leaf.stop :]).decode()
        if self._can_replace_text(nulled) and not self._validate_text(nulled):
            self.text = nulled
        else:
            self._validate_text(before)
        return self.text is nulled

    def _check_changed_values(self, rejected: Sequence[str]) -> tuple[str, ...]:
        is_forced = self.request.settings.on_conflict == "force"
        for pointer, input_value, is_null in find_changed_values(rejected, self.data, self._index):
            if not (is_null or is_forced):
                self.conflict = Conflict(pointer, self._find_violated_keyword(rejected, pointer), input_value)
                return (f"{pointer or 'the value'}: the input gives {input_value}, which must not be changed",)
            intervention = Intervention("nulled" if is_null else "overridden", pointer, input_value)
            self._conflict_interventions.append(intervention)
        return ()

    def _find_violated_keyword(self, rejected: Sequence[str], pointer: str) -> str:
        """Return the keyword that `rejected[0]` violates, preferably at `pointer`."""
        assert self.request.contract
        try:
            self.request.contract.check(rejected[0])
        except Violation as violation:
            return max(violation.problems, key=lambda problem: problem.pointer == pointer).keyword
        return "validator"

    def _find_validation_errors(self) -> tuple[str, ...]:
        if self.request.contract is None:
            return ()
        problems = self._validate_text(self.text, ground=True)
        if self.stream.finish_event.finish_reason == "length":
            # `12` is valid even if it is a prefix of `123`. A closing bracket or quote proves completeness.
            is_closed = self.request.is_json and self.text.rstrip().endswith(("}", "]", '"'))
            self._is_truncated = bool(problems) or not is_closed
            return (_TRUNCATION_PROBLEM,) if self._is_truncated else ()
        if problems and not self.stream.finish_event.constrained and self.request.is_json:
            from serving.decoding.values.repair import repair_json  # most servers never need it

            new_text = repair_json(self.text)
            if new_text is not None and new_text != self.text and self._can_replace_text(new_text):
                self.text, self.is_repaired = new_text, True
                return self._validate_text(new_text, ground=True)
        return problems

    def _can_replace_text(self, new_text: str) -> bool:
        return self.request.revisable or new_text.startswith(self.stream.sent.text)

    def _ground_output(self) -> tuple[str, ...]:
        """Correct the numbers and dates of `text`, before the caller's validators run."""
        self.grounding = grounding = create_checker(self.request, self._index).check_reply(self.text, self.data)
        if grounding.conflict:
            self.conflict, self._is_conflict_final = grounding.conflict, True
            return (_format_conflict(grounding.conflict),)
        locations = (pointer or "the value" for pointer in grounding.missing_pointers)
        return tuple(f"{location}: this must be stated in the input" for location in locations)

    def _validate_text(self, text: str, *, ground: bool = False) -> tuple[str, ...]:
        assert self.request.contract
        try:
            self.data = self.request.contract.check(text)
            if ground and self.request.is_json and (problems := self._ground_output()):
                return problems
            if ground and self.grounding.edits:
                self.text = text = self.grounding.apply_edits(text)
                self.data = self.request.contract.check(text)
            self.value = self.request.contract.convert_value(text, self.data)
        except Violation as violation:
            return tuple(str(problem)[:_MAX_PROBLEM_LENGTH] for problem in violation.problems[:_MAX_PROBLEM_COUNT])
        return ()

    def get_error(self) -> ServingError | None:
        """Return the error to raise if this attempt is the last, or None for an ordinary validation failure."""
        if conflict := self.conflict:
            message = f'{_format_conflict(conflict)}. Widen the schema, allow null, or set on_conflict to "force"'
            return ValueConflict(message, pointer=conflict.pointer, keyword=conflict.keyword, text=conflict.text)
        if not self._is_truncated:
            return None
        limit = self.request.settings.max_tokens
        is_limit_reached = limit is not None and self.stream.finish_event.usage.completion_tokens >= limit
        cause = f"max_tokens ({limit})" if is_limit_reached else "the model's remaining context"
        message = f"the value exceeds {cause}: allow more tokens"
        if self.is_repetition_loop:
            message = "the model entered a repetition loop inside the value: add `examples`, or change `model`"
        if self.request.is_json and self.stream.finish_event.constrained and self.request.settings.on_limit == "error":
            message += ', or set on_limit to "close"'
        return OutputLimit(message, text=self.text, param="max_tokens")

    def get_unstreamed_delta(self) -> Delta | None:
        """Return the suffix of a valid output that has not been streamed."""
        sent_text = self.stream.sent.text
        if not self.request.stream or sent_text == self.text or not self.text.startswith(sent_text):
            return None
        return Delta(self.text[len(sent_text) :], tokens=self.get_final_tokens()[len(self.stream.sent.tokens) :])

    def get_final_tokens(self) -> tuple[Token, ...]:
        """Return the tokens of `text`, or no tokens if a step other than grounding modified it."""
        tokens, raw_text = self.stream.output.tokens, self.stream.output.text
        if self.text == raw_text:
            return tokens
        is_grounded = not self.is_repaired and self.grounding.apply_edits(raw_text) == self.text
        return _edit_tokens(tokens, self.grounding.edits) if is_grounded else ()


def _format_conflict(conflict: Conflict) -> str:
    text, location = conflict.text[:_MAX_PROBLEM_LENGTH], conflict.pointer or "the value"
    return f"the input gives {text!r} for {location}, which the schema's {conflict.keyword} forbids"


def _edit_tokens(tokens: Sequence[Token], edits: Sequence[tuple[int, int, bytes]]) -> tuple[Token, ...]:
    """Merge the tokens that overlap each edited byte range into one token with the new text."""
    edited, ends = list(tokens), list(accumulate(len(token.piece) for token in tokens))
    for start, stop, replacement in reversed(edits) if tokens else ():
        first, last = bisect_right(ends, start), bisect_left(ends, stop) + 1
        piece, offset = b"".join(token.piece for token in edited[first:last]), ends[first - 1] if first else 0
        logprob = sum(token.logprob or 0.0 for token in edited[first:last])
        edited[first:last] = [Token(piece[: start - offset] + replacement + piece[stop - offset :], logprob)]
    return tuple(edited)
