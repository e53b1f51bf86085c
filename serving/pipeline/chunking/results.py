"""Builds the result for the whole input from the chunks' results and their merged value."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from grammars import Contract, Violation, lossless_json
from grammars.errors import format_pointer
from serving.decoding.grounding.text import Span
from serving.decoding.values.trees import iter_leaves
from serving.errors import Attempt, ValidationFailed
from serving.pipeline.chunking.chunks import Chunk
from serving.pipeline.chunking.merging import ItemKey, MergedValue
from serving.pipeline.request import Request, Result
from serving.pipeline.results import needs_review
from serving.types.generation import Intervention, Usage

ChunkResult = tuple[Chunk, Result]


def merge_chunk_results(
    request: Request,
    chunk_results: Sequence[ChunkResult],
    merged: MergedValue,
    rejected_items: Iterable[ItemKey],
    usage: Usage,
) -> Result:
    """Build the `Result` for `request`, which covers the whole input. `usage` is summed over all model calls."""
    assert request.contract
    results = [result for _, result in chunk_results]
    interventions, spans, confidence = _collect_annotations(chunk_results, merged)
    dropped = [Intervention("dropped", format_pointer(path), item) for path, item in rejected_items]
    interventions = list(dict.fromkeys(interventions + merged.interventions + dropped))
    losses = {each.pointer: each for each in interventions if each.lossy}
    text = lossless_json.dumps(merged.value)
    value = _validate_value(request.contract, text, results[0], [*map(str, losses.values())])

    scores = None
    if all(result.confidence is not None for result in results):
        excluded = losses.keys() | merged.disagreements.keys()
        scores = {pointer: probability for pointer, probability in confidence.items() if pointer not in excluded}
    is_marked = bool(merged.disagreements) or any(each.needs_review for each in interventions)
    return Result(
        text=text,
        value=value,
        data=merged.value,
        model=results[0].model,
        backend=results[0].backend,
        usage=usage,
        attempts=max(result.attempts for result in results),
        interventions=tuple(interventions),
        confidence=scores,
        needs_review=needs_review(scores, request.settings.min_confidence, is_lossy=is_marked),
        spans=spans if spans or request.contract.verbatim else None,
        warnings=request.contract.warnings,
        disagreements=merged.disagreements or None,
    )


def _collect_annotations(
    chunk_results: Sequence[ChunkResult], merged: MergedValue
) -> tuple[list[Intervention], dict[str, Span], dict[str, float]]:
    """Return the interventions, spans and confidence of the leaves that were kept, and every lossy intervention."""
    merged_leaves = _index_leaves(merged.value)
    interventions, spans, confidence = list[Intervention](), dict[str, Span](), dict[str, float]()
    grounded_pointers = set[str]()
    for chunk_index, (chunk, result) in enumerate(chunk_results):
        chunk_leaves, kept_pointers = _index_leaves(result.data), {}
        for pointer, leaf in chunk_leaves.items():
            if (target := merged.map_pointer(chunk_index, pointer)) in merged_leaves and merged_leaves[target] == leaf:
                kept_pointers[pointer] = target
        for each in result.interventions:
            if each.lossy or each.pointer in kept_pointers or each.pointer not in chunk_leaves:
                interventions.append(replace(each, pointer=merged.map_pointer(chunk_index, each.pointer)))
        marked_pointers = {each.pointer for each in result.interventions if each.needs_review}
        for pointer, target in kept_pointers.items():
            if result.spans and pointer in result.spans:
                if target not in spans or merged.source_chunks.get(target) == chunk_index:
                    spans[target] = chunk.map_span(result.spans[pointer])
                if pointer not in marked_pointers:
                    grounded_pointers.add(target)
            if result.confidence and pointer in result.confidence:
                confidence.setdefault(target, result.confidence[pointer])
    # A value is grounded if it occurs in any chunk that returned it.
    kept = [each for each in interventions if each.kind != "ungrounded" or each.pointer not in grounded_pointers]
    return kept, spans, confidence


def _validate_value(contract: Contract, text: str, first_result: Result, losses: list[str]) -> Any:
    try:
        return contract.validate(text)
    except Violation as violation:
        problems = (*map(str, violation.problems), *losses)
        message = f"the value merged from all chunks is invalid: {'; '.join(problems)}"
        attempt = Attempt(text, problems, first_result.model, first_result.backend)
        raise ValidationFailed(message, attempts=[attempt]) from violation


def _index_leaves(value: Any) -> dict[str, Any]:
    return {format_pointer(path): leaf for path, leaf in iter_leaves(value)}
