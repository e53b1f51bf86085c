"""The normal form: the values allowed at a path are a union of shapes, each of a single JSON type.

A shape references the subschemas of its children instead of their shapes. That keeps a recursive schema finite, and
leaves unreachable subschemas unexpanded.
"""

from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import reduce
from math import gcd, lcm
from typing import Any, ClassVar, NamedTuple, TypeAlias, TypeVar

from grammars.errors import KeywordLocation
from grammars.lexemes.numbers import Bound
from grammars.lexemes.string_constraints import UNCONSTRAINED, PatternConstraint, StringConstraints, get_min_limit
from grammars.lossless_json import to_fraction
from grammars.schema.document import UNSATISFIABLE, Constraints, conjoin_constraints


@dataclass(slots=True, eq=False, kw_only=True)
class _Shape:
    kind: ClassVar[str]
    locations: tuple[tuple[str, KeywordLocation], ...] = ()  # each keyword's origin, for deferral
    deferred: tuple[KeywordLocation, ...] = ()

    def _merge_metadata(self, other: "_Shape") -> dict[str, Any]:
        return {"locations": self.locations + other.locations, "deferred": self.deferred + other.deferred}


@dataclass(slots=True, eq=False, kw_only=True)
class Null(_Shape):
    kind = "null"

    def intersect(self, other: "Null") -> "Null":
        return Null(**self._merge_metadata(other))


@dataclass(slots=True, eq=False, kw_only=True)
class Boolean(_Shape):
    kind = "boolean"
    values: tuple[bool, ...] = (True, False)

    def intersect(self, other: "Boolean") -> "Boolean | None":
        values = tuple(value for value in self.values if value in other.values)
        return Boolean(values=values, **self._merge_metadata(other)) if values else None


@dataclass(slots=True, eq=False, kw_only=True)
class Number(_Shape):
    kind = "number"
    values: tuple[float | Decimal, ...] | None = None  # a Decimal where a float would round
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    excluded_steps: tuple[Fraction, ...] = ()  # the number must not be a multiple of these
    integer: bool = False  # set by `type`; the grammar then omits the decimal point

    def accepts_value(self, value: float | Decimal) -> bool:
        number = to_fraction(value)
        return (
            (self.low is None or (number, False) >= self.low)
            and (self.high is None or number < self.high[0] or (number, False) == self.high)
            and (self.step is None or number % self.step == 0)
            and all(number % step for step in self.excluded_steps)
        )

    def intersect(self, other: "Number") -> "Number | None":
        a, b = self.step, other.step
        step = Fraction(lcm(a.numerator, b.numerator), gcd(a.denominator, b.denominator)) if a and b else a or b
        result = Number(
            low=max(filter(None, (self.low, other.low)), default=None),
            high=min(filter(None, (self.high, other.high)), key=lambda bound: (bound[0], not bound[1]), default=None),
            step=step,
            excluded_steps=self.excluded_steps + other.excluded_steps,
            integer=self.integer or other.integer,
            **self._merge_metadata(other),
        )
        if (values := _intersect_values(self.values, other.values)) is not None:
            result.values = tuple(filter(result.accepts_value, values))
        low, high = result.low, result.high
        is_empty = low and high and (low[0] > high[0] or (low[0] == high[0] and (low[1] or high[1])))
        is_excluded = step and not all(step % excluded for excluded in result.excluded_steps)
        return None if is_empty or is_excluded or result.values == () else result


@dataclass(slots=True, eq=False, kw_only=True)
class String(_Shape):
    kind = "string"
    values: tuple[str, ...] | None = None
    text: StringConstraints = UNCONSTRAINED
    verbatim: bool = False

    def accepts_value(self, value: str) -> bool:
        return self.text.accepts_value(value) if self.values is None else value in self.values

    def intersect(self, other: "String") -> "String | None":
        first, second = self.text, other.text
        text = second if first is UNCONSTRAINED else first if second is UNCONSTRAINED else first & second
        values = _intersect_values(self.values, other.values)
        if values and text is not UNCONSTRAINED:
            values, text = tuple(filter(text.accepts_value, values)), UNCONSTRAINED
        if values == () or text.is_contradictory:
            return None
        return String(values=values, text=text, verbatim=self.verbatim or other.verbatim, **self._merge_metadata(other))


class ContainsConstraint(NamedTuple):
    """Requires `low` to `high` items at index `start` or later that satisfy the subschema `hit`."""

    hit: Constraints
    miss: Constraints = ()
    low: int = 1
    high: int | None = None
    start: int = 0


@dataclass(slots=True, eq=False, kw_only=True)
class Array(_Shape):
    kind = "array"
    prefix: tuple[Constraints, ...] = ()
    rest: Constraints = ()
    low: int = 0
    high: int | None = None
    unique: bool = False
    contains: tuple[ContainsConstraint, ...] = ()
    evaluated: float = 0  # the number of leading items that a keyword has evaluated

    def get_item(self, index: int) -> Constraints:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def intersect(self, other: "Array") -> "Array | None":
        length = max(len(self.prefix), len(other.prefix))
        result = Array(
            prefix=tuple(conjoin_constraints(self.get_item(index), other.get_item(index)) for index in range(length)),
            rest=conjoin_constraints(self.rest, other.rest),
            low=max(self.low, other.low),
            high=get_min_limit(self.high, other.high),
            unique=self.unique or other.unique,
            contains=self.contains + other.contains,
            evaluated=max(self.evaluated, other.evaluated),
            **self._merge_metadata(other),
        )
        return None if result.high is not None and result.low > result.high else result


class AdditionalProperties(NamedTuple):
    """One subschema's `patternProperties` and `additionalProperties` constraints."""

    patterns: tuple[tuple[PatternConstraint, Constraints], ...]
    unmatched: Constraints

    def get_constraints(self, name: str, *, named: bool = False) -> Constraints:
        matched = [constraints for pattern, constraints in self.patterns if pattern.accepts_value(name)]
        return sum(matched, ()) if matched or named else self.unmatched


class ExistsConstraint(NamedTuple):
    """Requires at least one property whose key satisfies `name` and whose value satisfies `value`."""

    name: StringConstraints
    value: Constraints
    location: KeywordLocation


@dataclass(slots=True, eq=False, kw_only=True)
class Object(_Shape):
    kind = "object"
    properties: dict[str, Constraints] = field(default_factory=dict)  # includes matching patterns' constraints
    required: tuple[str, ...] = ()
    additional: tuple[AdditionalProperties, ...] = ()
    names: Constraints = ()
    low: int = 0
    high: int | None = None
    existentials: tuple[ExistsConstraint, ...] = ()
    declared: tuple[str, ...] = ()  # the keys of `properties`, in order, excluding those added by a negation
    patterns: tuple[PatternConstraint, ...] = ()  # likewise for `patternProperties`
    has_properties: bool = False  # `properties` is non-empty
    allows_extra: bool = False  # the schema provides for undeclared properties
    evaluated: bool = False  # a keyword has evaluated every property

    def get_property(self, name: str) -> Constraints:
        if name in self.properties:
            return self.properties[name]
        return reduce(conjoin_constraints, (extra.get_constraints(name) for extra in self.additional), ())

    @property
    def is_sealed(self) -> bool:
        return any(additional == ((), UNSATISFIABLE) for additional in self.additional)

    def intersect(self, other: "Object") -> "Object | None":
        names = self.properties | other.properties
        result = Object(
            properties={name: conjoin_constraints(self.get_property(name), other.get_property(name)) for name in names},
            required=tuple(dict.fromkeys(self.required + other.required)),
            additional=self.additional + other.additional,
            names=conjoin_constraints(self.names, other.names),
            low=max(self.low, other.low),
            high=get_min_limit(self.high, other.high),
            existentials=self.existentials + other.existentials,
            declared=self.declared + other.declared,
            patterns=self.patterns + other.patterns,
            has_properties=self.has_properties or other.has_properties,
            allows_extra=self.allows_extra or other.allows_extra,
            evaluated=self.evaluated or other.evaluated,
            **self._merge_metadata(other),
        )
        return None if result.high is not None and max(result.low, len(result.required)) > result.high else result


Shape: TypeAlias = Null | Boolean | Number | String | Array | Object

# One unconstrained shape of each type.
TOP_SHAPES: dict[str, Shape] = {s.kind: s for s in (String(), Number(), Boolean(), Null(), Array(), Object())}

_Value = TypeVar("_Value")


def _intersect_values(first: tuple[_Value, ...] | None, second: tuple[_Value, ...] | None) -> tuple[_Value, ...] | None:
    if first is None or second is None:
        return second if first is None else first
    return tuple(filter(set(second).__contains__, first))
