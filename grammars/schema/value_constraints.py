"""The constraints that a schema imposes at one path of a value, and lookup of its `x-verbatim` strings."""

from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from grammars.errors import JsonPath
from grammars.lexemes.string_constraints import UNCONSTRAINED
from grammars.lossless_json import to_fraction
from grammars.schema.normal_form import NormalForm
from grammars.schema.shapes import Array, Number, Object, Shape, String


def get_child_shapes(normal: NormalForm, shapes: list[Shape], step: str | int | None) -> list[Shape]:
    """Return the shapes of the child of `shapes` at the key or index `step`. None selects the property names."""
    if step is None:
        parts = [shape.names for shape in shapes if isinstance(shape, Object)]
    elif isinstance(step, str):
        parts = [shape.get_property(step) for shape in shapes if isinstance(shape, Object)]
    else:
        parts = [shape.get_item(step) for shape in shapes if isinstance(shape, Array)]
    return list(dict.fromkeys(shape for part in parts for shape in normal.get_shapes(normal.follow_refs(part))))


class ValueConstraints:
    """The constraints of every union branch at one path. Only the grammar tracks which branch the output is in."""

    def __init__(self, shapes: list[Shape]) -> None:
        self._numbers = [shape for shape in shapes if isinstance(shape, Number)]
        self._strings = strings = [shape for shape in shapes if isinstance(shape, String)]
        self.verbatim = any(shape.verbatim for shape in strings)
        self.enum_strings = [member for shape in strings for member in shape.values or ()]
        """The string values of `enum` and `const`."""
        self.allows_any_string = all(shape.values is None and shape.text == UNCONSTRAINED for shape in strings)
        self.allows_any_number = not any(s.low or s.high or s.step or s.values for s in self._numbers)
        self.is_free_text = all(s.values is None and not (s.text.matches or s.text.excluded) for s in strings)
        """Whether strings are constrained by length at most."""
        self.max_length = min((shape.text.high for shape in strings if shape.text.high is not None), default=None)
        self.min_length = max((shape.text.low for shape in strings), default=0)
        self.may_be_enum = not self.is_free_text or any(shape.values for shape in self._numbers)
        """Whether the value may be restricted to a small set."""
        self.unique_items = {shape.unique for shape in shapes if isinstance(shape, Array)} == {True}
        """Whether every array branch has `uniqueItems`."""
        self.has_max_properties = any(shape.high is not None for shape in shapes if isinstance(shape, Object))
        """Whether any object branch has `maxProperties`."""

    def find_nearest_numbers(self, value: Decimal) -> list[Decimal]:
        """Return candidate valid numbers, sorted by distance from `value`."""
        target, candidates = to_fraction(value), set[Fraction]()
        for shape in self._numbers:
            points = [target, *(bound[0] for bound in (shape.low, shape.high) if bound)]
            step = shape.step
            candidates.update(map(to_fraction, shape.values or ()))
            candidates.update([(point // step + n) * step for point in points for n in (-1, 0, 1)] if step else points)
        nearest = sorted(candidates, key=lambda candidate: abs(candidate - target))
        return [Decimal(number.numerator) / number.denominator for number in nearest]

    def find_violated_keyword(self, value: str | float) -> str | None:
        """Return a keyword that `value` violates in at least one branch, or None."""
        return next(filter(None, self._find_violations(value)), None)

    def rejects_value(self, value: str | float | None) -> bool:
        """Return whether `value` violates a keyword in every branch."""
        return value is not None and bool(found := self._find_violations(value)) and all(found)

    def _find_violations(self, value: str | float) -> list[str | None]:
        """Return the first violated keyword, or None, for each shape that has the type of `value`."""
        if isinstance(value, str):
            return [next(_iter_string_violations(shape, value), None) for shape in self._strings]
        return [next(_iter_number_violations(shape, value), None) for shape in self._numbers]


def _iter_string_violations(shape: String, value: str) -> Iterator[str]:
    text = shape.text
    if shape.values is not None and value not in shape.values:
        yield "enum"
    yield from (match.keyword if match.expected else "not" for match in text.matches if not match.accepts_value(value))
    if text.high is not None and len(value) > text.high:
        yield "maxLength"
    if len(value) < text.low:
        yield "minLength"
    if value in text.excluded:
        yield "not"


def _iter_number_violations(shape: Number, value: float) -> Iterator[str]:
    number = to_fraction(value)
    if shape.values is not None and number not in map(to_fraction, shape.values):
        yield "enum"
    if shape.integer and number % 1:
        yield "type"
    if not Number(low=shape.low).accepts_value(value):
        yield "exclusiveMinimum" if shape.low and shape.low[1] else "minimum"
    if not Number(high=shape.high).accepts_value(value):
        yield "exclusiveMaximum" if shape.high and shape.high[1] else "maximum"
    if shape.step and number % shape.step:
        yield "multipleOf"
    if not shape.accepts_value(value):
        yield "not"


class VerbatimValue(NamedTuple):
    path: JsonPath
    value: str
    required: bool  # every matching union branch has `x-verbatim`


def iter_verbatim_values(normal: NormalForm, value: Any) -> Iterator[VerbatimValue]:
    pending: list[tuple[JsonPath, Any, list[Shape]]] = [((), value, normal.get_shapes(normal.root))]
    for path, part, shapes in pending:
        if isinstance(part, str):
            flags = [shape.verbatim for shape in shapes if isinstance(shape, String) and shape.accepts_value(part)]
            if any(flags):
                yield VerbatimValue(path, part, all(flags))
        elif isinstance(part, list):
            pending += [((*path, i), item, get_child_shapes(normal, shapes, i)) for i, item in enumerate(part)]
        elif isinstance(part, dict):
            branches: list[Shape] = [s for s in shapes if isinstance(s, Object) and _is_branch_of(normal, s, part)]
            pending += [((*path, key), item, get_child_shapes(normal, branches, key)) for key, item in part.items()]


def _is_branch_of(normal: NormalForm, shape: Object, value: dict[str, Any]) -> bool:
    """Return whether `value` matches the union branch `shape`, judging by keys and string discriminators."""
    for key, item in value.items():
        options = get_child_shapes(normal, [shape], key)
        if isinstance(item, str):
            options = [option for option in options if isinstance(option, String) and option.accepts_value(item)]
        if not options:
            return False
    return value.keys() >= set(shape.required)
