"""Builds a valid attempt's `Result`, with its confidence, spans and review flag."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from serving.decoding.values import scanner
from serving.pipeline.attempt import PendingAttempt
from serving.pipeline.request import RequestRecord, Result
from serving.types.generation import Intervention, Token


def build_result(pending: PendingAttempt, record: RequestRecord) -> Result:
    settings, contract, tokens = pending.request.settings, pending.request.contract, pending.stream.output.tokens
    interventions, raw_text = list(dict.fromkeys(pending.interventions)), pending.stream.output.text
    if pending.is_repaired:
        interventions.append(Intervention("repaired", ""))
    scored_text = pending.text if pending.is_repaired else raw_text
    confidence = compute_leaf_probabilities(scored_text, tokens) if settings.needs_confidence else None
    lossy_pointers = {intervention.pointer for intervention in interventions if intervention.lossy}
    if confidence:
        confidence = {pointer: score for pointer, score in confidence.items() if pointer not in lossy_pointers}
    spans = {pointer: span for pointer, span in pending.grounding.spans.items() if pointer not in lossy_pointers}
    spans |= contract.spans(pending.text) if contract and contract.verbatim else {}
    is_lossy = any(each.needs_review for each in interventions)
    return Result(
        text=pending.text,
        value=pending.value,
        data=pending.data,
        model=record.model,
        backend=record.backend,
        usage=record.usage,
        attempts=len(record.attempts),
        interventions=tuple(interventions),
        truncated=contract is None and pending.stream.finish_event.finish_reason == "length",
        reasoning="".join(delta.reasoning for delta in pending.stream.deltas),
        tokens=pending.get_final_tokens(),
        confidence=confidence,
        needs_review=needs_review(confidence, settings.min_confidence, is_lossy=is_lossy),
        spans=spans if spans or (contract and contract.verbatim) else None,
        warnings=contract.warnings if contract else (),
    )


def compute_leaf_probabilities(text: str, tokens: Sequence[Token]) -> dict[str, float] | None:
    """Multiply the probabilities of the tokens that overlap each leaf. Return None if `tokens` lack `text`."""
    data = text.encode()
    offset = b"".join(token.piece for token in tokens).find(data)  # past a code fence, where one was removed
    if offset < 0:
        return None
    ends = list(accumulate(len(token.piece) for token in tokens))
    probabilities = {}
    for pointer, start, stop in scanner.iter_leaves(data):
        overlapping = tokens[bisect_right(ends, offset + start) : bisect_left(ends, offset + stop) + 1]
        # A forced token has no log-probability, since it was not sampled.
        probabilities[pointer] = min(1.0, math.exp(sum(token.logprob or 0.0 for token in overlapping)))
    return probabilities


def needs_review(confidence: dict[str, float] | None, min_confidence: float | None, *, is_lossy: bool) -> bool | None:
    """Return whether review is needed, or None without a loss or `min_confidence`. A missing `confidence` fails."""
    if is_lossy or min_confidence is None:
        return is_lossy or None
    return confidence is None or min(confidence.values(), default=1) < min_confidence
