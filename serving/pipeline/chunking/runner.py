"""Runs one request for each chunk of a long input, concurrently, and merges the results."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from grammars import Contract
from grammars.errors import JsonPath
from grammars.schema.subschemas import get_subschemas
from serving.backoff import retry_on_overload
from serving.decoding.values.trees import get_comparison_key, get_enum_values, is_tuple, iter_leaves
from serving.errors import ContextLengthExceeded, OutputLimit, ServingError, TooLarge, ValidationFailed, ValueConflict
from serving.pipeline import journaling, null_detection
from serving.pipeline.chunking.chunks import Chunk, Chunker
from serving.pipeline.chunking.layout import build_schema_hints
from serving.pipeline.chunking.merging import ItemKey, MergedValue, MergeInput
from serving.pipeline.chunking.partial_schema import build_partial_schema
from serving.pipeline.chunking.results import ChunkResult, merge_chunk_results
from serving.pipeline.classifier import BinaryClassifier, Classification, load_classifier, split_identifier
from serving.pipeline.contracts.schema_cache import TenantSchemaCache
from serving.pipeline.ordering import map_ordered
from serving.pipeline.pipeline import Pipeline
from serving.pipeline.request import Request, RequestRecord, Result
from serving.pipeline.results import build_result
from serving.types.generation import Message, Usage
from serving.types.inputs import is_blank

RequestBuilder = Callable[[Contract, str], Awaitable[Request]]  # from a chunk's schema and text

_DEFAULT_CHUNK_BYTES = 2000  # about 450 tokens; a small model omits more items in a longer chunk
_MIN_CHUNK_LENGTH = 200  # characters
_MAX_CHUNK_COUNT = 10_000
_MAX_CONCURRENCY = 8
_MAX_LOOKAHEAD = 2  # see `map_ordered`; an engine favours short prompts, so many later chunks would starve a long one
# An overload must not discard the finished chunks, so each chunk retries for up to two minutes.
_retry_on_overload = partial(retry_on_overload, max_retries=60, max_delay_seconds=2)
_INSTRUCTION = "The text is one part of a longer one. Write null, or an empty list, for what this part does not say."
_MAX_ITEM_LENGTH = 400  # characters; a longer one is a passage, which is kept
_ITEM_CLASSIFIER = load_classifier("item_filter")


async def run_in_chunks(pipeline: Pipeline, request: Request, build_request: RequestBuilder) -> Result:
    """Run `request`, which has the whole input, in chunks. The journal records only `request`."""
    assert request.contract
    record = RequestRecord(request, pipeline.config.resolve_model_name(request.settings.model))
    try:
        contracts = TenantSchemaCache(pipeline.contracts, request.caller.tenant)
        chunk_contract = await contracts.compile_schema(build_partial_schema(request.contract.schema), "schema")
        runner = await asyncio.to_thread(_ChunkRunner, pipeline, request, chunk_contract, build_request)
        record.result = await runner.run_request()
        return record.result
    except ServingError as error:
        record.error, record.attempts = error, list(error.attempts) if isinstance(error, ValidationFailed) else []
        raise
    finally:
        if pipeline.journal and (record.result or record.error):
            journaling.write_merged_record(pipeline.journal, pipeline.tasks, record)


class _ChunkRunner:
    def __init__(
        self, pipeline: Pipeline, request: Request, chunk_contract: Contract, build_request: RequestBuilder
    ) -> None:
        """Initialize by scanning the whole input. This blocks, so call it in a worker thread."""
        assert request.contract
        self._pipeline, self._request, self._text = pipeline, request, request.input_text
        self._schema, self._build_request = request.contract.schema, partial(build_request, chunk_contract)
        self._model = pipeline.config.resolve_model_name(request.settings.model)
        self._reminder = "" if request.task else _build_field_reminder(chunk_contract.schema)  # a task has a template
        self._usage = Usage()
        self._chunker = Chunker(self._text, build_schema_hints(self._schema))
        default_size = _DEFAULT_CHUNK_BYTES * len(self._text) // len(self._text.encode(errors="replace"))
        self._chunks = self._split_chunk(Chunk(0, len(self._text)), request.settings.part_size or default_size)
        self._document_index = request.build_index()
        _ = self._document_index.inferred_conventions, self._document_index.years  # cache them off the event loop

    async def run_request(self) -> Result:
        # The value is null only if every chunk is negative: a later page of an invoice may be classified as negative.
        subject = null_detection.get_subject(self._request.contract)
        if subject and not (decision := await self._classify_chunks(subject, self._chunks)).is_positive:
            record = RequestRecord(self._request, self._model, usage=self._usage)
            return build_result(null_detection.build_null_attempt(record, decision), record)
        results = _remove_contained_chunks(await self._run_chunks(self._chunks))
        rejected_items = await self._find_rejected_items(results)
        chunks, values = [chunk for chunk, _ in results], [result.data for _, result in results]
        locale = self._request.settings.locale
        merge_input = MergeInput(self._document_index, self._schema, chunks, values, locale, set(rejected_items))
        merged = await asyncio.to_thread(MergedValue, merge_input)
        if overlap_values := await self._run_overlaps(chunks, sorted(merged.unresolved_overlaps)):
            merged = await asyncio.to_thread(MergedValue, replace(merge_input, overlap_values=overlap_values))
        return await asyncio.to_thread(merge_chunk_results, self._request, results, merged, rejected_items, self._usage)

    def _split_chunk(self, chunk: Chunk, size: int) -> list[Chunk]:
        chunks = [each for each in self._chunker.split_span(chunk.span, size) if not self._is_blank(each)]
        if len(chunks) > _MAX_CHUNK_COUNT:
            message = f"`part_size` splits the input into {len(chunks):,} parts, and the limit is {_MAX_CHUNK_COUNT:,}"
            raise TooLarge(message, param="part_size")
        return chunks

    def _is_blank(self, chunk: Chunk) -> bool:
        return is_blank(self._text[chunk.start : chunk.stop])

    async def _classify_chunks(self, subject: str, chunks: list[Chunk]) -> Classification:
        """Return the first positive decision, or else the one with the highest probability."""

        async def classify_chunk(chunk: Chunk) -> Classification:
            text = chunk.get_text(self._text)
            try:
                return await self._classify_text(null_detection.RELEVANCE_CLASSIFIER, subject, text)
            except ContextLengthExceeded:
                if not (size := _get_reduced_size(chunk)):
                    raise
            return await self._classify_chunks(subject, await asyncio.to_thread(self._split_chunk, chunk, size))

        decisions = []
        async with aclosing(map_ordered(classify_chunk, chunks, _MAX_CONCURRENCY, _MAX_LOOKAHEAD)) as outcomes:
            async for _, decision in outcomes:
                if decision.is_positive:
                    return decision
                decisions.append(decision)
        return max(decisions, key=lambda decision: decision.probability or 0)

    async def _find_rejected_items(self, results: list[ChunkResult]) -> list[ItemKey]:
        """Return the items classified as negative. A small model lists false positives if a chunk has few items."""

        def collect_subjects() -> dict[ItemKey, str]:
            return {
                (path, item): subject
                for chunk, result in results
                for path, subject, item in _find_list_items(self._schema, chunk.get_text(self._text), result.data)
            }

        async def classify_item(key: ItemKey) -> Classification:
            return await self._classify_text(_ITEM_CLASSIFIER, subjects[key], key[1])

        subjects = await asyncio.to_thread(collect_subjects)
        async with aclosing(map_ordered(classify_item, subjects, _MAX_CONCURRENCY)) as outcomes:
            return [key async for key, decision in outcomes if not decision.is_positive]

    async def _classify_text(self, classifier: BinaryClassifier, subject: str, text: str) -> Classification:
        router, tenant = self._pipeline.router, self._request.caller.tenant
        classify = partial(classifier.classify_text, router, self._model, tenant, subject, text)
        decision = await _retry_on_overload(classify)
        self._usage += decision.finish_event.usage
        return decision

    async def _run_chunks(self, chunks: list[Chunk]) -> list[ChunkResult]:
        async with aclosing(map_ordered(self._run_chunk, chunks, _MAX_CONCURRENCY, _MAX_LOOKAHEAD)) as outcomes:
            return [result async for _, results in outcomes for result in results]

    async def _run_chunk(self, chunk: Chunk) -> list[ChunkResult]:
        """Run the request for `chunk`, splitting it again if it exceeds the model's context length."""
        try:
            return [(chunk, await self._generate_result(chunk))]
        except ServingError as error:
            if not self._request.should_split(error) or not (size := _get_reduced_size(chunk)):
                error.args = (f"in characters {chunk.start:,} to {chunk.stop:,} of the text: {error}",)
                raise
        return await self._run_chunks(await asyncio.to_thread(self._split_chunk, chunk, size))

    async def _run_overlaps(self, chunks: list[Chunk], indices: list[int]) -> dict[int, Any]:
        """Return the value of the text that each chunk in `indices` shares with the previous chunk."""

        async def run_overlap(index: int) -> Result | None:
            overlap = replace(chunks[index], stop=chunks[index - 1].stop)
            try:
                return None if self._is_blank(overlap) else await self._generate_result(overlap)
            except (ContextLengthExceeded, OutputLimit, ValidationFailed, ValueConflict):
                return None  # the items stay marked as ambiguous

        async with aclosing(map_ordered(run_overlap, indices, _MAX_CONCURRENCY, _MAX_LOOKAHEAD)) as outcomes:
            return {index: result.data async for index, result in outcomes if result}

    async def _generate_result(self, chunk: Chunk) -> Result:
        request = await self._build_request(chunk.get_text(self._text))
        *earlier, last = request.prompt.turns
        instructions = request.prompt.instructions
        prompt = replace(
            request.prompt,
            turns=(*earlier, Message("user", last.content + self._reminder)),
            instructions=(*instructions, "\n\n" if instructions else "", _INSTRUCTION),
        )
        request = replace(request, prompt=prompt, is_chunk=True, document_index=self._document_index)
        result = await _retry_on_overload(partial(self._pipeline.run, request))
        self._usage += result.usage
        return result


def _build_field_reminder(schema: Any) -> str:
    """Return the fields of `schema` to append to the input: a small model ignores distant field descriptions."""
    fields = {name: field for each in get_subschemas(schema, ()) for name, field in each.get("properties", {}).items()}
    descriptions = {name: each.get("description") if isinstance(each, dict) else None for name, each in fields.items()}
    lines = "".join(f"\n- {name}: {text}" if text else f"\n- {name}" for name, text in descriptions.items())
    return lines and f"\n\nFind only this in the text above:{lines}"


def _get_reduced_size(chunk: Chunk) -> int:
    """Return the split size for a `chunk` that exceeded the context length, or 0 if it is too short to split."""
    length = chunk.stop - chunk.start
    can_split = length + chunk.header_length >= 2 * _MIN_CHUNK_LENGTH and length >= _MIN_CHUNK_LENGTH
    return length * 2 // 3 if can_split else 0


def _remove_contained_chunks(results: Iterable[ChunkResult]) -> list[ChunkResult]:
    """Remove from `results` each chunk contained in another, which can occur after a chunk is split again."""
    remaining: list[ChunkResult] = []
    for chunk, result in results:
        if not remaining or chunk.stop > remaining[-1][0].stop:
            while remaining and remaining[-1][0].start >= chunk.start:
                remaining.pop()
            remaining.append((chunk, result))
    return remaining


def _find_list_items(schema: Any, text: str, value: Any) -> Iterator[tuple[JsonPath, str, str]]:
    """Yield `(list_path, subject, item)` for each short string that `value` copies from `text` into a list."""
    normalized_text = str(get_comparison_key(text))
    for path, leaf in iter_leaves(value):
        if not (isinstance(leaf, str) and path and isinstance(path[-1], int) and 0 < len(leaf) <= _MAX_ITEM_LENGTH):
            continue
        is_top_level_list = all(isinstance(step, str) for step in path[:-1])  # and not within another list's item
        is_candidate = is_top_level_list and str(get_comparison_key(leaf)) in normalized_text
        if is_candidate and (subject := _get_item_subject(schema, path)):
            yield path[:-1], subject, leaf


def _get_item_subject(schema: Any, path: JsonPath) -> str:
    lists, items = get_subschemas(schema, path[:-1]), get_subschemas(schema, path)
    if is_tuple(lists) or get_enum_values(items):
        return ""
    descriptions = (each["description"] for each in (*lists, *items) if isinstance(each.get("description"), str))
    return " ".join(next(descriptions, split_identifier(str(path[-2])) if len(path) > 1 else "").split())
