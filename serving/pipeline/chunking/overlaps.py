"""Pairs the duplicate items that two adjacent chunks extracted from their overlap."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from decimal import Decimal
from itertools import takewhile
from typing import Any, NamedTuple

from grammars.errors import JsonPath
from serving.decoding.grounding.text import Span
from serving.decoding.values.trees import is_number, iter_leaves
from serving.pipeline.chunking.occurrences import OccurrenceFinder


def get_equality_key(value: Any) -> Hashable:
    """Return a key that is equal exactly for equal JSON values: 1 equals 1.0, but not `true`."""
    if isinstance(value, dict):
        return frozenset((key, get_equality_key(member)) for key, member in value.items())
    if isinstance(value, list):
        return ("array", *map(get_equality_key, value))
    return Decimal(repr(value)) if is_number(value) else ("literal", value)


def is_fragment_of(fragment: Any, item: Any) -> bool:
    """Return whether `fragment` equals `item`, apart from fields or elements that a chunk boundary removed."""
    if isinstance(fragment, dict) and isinstance(item, dict):
        return all(is_fragment_of(member, item.get(key)) for key, member in fragment.items())
    if isinstance(fragment, list) and isinstance(item, list):
        own_key = get_equality_key(fragment)
        return not fragment or own_key in map(get_equality_key, (item[: len(fragment)], item[-len(fragment) :]))
    return fragment in (None, "") or get_equality_key(fragment) == get_equality_key(item)


class _LeafCounts(NamedTuple):
    """Occurrence counts of a leaf in a chunk. An occurrence that crosses the overlap's boundary is `inside`."""

    inside: int
    outside: int


class LocatedItems:
    """One chunk's list, with the occurrences of each item's leaves inside and outside `overlap`."""

    def __init__(self, items: list[Any], finder: OccurrenceFinder, overlap: Span) -> None:
        self.items, self.keys = items, [get_equality_key(item) for item in items]
        self.leaf_counts: dict[tuple[JsonPath, Hashable], _LeafCounts] = {}
        self.indices_by_leaf = defaultdict[tuple[JsonPath, Hashable], list[int]](list)
        self._item_counts: list[list[_LeafCounts]] = [[] for _ in items]
        overlap_finder = finder.slice_text(overlap)
        for index, item in enumerate(items):
            for path, leaf in iter_leaves(item):
                if (key := (path, get_equality_key(leaf))) not in self.leaf_counts:
                    spans = finder.find_spans(leaf)
                    inside = sum(start < overlap[1] and stop > overlap[0] for start, stop in spans)
                    outside = len(spans) - inside
                    if outside and not inside:  # a match in digits outside the overlap may mask a number word inside it
                        inside = int(overlap_finder.may_state_number(leaf))
                    self.leaf_counts[key] = _LeafCounts(inside, outside)
                self.indices_by_leaf[key].append(index)
                self._item_counts[index].append(self.leaf_counts[key])

    def is_outside(self, index: int) -> bool:
        """Return whether item `index` has a leaf that occurs outside the overlap and none inside."""
        counts = self._item_counts[index]
        return any(each.outside for each in counts) and not any(each.inside for each in counts)

    def is_partly_outside(self, index: int) -> bool:
        return any(each.outside and not each.inside for each in self._item_counts[index])

    def is_inside(self, index: int) -> bool:
        """Return whether item `index` has a leaf that occurs inside the overlap and none outside."""
        counts = self._item_counts[index]
        return any(each.inside for each in counts) and not any(each.outside for each in counts)

    def take_candidates(self, indices: Iterable[int]) -> list[int]:
        """Return the leading `indices` whose items may be in the overlap."""
        return list(takewhile(lambda index: not self.is_outside(index), indices))


class Alignment(NamedTuple):
    pairs: dict[int, int]  # an index in the later list, and the index of the same item in the earlier list
    unresolved: list[int]  # indices in the later list of items that may or may not be in the earlier list


def align_items(earlier: LocatedItems, later: LocatedItems, overlap_items: list[Any] | None) -> Alignment:
    """Pair items by position, or else by `overlap_items`, the model's list for the overlap alone."""
    pairs = _pair_by_position(earlier, later)
    suffix = earlier.take_candidates(reversed(range(len(earlier.items))))[::-1]
    prefix = later.take_candidates(range(len(later.items)))
    paired = set(pairs.values())
    # Items are in text order, so an overlap of `count` items is a suffix of `earlier` and a prefix of `later`.
    counts = range(1, min(len(suffix), len(prefix)) + 1)
    candidates = [dict(zip(prefix[:count], suffix[-count:], strict=True)) for count in counts]

    def can_pair(index: int, other: int) -> bool:
        if index in pairs:
            return pairs[index] == other
        return other not in paired and _may_be_duplicate(earlier, other, later, index)

    candidates = [candidate for candidate in candidates if all(can_pair(*pair) for pair in candidate.items())]
    if not (extensions := [candidate for candidate in candidates if candidate.keys() - pairs.keys()]):
        return Alignment(pairs, [])
    if overlap_items == [] and not pairs:
        # The model may omit an item whose context is truncated, so the positions must allow for two items.
        first = extensions[0].items()
        unresolved = [index for index, other in first if earlier.is_inside(other) and later.is_inside(index)]
        return Alignment(pairs, unresolved)
    for candidate in candidates:
        if overlap_items is not None and _matches_overlap(candidate, earlier, later, overlap_items):
            return Alignment(pairs | candidate, [])
    return Alignment(pairs, sorted(extensions[0].keys() - pairs.keys()))


def _pair_by_position(earlier: LocatedItems, later: LocatedItems) -> dict[int, int]:
    """Pair the items of `earlier` and `later` that share a leaf which occurs only in the overlap."""
    pairs: dict[int, int] = {}
    paired = set[int]()
    for leaf, counts in later.leaf_counts.items():
        if not counts.inside or counts.outside or earlier.leaf_counts.get(leaf) != counts:
            continue
        indices, others = later.indices_by_leaf[leaf], earlier.indices_by_leaf[leaf]
        if len(indices) != len(others) or len(indices) > counts.inside:
            continue  # the leaf is shared by several items, as a heading is
        for index, other in zip(indices, others, strict=True):
            is_same = later.keys[index] == earlier.keys[other] or (
                counts.inside == 1 and not (earlier.is_partly_outside(other) and later.is_partly_outside(index))
            )
            if is_same and index not in pairs and other not in paired:
                pairs[index] = other
                paired.add(other)
    return pairs


def _may_be_duplicate(earlier: LocatedItems, earlier_index: int, later: LocatedItems, later_index: int) -> bool:
    first, second = earlier.items[earlier_index], later.items[later_index]
    if is_fragment_of(first, second) or is_fragment_of(second, first):
        return True
    return not (earlier.is_partly_outside(earlier_index) or later.is_partly_outside(later_index))


def _matches_overlap(pairs: dict[int, int], earlier: LocatedItems, later: LocatedItems, items: list[Any]) -> bool:
    """Return whether `items`, extracted from the overlap alone, correspond one-to-one with `pairs`."""
    return len(items) == len(pairs) and all(
        later.keys[index] == earlier.keys[other]
        or is_fragment_of(item, later.items[index])
        or is_fragment_of(item, earlier.items[other])
        for item, (index, other) in zip(items, pairs.items(), strict=True)
    )
