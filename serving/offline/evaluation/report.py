"""Aggregates the trials of one model and method into metrics. The Pydantic models define the JSON report."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from grammars import lossless_json
from grammars.errors import format_pointer
from serving.decoding.values.trees import get_pointer_pattern, is_choice
from serving.files.cases import Case
from serving.offline.evaluation.scoring import ABSENT, ScoredLeaf, compare_leaves


@dataclass(frozen=True, slots=True)
class Trial:
    case: Case
    value: Any  # if `error` is set: the raw output text, or None
    error: str | None
    retries: int
    seconds: float
    schema: Any = None
    confidence: dict[str, float] | None = None
    lossy: bool = False

    def score_leaves(self, *, ordered: bool = False) -> list[ScoredLeaf]:
        """Score each labelled leaf. If the trial failed, every leaf is incorrect, including expected nulls."""
        if not self.case.is_labelled:
            return []
        return compare_leaves(self.case.expected, ABSENT if self.error else self.value, self.schema, ordered=ordered)


class Latency(BaseModel):
    """Per-case latency in seconds, including retries."""

    mean: float
    p50: float
    p95: float


class CaseReport(BaseModel):
    id: str | int | None
    accuracy: float | None
    wrong: list[str]  # JSON Pointers
    input: Any
    expected: Any
    got: Any
    error: str | None
    seconds: float


class Score(BaseModel):
    model: str
    method: str
    cases: int
    valid: float
    valid_first_try: float
    accuracy: float | None  # mean leaf accuracy over the labelled cases
    exact: float | None  # fraction of the labelled cases with every leaf correct
    fields: dict[str, float]  # by JSON Pointer, with * for any index
    retries: int
    latency: Latency
    confusions: dict[str, dict[str, dict[str, int]]]  # per enum field: counts by expected, then actual value
    worst: list[CaseReport]
    results: list[CaseReport]  # every case, in order


class Report(BaseModel):
    version: Literal[1] = 1
    scores: list[Score]
    shortfalls: list[str]  # the thresholds that were missed


def compute_score(model: str, method: str, trials: Sequence[Trial], max_worst: int, *, ordered: bool = False) -> Score:
    scored_trials = [(trial, trial.score_leaves(ordered=ordered)) for trial in trials]
    accuracies = [compute_leaf_accuracy(leaves) for _, leaves in scored_trials if leaves]
    fields = defaultdict(list)
    confusions: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for trial, leaves in scored_trials:
        for leaf in leaves:
            fields[get_pointer_pattern(leaf.path)].append(leaf)
            if is_choice(trial.schema, leaf.path):
                expected = leaf.actual if leaf.is_correct else leaf.expected  # use the schema's letter case
                confusions[get_pointer_pattern(leaf.path)][_format_choice(expected)][_format_choice(leaf.actual)] += 1
    case_reports = [_build_case_report(trial, leaves) for trial, leaves in scored_trials]
    failures = [report for report in case_reports if report.error or report.wrong]
    failures.sort(key=lambda failure: (failure.error is None, failure.accuracy or 0))
    seconds = sorted(trial.seconds for trial in trials)
    return Score(
        model=model,
        method=method,
        cases=len(trials),
        valid=fmean(not trial.error for trial in trials),
        valid_first_try=fmean(not trial.error and not trial.retries for trial in trials),
        accuracy=fmean(accuracies) if accuracies else None,
        exact=fmean(accuracy == 1 for accuracy in accuracies) if accuracies else None,
        fields={pointer: compute_leaf_accuracy(leaves) for pointer, leaves in fields.items()},
        retries=sum(trial.retries for trial in trials),
        latency=Latency(mean=fmean(seconds), p50=_get_percentile(seconds, 50), p95=_get_percentile(seconds, 95)),
        confusions={field: {label: dict(row) for label, row in rows.items()} for field, rows in confusions.items()},
        worst=failures[:max_worst],
        results=case_reports,
    )


def find_shortfalls(scores: Sequence[Score], min_valid: float | None, min_accuracy: float | None) -> list[str]:
    """Return a message for each of `scores` that is below `min_valid` or `min_accuracy`."""
    messages = []
    for score in scores:
        for name, value, limit in (("valid rate", score.valid, min_valid), ("accuracy", score.accuracy, min_accuracy)):
            if limit is not None and round(value or 0, 9) < limit:  # rounding absorbs floating-point error
                messages.append(f"{score.model}, {score.method}: {name} {value or 0:.4g} is below {limit:g}")
    return messages


def compute_leaf_accuracy(leaves: Sequence[ScoredLeaf]) -> float:
    return fmean(leaf.is_correct for leaf in leaves)


def _build_case_report(trial: Trial, leaves: Sequence[ScoredLeaf]) -> CaseReport:
    case = trial.case
    return CaseReport(
        id=case.id,
        accuracy=compute_leaf_accuracy(leaves) if leaves else None,
        wrong=[format_pointer(leaf.path) for leaf in leaves if not leaf.is_correct],
        input=case.messages[-1].content if case.messages else case.input,
        expected=case.expected,
        got=trial.value,
        error=trial.error,
        seconds=trial.seconds,
    )


def _format_choice(choice: Any) -> str:
    return "(none)" if choice is ABSENT else lossless_json.dumps(choice)


def _get_percentile(sorted_values: Sequence[float], percent: int) -> float:
    """Return the nearest-rank percentile, which is always an element of `sorted_values`."""
    return sorted_values[math.ceil(len(sorted_values) * percent / 100) - 1]
