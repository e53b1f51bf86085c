"""Calibrates `min_confidence` for a target precision: the accuracy of the replies that skip review."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from serving.offline.evaluation.report import Trial, compute_leaf_accuracy

_MIN_PASSING_REPLIES = 5  # a smaller sample cannot estimate precision


@dataclass(frozen=True, slots=True)
class ThresholdEffect:
    """The count and mean accuracy of the valid replies that pass a confidence threshold."""

    passing_count: int
    reply_count: int
    precision: float | None


def find_threshold(trials: Sequence[Trial], precision: float, *, ordered: bool) -> float | None:
    """Return the lowest threshold that reaches `precision`: 0 if no threshold is needed, None if none reaches it."""
    candidates = {math.floor(value * 1000) / 1000 for value in map(_get_min_confidence, trials) if value is not None}
    for candidate in [0.0, *sorted(candidates)] if candidates else []:
        effect = measure_threshold_effect(trials, candidate, ordered=ordered)
        if effect.passing_count >= _MIN_PASSING_REPLIES and round(effect.precision or 0, 9) >= precision:
            return candidate
    return None


def measure_threshold_effect(trials: Sequence[Trial], threshold: float, *, ordered: bool) -> ThresholdEffect:
    valid = [trial for trial in trials if not trial.error]
    passing = [trial for trial in valid if (value := _get_min_confidence(trial)) is not None and value >= threshold]
    accuracies = [compute_leaf_accuracy(trial.score_leaves(ordered=ordered)) for trial in passing]
    return ThresholdEffect(len(passing), len(valid), fmean(accuracies) if accuracies else None)


def _get_min_confidence(trial: Trial) -> float | None:
    """Return the lowest leaf confidence of `trial`, or None if it needs review at any threshold."""
    return None if trial.confidence is None or trial.lossy else min(trial.confidence.values(), default=1)
