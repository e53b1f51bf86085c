"""Few-shot binary classification, in model calls separate from generation.

A small model needs the examples. Paraphrased prompts misclassify different texts.
"""

import math
import re
import tomllib
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import grammars
from grammars import Contract
from serving.errors import ContextLengthExceeded, InvalidRequest
from serving.router import Router
from serving.types.generation import BackendRequest, Delta, FinishEvent, Message, Token

_MAX_OUTPUT_TOKENS = 100
_MAX_SUBJECT_LENGTH = 400  # characters
_LABELS = (b"yes", b"no")
_ODDS_MARGIN = 5  # odds within this factor of the threshold's odds trigger the fallback


@dataclass(frozen=True, slots=True)
class Classification:
    is_positive: bool
    probability: float | None  # of a yes, if the backend gives probabilities
    finish_event: FinishEvent


@dataclass(frozen=True, slots=True)
class BinaryClassifier:
    """Classifies whether a text is an instance of a subject."""

    instructions: str
    template: str  # of a question, with `{subject}` and `{text}`
    # The subject, the text, its description (in all examples or in none), and the label.
    examples: Sequence[tuple[str, str, str, bool]]
    threshold: float  # the minimum probability for a positive label
    fallback: "BinaryClassifier | None" = None  # a paraphrased prompt

    async def classify_text(self, router: Router, model: str, tenant: str, subject: str, text: str) -> Classification:
        """Classify `text`. Near the threshold, also run `fallback`; the more confident result decides."""
        first = await self._classify_once(router, model, tenant, subject, text)
        odds_ratio = self._compute_odds_ratio(first.probability or 0)
        if not (self.fallback and 1 / _ODDS_MARGIN < odds_ratio < _ODDS_MARGIN):
            return first
        try:
            second = await self.fallback.classify_text(router, model, tenant, subject, text)
        except ContextLengthExceeded:
            return first
        if second.probability is not None:
            odds_ratio *= self.fallback._compute_odds_ratio(second.probability)
        usage = first.finish_event.usage + second.finish_event.usage
        return Classification(odds_ratio >= 1, first.probability, replace(second.finish_event, usage=usage))

    def _compute_odds_ratio(self, probability: float) -> float:
        """Return the odds of `probability` divided by the odds of `threshold`."""
        threshold = self.threshold
        return probability * (1 - threshold) / ((1 - probability) * threshold) if probability < 1 else math.inf

    async def _classify_once(self, router: Router, model: str, tenant: str, subject: str, text: str) -> Classification:
        """Run one classification. Without logprobs, use the generated label; a missing label counts as positive."""
        messages = [Message("system", self.instructions)]
        for example_subject, example_text, description, yes in self.examples:
            answer = f"It is {description}.\n" * bool(description) + ("Yes" if yes else "No")
            messages += [self._render_question(example_subject, example_text), Message("assistant", answer)]
        messages.append(self._render_question(subject[:_MAX_SUBJECT_LENGTH], text))
        contract = _compile_answer_contract(has_description=bool(self.examples[0][2]))
        request = BackendRequest(tuple(messages), contract, max_tokens=_MAX_OUTPUT_TOKENS, tenant=tenant)
        with_logprobs = replace(request, logprobs=5, reasoning_tokens=0)
        try:
            *events, finish_event = await _collect_events(router, model, with_logprobs)
        except ContextLengthExceeded:
            raise
        except InvalidRequest:  # some servers refuse those two fields, which the caller never asked for
            *events, finish_event = await _collect_events(router, model, request)
        assert isinstance(finish_event, FinishEvent)
        deltas = [event for event in events if isinstance(event, Delta)]
        if not (word := re.search(r"\b(Yes|No)\W*\Z", "".join(delta.text for delta in deltas))):
            return Classification(True, None, finish_event)
        probability = _compute_positive_probability([token for delta in deltas for token in delta.tokens])
        is_positive = word[1] == "Yes" if probability is None else probability >= self.threshold
        return Classification(is_positive, probability, finish_event)

    def _render_question(self, subject: str, text: str) -> Message:
        return Message("user", self.template.format(subject=subject, text=text))


def load_classifier(name: str) -> BinaryClassifier:
    """Load the few-shot prompt `prompts/{name}.toml`."""
    fields = tomllib.loads((files("serving.pipeline.prompts") / f"{name}.toml").read_text(encoding="utf-8"))
    if "fallback" in fields:
        fields["fallback"] = load_classifier(fields["fallback"])
    fields["examples"] = tuple(map(tuple, fields["examples"]))
    return BinaryClassifier(**fields)


def split_identifier(name: str) -> str:
    """Convert a camel-case or snake-case `name` to lowercase words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name).lower()


async def _collect_events(router: Router, model: str, request: BackendRequest) -> list[Delta | FinishEvent]:
    async with aclosing(router.generate(model, request)) as events:
        return [event async for event in events]


@cache
def _compile_answer_contract(*, has_description: bool) -> Contract:
    """Compile the answer schema. Its description has no `maxLength`, since truncation makes the label random."""
    return grammars.regex(r"It is [^\n]+\n" * has_description + "(Yes|No)")


def _compute_positive_probability(tokens: Sequence[Token]) -> float | None:
    last = next((token for token in reversed(tokens) if token.piece.strip().lower() in _LABELS), None)
    yes, no = (
        sum(math.exp(logprob) for piece, logprob in last.alternatives if piece.strip().lower() == word) if last else 0
        for word in _LABELS
    )
    return yes / (yes + no) if yes + no else None
