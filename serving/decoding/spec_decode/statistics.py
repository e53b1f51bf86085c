"""Per-tenant draft statistics: token frequencies by context, and learned feature weights."""

import math
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
Feature = tuple[Hashable, ...]  # a predictor of a token; the first item is the feature type
CandidateFeatures = dict[int, list[Feature]]

_MAX_GENERATION_ENTRIES = 20_000
_MAX_CONTEXT_ITEMS = 8
_LEARNING_RATE = 0.5
_BIAS = -1.5  # a candidate's score without features; "no candidate" scores 0
_PRIORS: dict[Feature, float] = {("hint",): 2.5, ("key",): 2.5, ("copy",): 1.5, ("field",): 1.0, ("anchor",): 1.0}
_PRIORS |= {("member",): 4.0, ("mentioned",): 2.0}


class _GenerationalCache(Generic[T]):
    """An approximate LRU cache with two generations, which avoids the cost of tracking access order."""

    def __init__(self) -> None:
        self._new: dict[Hashable, T] = {}
        self._old: dict[Hashable, T] = {}

    def get(self, key: Hashable) -> T | None:
        return self._new.get(key) or self._old.get(key)

    def put(self, key: Hashable, value: T) -> None:
        if len(self._new) >= _MAX_GENERATION_ENTRIES:
            self._old, self._new = self._new, {}
        self._new[key] = value


class FrequencyTable(Generic[T]):
    """The most frequent items in each context, in descending order of count."""

    def __init__(self) -> None:
        self._counts = _GenerationalCache[dict[T, int]]()

    def get(self, context: Hashable) -> dict[T, int]:
        return self._counts.get(context) or {}

    def record_item(self, context: Hashable, item: T) -> None:
        counts = self.get(context)
        count = counts.pop(item, 0) + 1
        if counts:
            # Ties go to the most recent item.
            counts = dict(sorted([(item, count), *counts.items()], key=lambda entry: -entry[1])[:_MAX_CONTEXT_ITEMS])
            if item not in counts:
                counts.popitem()
        counts[item] = count
        self._counts.put(context, counts)


class DraftStatistics:
    def __init__(self) -> None:
        self.tokens = FrequencyTable[int]()
        self.texts = FrequencyTable[bytes]()
        self.overhead = 0.0, 0.0  # decayed sums over passes: seconds that produced no token, and sampled tokens
        self.min_probability = 0.15  # acceptance probability below which a draft token is not proposed
        self.free_tokens = 3  # draft tokens that add almost no cost to the next pass
        self._weights = _GenerationalCache[tuple[float, float]]()  # per feature: weight and sum of squared errors

    def score_candidates(self, candidates: CandidateFeatures) -> dict[int, float]:
        """Return the acceptance probability of each token in `candidates`: a softmax over summed feature weights."""
        get = self._weights.get
        odds = {}
        for token, features in candidates.items():
            score = _BIAS
            for feature in features:
                score += entry[0] if (entry := get(feature)) else _PRIORS.get(feature, 0.0)
            odds[token] = math.exp(min(score, 30.0))
        total = 1.0 + sum(odds.values())
        return {token: value / total for token, value in odds.items()}

    def update_weights(self, candidates: CandidateFeatures, probabilities: dict[int, float], sampled: int) -> None:
        """Take one Adagrad step towards `sampled`, to keep the probabilities calibrated."""
        for token, features in candidates.items():
            error = (token == sampled) - probabilities[token]
            if abs(error) > 0.02:
                for feature in features:
                    weight, error_sum = self._weights.get(feature) or (_PRIORS.get(feature, 0.0), 0.1)
                    error_sum = min(error_sum + error * error, 100.0)  # capped to adapt to a new workload
                    self._weights.put(feature, (weight + _LEARNING_RATE * error / math.sqrt(error_sum), error_sum))
