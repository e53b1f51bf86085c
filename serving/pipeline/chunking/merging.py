"""Merges the chunks' values: objects by field, lists by position, and scalars by their evidence in the input."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from grammars import lossless_json
from grammars.errors import JsonPath, format_pointer
from grammars.schema.subschemas import Schemas, get_subschemas
from serving.decoding.grounding.index import InputIndex
from serving.decoding.grounding.numbers import format_number
from serving.decoding.values.trees import get_comparison_key, get_schema_types, is_tuple, iter_leaves
from serving.pipeline.chunking.chunks import Chunk
from serving.pipeline.chunking.occurrences import OccurrenceFinder
from serving.pipeline.chunking.overlaps import LocatedItems, align_items, get_equality_key, is_fragment_of
from serving.types.generation import Intervention
from serving.types.inputs import is_blank
from serving.types.reply import Reading

ItemKey = tuple[JsonPath, str]  # the path of a list, and one of its strings
_ChunkValues = list[tuple[int, Any]]  # a chunk's index, and its value at some path


@dataclass(frozen=True, slots=True)
class MergeInput:
    """The input to a merge. Both `start` and `stop` are strictly increasing across `chunks`."""

    document_index: InputIndex
    schema: Any
    chunks: Sequence[Chunk]
    values: Sequence[Any]
    locale: str | None = None
    rejected_items: Container[ItemKey] = ()
    overlap_values: Mapping[int, Any] = field(default_factory=dict)  # by the index of the later chunk


class MergedValue:
    def __init__(self, merge_input: MergeInput) -> None:
        self._input, self._schema, self._chunks = merge_input, merge_input.schema, merge_input.chunks
        self._get_finder = lru_cache(maxsize=4)(self._create_finder)
        self._item_pointers: dict[tuple[int, str], str] = {}  # from a chunk's list item to the merged one
        self.source_chunks: dict[str, int] = {}  # index of the selected chunk for each conflicting scalar
        self.unresolved_overlaps: set[int] = set()  # keys of `overlap_values` needed to resolve an item count
        self.disagreements: dict[str, tuple[Reading, ...]] = {}
        self.interventions: list[Intervention] = []
        self.value = self._merge_values((), list(enumerate(merge_input.values)))

    def map_pointer(self, chunk_index: int, pointer: str) -> str:
        """Convert `pointer` into the value of chunk `chunk_index` to a pointer into the merged value."""
        prefix = pointer
        while prefix and (chunk_index, prefix) not in self._item_pointers:
            prefix = prefix.rpartition("/")[0]
        return self._item_pointers.get((chunk_index, prefix), "") + pointer[len(prefix) :]

    def _create_finder(self, chunk_index: int) -> OccurrenceFinder:
        document_index = self._input.document_index
        text = self._chunks[chunk_index].get_text(document_index.input_text)
        return OccurrenceFinder(text, self._input.locale, document_index)

    def _merge_values(self, path: JsonPath, values: _ChunkValues) -> Any:
        schemas = get_subschemas(self._schema, path)
        present = [(index, value) for index, value in values if not is_blank(value)]
        if not present:  # a blank value is preferred to null, unless the schema allows null
            present = [(index, value) for index, value in values if value is not None]
            if not present or ("null" in get_schema_types(schemas) and any(_has_null(value) for _, value in values)):
                return None
        if all(isinstance(value, dict) for _, value in present) and not _are_different_branches(schemas, present):
            return self._merge_objects(path, [each for each in values if isinstance(each[1], dict)], schemas)
        if all(isinstance(value, list) for _, value in present) and not is_tuple(schemas):
            return self._merge_lists(path, [each for each in values if isinstance(each[1], list)], schemas)
        return self._choose_value(path, present)

    def _merge_objects(self, path: JsonPath, objects: _ChunkValues, schemas: Schemas) -> dict[str, Any]:
        """Merge `objects` by field. Omit an optional, non-nullable field that has no value in any chunk."""
        required = {key for schema in schemas if isinstance(keys := schema.get("required"), list) for key in keys}
        members = defaultdict[str, _ChunkValues](list)
        for chunk_index, value in objects:
            for key, member in value.items():
                members[key].append((chunk_index, member))
        merged = {}
        for key, values in members.items():
            member = self._merge_values((*path, key), values)
            types = get_schema_types(get_subschemas(self._schema, (*path, key)))
            if not is_blank(member) or key in required or not _has_null(member) or "null" in types or not types:
                merged[key] = member
        return merged

    def _merge_lists(self, path: JsonPath, lists: _ChunkValues, schemas: Schemas) -> list[Any]:
        is_unique = any(schema.get("uniqueItems") for schema in schemas)
        groups, sources, unresolved = self._group_items(path, lists, is_unique)
        limits = [schema["maxItems"] for schema in schemas if "maxItems" in schema]
        max_items = int(max(limits)) if limits else len(groups)
        merged: list[Any] = []
        first_indices: dict[Hashable, int] = {}
        for group_index, group in enumerate(groups):
            ranked = self._rank_item_values(group)
            item, pointer = ranked[0][0][1], format_pointer(path)
            if not (isinstance(item, str) and (path, item) in self._input.rejected_items):
                index = first_indices.setdefault(get_equality_key(item), len(merged)) if is_unique else len(merged)
                if index == len(merged):
                    merged.append(item)
                pointer = format_pointer((*path, index))
                if index < max_items:
                    self._record_disagreement(pointer, ranked)
                    if group_index in unresolved:
                        self.interventions.append(Intervention("ambiguous", pointer))
            for chunk_index, item_index in sources[group_index]:
                self._item_pointers[chunk_index, format_pointer((*path, item_index))] = pointer
        if len(merged) > max_items:
            dropped_items = lossless_json.dumps(merged[max_items:])
            self.interventions.append(Intervention("shortened", format_pointer(path), dropped_items))
        return merged[:max_items]

    def _group_items(
        self, path: JsonPath, lists: _ChunkValues, is_unique: bool
    ) -> tuple[list[_ChunkValues], list[list[tuple[int, int]]], set[int]]:
        """Group the items by position in the input.

        Return each group's values, each group's `(chunk_index, item_index)`, and the groups that may be duplicates.
        """
        groups: list[_ChunkValues] = []
        sources: list[list[tuple[int, int]]] = []
        unresolved, first_groups = set[int](), dict[Hashable, int]()
        previous_index, previous_items, previous_groups = -2, list[Any](), list[int]()
        for chunk_index, items in lists:
            item_groups, unresolved_items = self._find_header_items(chunk_index, items, first_groups), list[int]()
            if chunk_index == previous_index + 1:
                pairs, unresolved_items = self._align_lists(path, chunk_index, previous_items, items)
                item_groups |= {index: previous_groups[other] for index, other in pairs.items()}
            for index, item in enumerate(items):
                if (group_index := item_groups.setdefault(index, len(groups))) == len(groups):
                    groups.append([])
                    sources.append([])
                    first_groups.setdefault(get_equality_key(item), group_index)
                groups[group_index].append((chunk_index, item))
                sources[group_index].append((chunk_index, index))
            previous_index, previous_items = chunk_index, items
            previous_groups = [item_groups[index] for index in range(len(items))]
            if unresolved_items and not is_unique:
                self.unresolved_overlaps.add(chunk_index)
                unresolved.update(previous_groups[index] for index in unresolved_items)
        return groups, sources, unresolved

    def _find_header_items(self, chunk_index: int, items: list[Any], groups: dict[Hashable, int]) -> dict[int, int]:
        """Return the existing group of each of `items` that was extracted from the chunk's repeated header."""
        header_length = self._chunks[chunk_index].header_length
        if not (header_length and items and get_equality_key(items[0]) in groups):
            return {}
        located = LocatedItems(items, self._get_finder(chunk_index), (0, header_length))
        return {
            index: groups[key] for index, key in enumerate(located.keys) if key in groups and located.is_inside(index)
        }

    def _align_lists(
        self, path: JsonPath, chunk_index: int, earlier_items: list[Any], later_items: list[Any]
    ) -> tuple[dict[int, int], list[int]]:
        earlier, later = self._chunks[chunk_index - 1], self._chunks[chunk_index]
        if (length := earlier.stop - later.start) <= 0 or not (earlier_items and later_items):
            return {}, []
        earlier_start = earlier.header_length + later.start - earlier.start
        overlap_items = None
        if chunk_index in self._input.overlap_values:
            overlap_items = _get_list(self._input.overlap_values[chunk_index], path)
        earlier_span = earlier_start, earlier_start + length
        later_span = later.header_length, later.header_length + length
        earlier_located = LocatedItems(earlier_items, self._get_finder(chunk_index - 1), earlier_span)
        later_located = LocatedItems(later_items, self._get_finder(chunk_index), later_span)
        return align_items(earlier_located, later_located, overlap_items)

    def _rank_item_values(self, values: _ChunkValues) -> list[_ChunkValues]:
        """Rank the distinct `values` extracted at one position. A fragment of another value is not distinct."""
        if len(groups := _group_equal_values(values)) == 1:
            return groups

        def score_group(group: _ChunkValues) -> tuple[int, int]:
            chunk_index, item = group[0]
            finder = self._get_finder(chunk_index)
            return sum(finder.is_stated(leaf) for _, leaf in iter_leaves(item)), len(lossless_json.dumps(item))

        ranked: list[_ChunkValues] = []
        for group in sorted(groups, key=score_group, reverse=True):
            if not any(is_fragment_of(group[0][1], other[0][1]) for other in ranked):
                ranked.append(group)
        return ranked

    def _choose_value(self, path: JsonPath, values: _ChunkValues) -> Any:
        """Select from `values` by label score, then by count of chunks containing it, then frequency, then order."""
        schemas = get_subschemas(self._schema, path)
        titles = [title for schema in schemas if isinstance(title := schema.get("title"), str)]
        field_name = " ".join([*map(str, path[-1:]), *titles])
        if "number" in get_schema_types(schemas):
            values = values + self._find_fallback_totals(field_name, values)
        if len(groups := self._group_equivalent_values(values)) == 1:
            return values[0][1]
        evidence = {}
        for chunk_index, value in values:
            finder = self._get_finder(chunk_index)
            evidence[chunk_index] = finder.score_label(value, field_name), finder.is_stated(value)

        def score_group(group: _ChunkValues) -> tuple[int, int, int]:
            label_scores, stated_flags = zip(*(evidence[chunk_index] for chunk_index, _ in group), strict=True)
            return max(label_scores), sum(stated_flags), len(group)

        ranked = sorted(groups, key=score_group, reverse=True)
        self._record_disagreement(format_pointer(path), ranked)
        self.source_chunks[format_pointer(path)] = max((index for index, _ in ranked[0]), key=evidence.__getitem__)
        return ranked[0][0][1]

    def _find_fallback_totals(self, field_name: str, values: _ChunkValues) -> _ChunkValues:
        """Return each chunk's labelled total as a fallback for a null, unless one of `values` is already labelled."""
        if any(self._get_finder(index).score_label(value, field_name) for index, value in values):
            return []
        unanswered = sorted(set(range(len(self._chunks))) - {index for index, _ in values})
        totals = [(index, self._get_finder(index).find_labelled_total(field_name)) for index in unanswered]
        spell_value = str if isinstance(values[0][1], str) else lossless_json.loads
        return [(index, spell_value(format_number(total))) for index, total in totals if total is not None]

    def _group_equivalent_values(self, values: _ChunkValues) -> list[_ChunkValues]:
        """Group `values`, ignoring case and whitespace unless the input contains several of the variants."""
        groups = []
        for group in _group_equal_values(values, get_comparison_key):
            exact_groups = _group_equal_values(group)
            stated = (value for index, value in group if self._get_finder(index).is_stated_exactly(value))
            groups += exact_groups if len(exact_groups) > 1 and len(set(stated)) > 1 else [group]
        return groups

    def _record_disagreement(self, pointer: str, ranked: list[_ChunkValues]) -> None:
        if len(ranked) > 1:
            self.disagreements[pointer] = tuple(
                Reading(value=group[0][1], parts=tuple(self._chunks[index].span for index, _ in group))
                for group in ranked
            )


def _group_equal_values(values: _ChunkValues, key: Callable[[Any], Hashable] = get_equality_key) -> list[_ChunkValues]:
    groups = defaultdict[Hashable, _ChunkValues](list)
    for chunk_index, value in values:
        groups[key(value)].append((chunk_index, value))
    return list(groups.values())


def _get_list(value: Any, path: JsonPath) -> list[Any]:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, list) else []


def _has_null(value: Any) -> bool:
    return any(leaf is None for _, leaf in iter_leaves(value))


def _are_different_branches(schemas: Schemas, objects: _ChunkValues) -> bool:
    """Return whether `objects` match different branches of a union, so that their fields cannot be merged."""
    branches = [each["properties"].keys() for each in schemas if "properties" in each]
    is_union = any("anyOf" in each or "oneOf" in each for each in schemas) and len(branches) > 1
    keys = {key for _, value in objects for key in value}
    return is_union and not any(keys <= branch for branch in branches)
