"""Leaf-by-leaf comparison of a generated value with its label."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Final

from grammars.errors import JsonPath
from grammars.schema.subschemas import get_subschemas
from serving.decoding.values import trees

ABSENT: Final = object()

_NUMERAL = re.compile(r"\s*[-+]?\d+(\.\d+)?([eE][-+]?\d{1,4})?\s*")


@dataclass(frozen=True, slots=True)
class ScoredLeaf:
    """The score of one leaf of the label, or of an extra array item in the generated value."""

    path: JsonPath  # in the generated value; missing array items are indexed after its last item
    is_correct: bool
    expected: Any = ABSENT
    actual: Any = ABSENT


def compare_leaves(expected: object, value: object, schema: Any = None, *, ordered: bool = False) -> list[ScoredLeaf]:
    """Score each leaf of `expected`. Properties that it omits are ignored; extra array items are incorrect."""
    return list(_Comparison(schema, ordered).compare_values(expected, value, ()))


def compute_positional_accuracy(expected: object, value: object) -> float:
    """Return the fraction of `expected` leaves that `value` has at the same path. Used by the benchmarks."""
    actual_keys = {path: trees.get_comparison_key(leaf) for path, leaf in trees.iter_leaves(value)}
    matches = [actual_keys.get(path) == trees.get_comparison_key(leaf) for path, leaf in trees.iter_leaves(expected)]
    return sum(matches) / len(matches)


@dataclass(frozen=True, slots=True)
class _Comparison:
    schema: Any
    ordered: bool

    def compare_values(self, expected: Any, value: Any, path: JsonPath) -> Iterator[ScoredLeaf]:
        if isinstance(expected, dict) and expected:
            for key, member in expected.items():
                actual = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
                yield from self.compare_values(member, actual, (*path, key))
        elif isinstance(expected, list) and (expected or (isinstance(value, list) and value)):
            yield from self._compare_items(expected, value if isinstance(value, list) else [], path)
        else:
            yield ScoredLeaf(path, self._is_equal(expected, value, path), expected, value)

    def _compare_items(self, expected: list[Any], items: list[Any], path: JsonPath) -> Iterator[ScoredLeaf]:
        if self.ordered or trees.is_tuple(get_subschemas(self.schema, path)):
            pairs = {index: index for index in range(min(len(expected), len(items)))}
        else:
            pairs = self._match_items(expected, items, path)
        for index, item in enumerate(items):
            if index in pairs:
                yield from self.compare_values(expected[pairs[index]], item, (*path, index))
            else:
                for leaf_path, leaf in trees.iter_leaves(item, (*path, index)):
                    yield ScoredLeaf(leaf_path, False, actual=leaf)
        for index, missing in enumerate(sorted(set(range(len(expected))) - set(pairs.values())), len(items)):
            yield from self.compare_values(expected[missing], ABSENT, (*path, index))

    def _match_items(self, expected: list[Any], items: list[Any], path: JsonPath) -> dict[int, int]:
        """Map each index in `items` to an index in `expected`: exact matches first, then greedily by similarity."""
        indexes_by_key: dict[Hashable, list[int]] = defaultdict(list)
        for index, label in enumerate(expected):
            indexes_by_key[trees.get_comparison_key(label)].append(index)
        keys = map(trees.get_comparison_key, items)
        pairs = {index: equal.pop(0) for index, key in enumerate(keys) if (equal := indexes_by_key[key])}
        unmatched = {index for indexes in indexes_by_key.values() for index in indexes}
        candidates = [
            (-sum(leaf.is_correct for leaf in self.compare_values(expected[label], item, (*path, index))), index, label)
            for index, item in enumerate(items)
            if index not in pairs
            for label in unmatched
        ]
        for _, index, label in sorted(candidates):
            if index not in pairs and label in unmatched:
                pairs[index] = label
                unmatched.remove(label)
        return pairs

    def _is_equal(self, expected: Any, value: Any, path: JsonPath) -> bool:
        """Compare two leaves. Numeric strings compare as numbers if either is a number or the schema allows numbers."""
        if value is ABSENT:
            return False
        pair = (expected, value)
        if all(trees.is_number(leaf) or (isinstance(leaf, str) and _NUMERAL.fullmatch(leaf)) for leaf in pair) and (
            any(map(trees.is_number, pair))
            or trees.get_schema_types(get_subschemas(self.schema, path)) & {"number", "integer"}
        ):
            return Decimal(str(expected).strip()) == Decimal(str(value).strip())
        return trees.get_comparison_key(expected) == trees.get_comparison_key(value)
