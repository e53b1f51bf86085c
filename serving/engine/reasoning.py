"""The reasoning block before a model's answer: its boundaries, token budget and sampling parameters."""

from bisect import bisect_left
from dataclasses import replace

from serving.decoding.buffer import OutputBuffer
from serving.decoding.vocabulary import Vocabulary
from serving.engine.reasoning_formats import ReasoningFormat, is_reasoning_allowed
from serving.types.generation import BackendRequest, SamplingParams

_DEFAULT_BUDGET_TOKENS = 2048


class ReasoningState:
    """Reasoning block state. Unless the prompt opens the block, a probe token detects whether the model opens it."""

    def __init__(
        self, tags: ReasoningFormat, vocabulary: Vocabulary, request: BackendRequest, is_open: bool, token_budget: int
    ) -> None:
        self.output = OutputBuffer(vocabulary)
        self.is_open = is_open
        self.budget = _compute_budget(request, token_budget)
        self._reasoning_format = tags
        self._end_tag = tags.end.encode()
        self._sampling = request.sampling

    @property
    def sampling(self) -> SamplingParams:
        requested = self._sampling
        if not self.is_open:
            return SamplingParams()
        if requested.temperature:
            return requested
        # Greedy reasoning falls into repetition loops. These are Qwen's recommended settings.
        return replace(requested, temperature=0.6, top_p=0.95, top_k=20, seed=requested.seed or 0)

    @property
    def stable_length(self) -> int:
        """The number of tokens that cannot be part of the end tag, which may be generated one byte per token."""
        return len(self.output.tokens) - len(self._end_tag)

    def is_finished(self) -> bool:
        output = self.output
        if not output.tokens:
            return False
        last = output.vocabulary.special_tokens.get(output.tokens[-1], output.text[-2 * len(self._end_tag) :])
        return not self.is_open or self._end_tag in last or len(output.tokens) >= self.budget

    def try_open_block(self) -> list[int]:
        """Roll back the probe token. Return the block's opening tokens if it was the first of them, else []."""
        opening = self.output.vocabulary.tokenize_continuation(self._reasoning_format.opening.encode())
        self.is_open = self.output.tokens[:1] == opening[:1]
        self.output.rollback_to(0)
        return opening if self.is_open else []

    def close_block(self, sent_count: int) -> list[int]:
        """Strip the end tag from the output, and return its tokens followed by the template's closing tokens."""
        output = self.output
        reasoning_text = output.text.partition(self._end_tag)[0]
        output.rollback_to(max(bisect_left(output.ends, len(reasoning_text)), sent_count))
        del output.text[len(reasoning_text) :]  # the last token may overlap the end tag
        return output.tokens + output.vocabulary.tokenize_continuation(self._reasoning_format.closing.encode())


def _compute_budget(request: BackendRequest, token_budget: int) -> int:
    if not is_reasoning_allowed(request):
        return 0
    if request.reasoning_tokens is None:
        return min(_DEFAULT_BUDGET_TOKENS, token_budget // 2)
    # With `max_tokens`, the caller has divided the budget. Without it, reserve part of the context for the answer.
    return request.reasoning_tokens if request.max_tokens else min(request.reasoning_tokens, token_budget * 3 // 4)
