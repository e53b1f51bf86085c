"""Token sampling.

The order is: grammar mask, penalties, temperature, top-k, top-p, min-p. Each sample consumes the same count of random
numbers, and a draft token is accepted only if it equals the sampled token, so drafts cannot change a seeded output.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from serving.decoding.buffer import OutputBuffer
from serving.decoding.vocabulary import Logits
from serving.types.generation import SamplingParams


class Sampler:
    def __init__(self, sampling: SamplingParams) -> None:
        self._sampling = sampling
        penalties = (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty)
        self._has_penalties = penalties != (0, 0, 1)
        seed = None if sampling.seed is None else sampling.seed % 2**64
        self._rng = np.random.default_rng(seed) if sampling.temperature else None

    def sample_token(self, logits: Logits, output: OutputBuffer) -> int:
        if self._has_penalties:
            logits = self._apply_penalties(logits, output.tokens)
        if self._rng is None and output.allows_token(top_token := int(logits.argmax())):
            return top_token
        if (mask := output.compute_token_mask()) is not None:
            logits = np.where(mask, logits, np.float32(-np.inf))
        if self._rng is None:
            return int(logits.argmax())
        tokens, weights = self._filter_tokens(logits)
        # Gumbel-max sampling with exponential noise. Unlike inverse CDF sampling, it is rarely affected by rounding
        # errors in the logits, which vary with the batch size.
        noise = -np.log1p(-self._rng.random(len(logits), np.float32)[tokens])
        return int(tokens[(weights / np.maximum(noise, 1e-20)).argmax()])

    def _apply_penalties(self, logits: Logits, output_tokens: list[int]) -> Logits:
        sampling, counts = self._sampling, Counter(output_tokens)
        tokens, frequencies = np.fromiter(counts, np.intp), np.fromiter(counts.values(), np.float32)
        logits = logits.copy()
        repeated_logits = logits[tokens]
        penalty = max(sampling.repetition_penalty, 1e-6)  # a smaller value would overflow
        repeated_logits = np.where(repeated_logits > 0, repeated_logits / penalty, repeated_logits * penalty)
        logits[tokens] = repeated_logits - sampling.presence_penalty - sampling.frequency_penalty * frequencies
        return logits

    def _filter_tokens(self, logits: Logits) -> tuple[NDArray[np.intp], Logits]:
        """Return the tokens that pass top-k, top-p and min-p, and their weights, scaled to a maximum of 1."""
        sampling = self._sampling
        weights = np.exp((logits - logits.max()) / np.float32(max(sampling.temperature, 1e-6)))
        if 0 < sampling.top_k < len(weights):
            tokens = np.argpartition(weights, -sampling.top_k)[-sampling.top_k :]
        else:
            tokens = np.flatnonzero(weights > 0)
        weights = weights[tokens]
        if sampling.top_p < 1:
            total = float(weights.sum(dtype=np.float64))
            # Tokens below this threshold sum to less than the discarded tail, so only those above it are sorted.
            above = np.flatnonzero(weights >= (1 - sampling.top_p) * total / len(weights))
            order = above[np.argsort(-weights[above], kind="stable")]
            nucleus = order[: weights[order].cumsum(dtype=np.float64).searchsorted(sampling.top_p * total) + 1]
            tokens, weights = tokens[nucleus], weights[nucleus]
        if sampling.min_p:
            tokens, weights = tokens[likely := weights >= sampling.min_p], weights[likely]
        return tokens, weights


def compute_softmax(logits: Logits) -> Logits:
    weights: Logits = np.exp(logits - logits.max())
    weights /= weights.sum()
    return weights


def get_top_tokens(values: Logits, count: int) -> list[int]:
    """Return the indices of the `count` largest `values`, in descending order of value."""
    count = min(count, len(values))
    tokens = np.argpartition(values, -count)[-count:] if count else np.empty(0, np.intp)
    return [int(token) for token in tokens[np.argsort(-values[tokens])]]
