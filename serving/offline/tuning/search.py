"""Searches for a more accurate task configuration.

Cases are split into three sets. Examples come from the *pool*, and candidates are compared on the *validation* set.
Only the original task and the best candidate run on the *held-out* set, so its metrics are unbiased.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from grammars import Violation, lossless_json
from serving.config import TaskConfig
from serving.decoding.values.trees import get_pointer_pattern
from serving.errors import InvalidRequest
from serving.files.cases import Case
from serving.offline.evaluation.run import get_input_key
from serving.offline.tuning.examples import count_case_bytes, select_diverse_examples
from serving.offline.tuning.runner import CandidateRunner, RunResult
from serving.offline.tuning.threshold import ThresholdEffect, find_threshold, measure_threshold_effect
from serving.offline.tuning.verbatim import find_copied_fields, mark_verbatim
from serving.pipeline.prompts.tasks import Task

_MIN_CASES = 10
_MIN_TRIALS = 3
_HELD_OUT_FRACTION = _VALIDATION_FRACTION = 0.3
_BASELINE_TIME_FRACTION, _INITIAL_TIME_FRACTION = 0.2, 0.22  # upper bounds on the time budget of the first two runs
_MAX_EXAMPLES = 20
_MAX_NEAREST_EXAMPLES = 8


@dataclass(frozen=True, slots=True)
class TuningOptions:
    seconds: float
    precision: float
    max_example_bytes: int  # per prompt
    nearest: bool  # whether examples are retrieved per input by similarity
    can_mark_verbatim: bool  # False for a class: an annotated copy of its schema would lose its validators
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Candidate:
    examples: tuple[Case, ...]
    verbatim: frozenset[str]  # JSON Pointer patterns
    nearest: int | None = None


@dataclass(frozen=True, slots=True)
class TuningResult:
    before: RunResult  # both on the same held-out cases
    after: RunResult
    changes: dict[str, Any]  # task keys to update; empty if the candidate is no better
    candidate: Candidate
    candidate_count: int
    copied_fields: list[str]  # the fields whose labels are substrings of their inputs
    min_confidence: float | None  # 0 if no threshold is needed; None if no threshold reaches the precision
    effect: ThresholdEffect | None  # measured on the held-out set


class TaskSearch:
    def __init__(self, task: Task, cases: Sequence[Case], options: TuningOptions, runner: CandidateRunner) -> None:
        self._task, self._options, self._runner = task, options, runner
        self._examples = [Case(input=ex.input, messages=ex.messages, expected=ex.output) for ex in task.examples]
        self._held_out, self._validation, self._pool = self._split_cases(cases)
        self._copied = find_copied_fields([*self._examples, *self._pool, *self._validation], task.contract.schema)
        self._runs: list[tuple[Candidate, RunResult]] = []
        self._deadline = 0.0

    async def run_search(self) -> TuningResult:
        options, ordered, started = self._options, self._runner.ordered, time.monotonic()
        self._deadline = started + options.seconds
        deadline = started + options.seconds * _BASELINE_TIME_FRACTION
        before = await self._run_or_raise("the original task", self._task.config, self._held_out, deadline)
        del self._held_out[len(before.trials) :]
        await self._try_candidates()

        best, validation_run = self._get_best_run()
        if best.nearest:  # the search is over, so validation cases can be examples too
            examples = (*self._examples, *self._pool, *filter(self._has_valid_label, self._validation))
            best = replace(best, examples=examples)
        config = self._build_config(best)
        after = await self._run_or_raise("the tuned task", config, self._held_out, self._deadline)
        before = before.take_first(len(after.trials))
        threshold = find_threshold(validation_run.trials, options.precision, ordered=ordered)
        changes, effect = {}, None
        if after.accuracy > before.accuracy and after.valid_rate >= before.valid_rate:
            changes = self._build_changes(best) | ({"min_confidence": threshold} if threshold else {})
        if threshold is not None:
            effect = measure_threshold_effect(after.trials, threshold or config.min_confidence or 0, ordered=ordered)
        return TuningResult(before, after, changes, best, len(self._runs), [*self._copied], threshold, effect)

    async def _try_candidates(self) -> None:
        """Try candidates in order of expected gain, since the time budget may expire after any step."""
        initial = self._build_initial_candidate()
        deadline = time.monotonic() + self._options.seconds * _INITIAL_TIME_FRACTION
        run = await self._run_or_raise("examples", self._build_config(initial), self._validation, deadline)
        self._runs.append((initial, run))
        self._pool += filter(self._has_valid_label, self._validation[len(run.trials) :])  # no time to evaluate them
        del self._validation[len(run.trials) :]

        unmarked = replace(initial, verbatim=frozenset())
        if initial.verbatim and (control := await self._try_candidate("no verbatim strings", unmarked)):
            useful = (key for key in initial.verbatim if self._score_field(run, key) >= self._score_field(control, key))
            await self._try_candidate("some verbatim strings", replace(initial, verbatim=frozenset(useful)))
        best = self._get_best_run()[0]
        if best.nearest:
            await self._try_candidate("fewer examples", replace(best, nearest=max(best.nearest // 2, 1)))
            return
        await self._try_hard_examples(best)
        best = self._get_best_run()[0]
        first_half = best.examples[: max(len(best.examples) // 2, 1)]
        await self._try_candidate("fewer examples", replace(best, examples=first_half))
        unused = self._list_unused_cases(best)
        await self._try_candidate("other examples", replace(best, examples=self._select_examples(unused)))

    def _build_initial_candidate(self) -> Candidate:
        verbatim = frozenset(self._copied if self._options.can_mark_verbatim else ())
        if not self._options.nearest:
            return Candidate(self._select_examples(self._pool), verbatim)
        examples = (*self._examples, *self._pool)
        median_bytes = sorted(map(count_case_bytes, examples))[len(examples) // 2]
        # Use half the byte budget: these examples are prefilled for each input, and may exceed the median size.
        example_count = self._options.max_example_bytes // 2 // median_bytes
        return Candidate(examples, verbatim, min(max(example_count, 1), _MAX_NEAREST_EXAMPLES))

    async def _try_hard_examples(self, candidate: Candidate) -> None:
        """Evaluate the pool cases that `candidate` fails as few-shot examples, since they are the most informative."""
        cases = self._list_unused_cases(candidate)[: len(self._validation)]
        if cases and self._fits_time_budget(run_count=2):
            config = self._build_config(candidate)
            run = await self._runner.evaluate_candidate("unused cases", config, cases, self._search_deadline)
            ranked = sorted(zip(run.accuracies, cases, strict=False), key=lambda pair: pair[0]) if run else []
            failed = [case for accuracy, case in ranked if accuracy < 1][: max(len(candidate.examples) // 2, 1)]
            examples = self._select_examples([*candidate.examples, *cases], failed)
            await self._try_candidate("failed cases as examples", replace(candidate, examples=examples))

    async def _try_candidate(self, step: str, candidate: Candidate) -> RunResult | None:
        """Run `candidate` on the validation set. Return None if it is a duplicate or does not finish in time."""
        is_new = candidate.examples and all(candidate != previous for previous, _ in self._runs)
        if not (is_new and self._fits_time_budget(run_count=1)):
            return None
        config = self._build_config(candidate)
        run = await self._runner.evaluate_candidate(step, config, self._validation, self._search_deadline)
        if run is None or len(run.trials) < len(self._validation):
            return None
        self._runs.append((candidate, run))
        return run

    def _get_best_run(self) -> tuple[Candidate, RunResult]:
        """Return the most accurate candidate and its run. Ties go to the candidate with fewer examples."""

        def get_rank(entry: tuple[Candidate, RunResult]) -> tuple[float, int]:
            candidate, run = entry
            return round(run.accuracy, 9), -(candidate.nearest or len(candidate.examples))

        return max(self._runs, key=get_rank)

    @property
    def _search_deadline(self) -> float:
        """The latest time at which the final held-out run can start."""
        return self._deadline - 1.25 * self._get_best_run()[1].estimate_seconds(len(self._held_out))

    def _fits_time_budget(self, run_count: int) -> bool:
        run_seconds = self._get_best_run()[1].estimate_seconds(len(self._validation))
        return time.monotonic() + run_count * run_seconds < self._search_deadline

    def _score_field(self, run: RunResult, field: str) -> int:
        leaves = (leaf for trial in run.trials for leaf in trial.score_leaves(ordered=self._runner.ordered))
        return sum(1 if leaf.is_correct else -1 for leaf in leaves if get_pointer_pattern(leaf.path) == field)

    def _list_unused_cases(self, candidate: Candidate) -> list[Case]:
        return [case for case in self._pool if all(case is not example for example in candidate.examples)]

    def _select_examples(self, pool: Sequence[Case], preferred: Sequence[Case] = ()) -> tuple[Case, ...]:
        """Select examples from `pool`, after the task's existing examples and `preferred`."""
        schema, byte_budget = self._task.contract.schema, self._options.max_example_bytes
        return tuple(select_diverse_examples(pool, schema, _MAX_EXAMPLES, byte_budget, [*self._examples, *preferred]))

    def _build_changes(self, candidate: Candidate) -> dict[str, Any]:
        paths = [self._copied[name] for name in candidate.verbatim]
        changes = {"schema": mark_verbatim(self._task.contract.schema, paths)} if paths else {}
        examples = [case.to_example().to_dict() for case in candidate.examples]
        return changes | {"examples": examples, "nearest": candidate.nearest}

    def _build_config(self, candidate: Candidate) -> TaskConfig:
        fields = self._task.config.model_dump(by_alias=True, exclude_unset=True, exclude={"examples"})
        return TaskConfig.model_validate(fields | self._build_changes(candidate))

    def _split_cases(self, cases: Sequence[Case]) -> tuple[list[Case], list[Case], list[Case]]:
        """Split `cases` into held-out, validation and pool sets, disjoint from each other and the task's examples."""
        distinct = {get_input_key(case): case for case in cases if case.is_labelled}
        for case in self._examples:
            distinct.pop(get_input_key(case), None)
        shuffled = list(distinct.values())
        if len(shuffled) < _MIN_CASES:
            raise InvalidRequest(
                f"tuning requires at least {_MIN_CASES} distinct labelled cases that are not already the task's "
                f"examples, got {len(shuffled)}"
            )
        Random(self._options.seed).shuffle(shuffled)
        held_out_end = round(len(shuffled) * _HELD_OUT_FRACTION)
        validation_end = round(len(shuffled) * (_HELD_OUT_FRACTION + _VALIDATION_FRACTION))
        pool = [case for case in shuffled[validation_end:] if self._has_valid_label(case)]
        if not any(count_case_bytes(case) <= self._options.max_example_bytes for case in pool):
            raise InvalidRequest(
                f"no case is usable as an example: that requires a complete label that matches the schema, and at most "
                f"{self._options.max_example_bytes:,} bytes including the input"
            )
        return shuffled[:held_out_end], shuffled[held_out_end:validation_end], pool

    def _has_valid_label(self, case: Case) -> bool:
        try:
            self._task.contract.validate(lossless_json.dumps(case.expected))
        except Violation:
            return False
        return True

    async def _run_or_raise(self, step: str, config: TaskConfig, cases: Sequence[Case], deadline: float) -> RunResult:
        run = await self._runner.evaluate_candidate(step, config, cases, deadline)
        if run is None or len(run.trials) < _MIN_TRIALS:
            budget = f"{self._options.seconds / 60:g} minutes"
            raise InvalidRequest(f"fewer than {_MIN_TRIALS} cases finished with a budget of {budget}: raise --minutes")
        return run
