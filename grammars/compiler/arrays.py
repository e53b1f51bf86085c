"""Grammar rules for JSON arrays."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import product
from math import ceil, floor

from grammars.compiler.sequences import COMMA, Builder, build_list, build_stateful_list, wrap_in_brackets
from grammars.errors import InexactGrammarError
from grammars.rules.tree import NOTHING, Expr, optional, repeat, seq
from grammars.schema.document import conjoin_constraints
from grammars.schema.shapes import Array, Boolean, Null, Number, Shape, String

_MAX_UNIQUE_VALUES = 8  # values whose subsets the grammar tracks
_MAX_CONTAINS_CONSTRAINTS = 3


def build_array(builder: Builder, shape: Array, name: str) -> Expr:
    if shape.high is not None and shape.low > shape.high:
        return NOTHING
    may_be_empty = shape.low == 0 and all(condition.low == 0 for condition in shape.contains)
    items = NOTHING if shape.high == 0 else _build_items(builder, shape, name)
    return wrap_in_brackets("[]", items, may_be_empty=may_be_empty)


def _build_items(builder: Builder, shape: Array, name: str) -> Expr:
    if shape.unique and shape.high != 1:
        try:
            return _build_unique_items(builder, shape, name)
        except InexactGrammarError:
            builder.defer_keywords(shape, "uniqueItems")
    if shape.contains:
        try:
            return _build_contains_items(builder, shape, name)
        except InexactGrammarError:
            builder.defer_keywords(shape, "contains")
    prefix = [builder.build_value(constraints, f"{name}-item") for constraints in shape.prefix[: shape.high]]
    max_rest = None if shape.high is None else shape.high - len(prefix)
    rest = NOTHING if max_rest == 0 else builder.build_value(shape.rest, f"{name}-item")
    if not prefix:
        return build_list(rest, shape.low, shape.high)
    items = repeat(seq(COMMA, rest), max(shape.low - len(prefix), 0), max_rest)
    for index in range(len(prefix) - 1, 0, -1):
        items = seq(COMMA, prefix[index], items)
        items = items if index < shape.low else optional(builder.add_rule(f"{name}-rest", items))
    return seq(prefix[0], items)


def _build_unique_items(builder: Builder, shape: Array, name: str) -> Expr:
    """Build an item list for `uniqueItems`. The state is the set of values already emitted."""
    if shape.prefix or shape.contains:
        raise InexactGrammarError
    values: dict[object, Expr] = {}
    for item in builder.normal.get_shapes(shape.rest):
        for value, singleton in _iter_singletons(item):
            values[item.kind, value] = builder.build_shape(singleton, f"{name}-item")
            if len(values) > _MAX_UNIQUE_VALUES:
                raise InexactGrammarError

    def iter_edges(used: frozenset[object]) -> Iterator[tuple[Expr, frozenset[object]]]:
        if len(used) != shape.high:
            yield from ((expr, used | {value}) for value, expr in values.items() if value not in used)

    return build_stateful_list(builder, frozenset[object](), iter_edges, lambda used: len(used) >= shape.low, name)


def _iter_singletons(shape: Shape) -> Iterator[tuple[object, Shape]]:
    """Yield `(value, singleton_shape)` for each value of `shape`. Raise `InexactGrammarError` if not enumerable."""
    if isinstance(shape, Null):
        yield None, shape
    elif isinstance(shape, Boolean | Number | String) and shape.values is not None:
        yield from ((value, replace(shape, values=(value,))) for value in shape.values)  # type: ignore[arg-type]
    elif isinstance(shape, Number) and shape.step == 1 and shape.low and shape.high and not shape.excluded_steps:
        for value in filter(shape.accepts_value, range(ceil(shape.low[0]), floor(shape.high[0]) + 1)):
            yield value, replace(shape, values=(value,))
    else:
        raise InexactGrammarError


def _build_contains_items(builder: Builder, shape: Array, name: str) -> Expr:
    """Build an item list for `contains`. The state is the item index and one saturating match count per constraint."""
    contains = shape.contains
    if len(contains) > _MAX_CONTAINS_CONSTRAINTS:
        raise InexactGrammarError
    max_index = shape.high or max(shape.low, len(shape.prefix), *(condition.start for condition in contains))

    def iter_edges(state: tuple[int, ...]) -> Iterator[tuple[Expr, tuple[int, ...]]]:
        index, *counts = state
        if index == shape.high:
            return
        choices = []
        for condition, count in zip(contains, counts, strict=True):
            if index < condition.start or (condition.high is None and count == condition.low):
                choices.append([(shape.get_item(index), count)])
            else:
                miss = shape.get_item(index) if condition.high is None else condition.miss
                choices.append([(miss, count), (condition.hit, count + 1)][: 1 if count == condition.high else 2])
        for choice in product(*choices):
            extras, next_counts = zip(*choice, strict=True)
            item = builder.build_value(reduce(conjoin_constraints, extras, shape.get_item(index)), f"{name}-item")
            yield item, (min(index + 1, max_index), *next_counts)

    def is_accepting(state: tuple[int, ...]) -> bool:
        pairs = zip(contains, state[1:], strict=True)
        return state[0] >= shape.low and all(count >= condition.low for condition, count in pairs)

    return build_stateful_list(builder, (0,) * (len(contains) + 1), iter_edges, is_accepting, name)
