"""The shapes that satisfy or violate a subschema's own keywords. Combinators are handled in `normal_form`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from math import inf
from typing import Any

from grammars.lexemes.numbers import Bound
from grammars.lexemes.string_constraints import UNCONSTRAINED, PatternConstraint, StringConstraints
from grammars.lossless_json import convert_to_decimals, to_fraction
from grammars.schema import shapes
from grammars.schema.document import UNSATISFIABLE, Node, SchemaConstraint, conjoin_constraints, get_item_nodes
from grammars.schema.shapes import TOP_SHAPES, Array, Boolean, Null, Number, Object, Shape, String
from grammars.schema.specs import CONTENT, VERBATIM

_ONE = Fraction(1)
_MAX_COUNT = 10**9  # exceeds any output length; llguidance uses 32-bit counts
_INTEGER = Number(step=_ONE, integer=True)
_PROPERTY_KEYWORDS = {"properties", "patternProperties", "additionalProperties", "propertyNames"}
_KEYWORDS: dict[str, set[str]] = {
    "null": set(),
    "boolean": set(),
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format", VERBATIM, *CONTENT},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"required", "minProperties", "maxProperties", *_PROPERTY_KEYWORDS},
}
TYPE_SPECIFIC = frozenset().union(*_KEYWORDS.values())  # the keywords that apply to a single type


def build_allowed_shapes(constraint: SchemaConstraint) -> list[Shape]:
    """Return the shapes that satisfy the keywords of `constraint`, at most one per type."""
    keywords = constraint.node.keywords
    union = []
    for kind, is_integer in _get_types(keywords).items():
        if _KEYWORDS[kind].isdisjoint(keywords):
            union.append(_INTEGER if is_integer else TOP_SHAPES[kind])
            continue
        shape = _BUILDERS[kind](constraint)
        shape.locations = tuple(
            (key, constraint.get_keyword_location(key)) for key in keywords if key in _KEYWORDS[kind]
        )
        if narrowed := shape.intersect(_INTEGER) if is_integer and isinstance(shape, Number) else shape:
            union.append(narrowed)
    return union


def iter_violating_shapes(constraint: SchemaConstraint) -> Iterator[Shape]:
    """Yield one shape for each possible violation of a keyword of `constraint`."""
    keywords = constraint.node.keywords
    types = _get_types(keywords)
    for kind, top_shape in TOP_SHAPES.items():
        if kind not in types:
            yield top_shape
            continue
        union = [*_NEGATORS[kind](constraint)] if not _KEYWORDS[kind].isdisjoint(keywords) else []
        for shape in union + [Number(excluded_steps=(_ONE,))] * types[kind]:
            yield _set_negation_location(constraint, shape)


def build_enum_shapes(values: list[Any], constraint: SchemaConstraint) -> list[Shape]:
    strings = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    numbers = tuple(dict.fromkeys(map(convert_to_decimals, filter(_is_number, values))))
    booleans = tuple(dict.fromkeys(value for value in values if isinstance(value, bool)))
    union: list[Shape] = [String(values=strings)] if strings else []
    union += [Number(values=numbers)] if numbers else []
    union += [Boolean(values=booleans)] if booleans else []
    union += [Null()] if None in values else []
    for value in values:
        if isinstance(value, list | dict):
            union += build_allowed_shapes(constraint._replace(node=build_const_node(value, constraint.node)))
    return union


def build_enum_complement(values: list[Any], constraint: SchemaConstraint) -> list[Shape]:
    """Return the shapes of all values except the scalars in `values`."""
    strings = tuple(value for value in values if isinstance(value, str))
    booleans = tuple(flag for flag in (True, False) if not any(value is flag for value in values))
    numbers = sorted({(to_fraction(value), True) for value in values if _is_number(value)})
    union: list[Shape] = [TOP_SHAPES["array"], TOP_SHAPES["object"]]
    other_strings = String(text=StringConstraints(excluded=strings))
    union += [_set_negation_location(constraint, other_strings) if strings else TOP_SHAPES["string"]]
    union += [Number(low=low, high=high) for low, high in pairwise([None, *numbers, None])]
    union += [Boolean(values=booleans)] if booleans else []
    return union if None in values else [*union, TOP_SHAPES["null"]]


def build_const_node(value: list[Any] | dict[str, Any], parent: Node) -> Node:
    """Build a subschema that only the array or object `value` satisfies."""

    def make_node(**keywords: Any) -> Node:
        return Node({}, parent.pointer, parent.base, keywords)

    if isinstance(value, list):
        items = [make_node(const=item) for item in value]
        return make_node(type="array", prefixItems=items, minItems=len(value), maxItems=len(value))
    properties = {name: make_node(const=item) for name, item in value.items()}
    return make_node(type="object", properties=properties, required=list(value), maxProperties=len(value))


def require_keys(*names: str) -> Object:
    return Object(properties=dict.fromkeys(names, ()), required=names)


def forbid_key(name: str) -> Object:
    return Object(properties={name: UNSATISFIABLE})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _set_negation_location(constraint: SchemaConstraint, shape: Shape) -> Shape:
    return replace(shape, locations=(("not", constraint.get_keyword_location("not")),))


def _get_types(keywords: dict[str, Any]) -> dict[str, bool]:
    """Map each type that `keywords` allows to whether it is restricted to integers."""
    types = keywords.get("type", TOP_SHAPES)
    names = [types] if isinstance(types, str) else types
    return {"number" if name == "integer" else name: name == "integer" and "number" not in names for name in names}


def _get_count(keywords: dict[str, Any], keyword: str) -> int | None:
    if keyword not in keywords or (keywords[keyword] > _MAX_COUNT and keyword.startswith("max")):
        return None
    return min(int(keywords[keyword]), _MAX_COUNT)


def _get_bound(keywords: dict[str, Any], inclusive: str, exclusive: str, direction: int) -> Bound | None:
    flag = keywords.get(exclusive)  # draft 4 has a boolean here, and later specs have the limit itself
    bounds = [(to_fraction(keywords[inclusive]), flag is True)] if inclusive in keywords else []
    if flag is not None and not isinstance(flag, bool):
        bounds.append((to_fraction(flag), True))
    return max(bounds, key=lambda bound: (direction * bound[0], bound[1]), default=None)


def _build_number(constraint: SchemaConstraint) -> Number:
    keywords = constraint.node.keywords
    low = _get_bound(keywords, "minimum", "exclusiveMinimum", 1)
    high = _get_bound(keywords, "maximum", "exclusiveMaximum", -1)
    return Number(low=low, high=high, step=to_fraction(keywords["multipleOf"]) if "multipleOf" in keywords else None)


def _negate_number(constraint: SchemaConstraint) -> Iterator[Shape]:
    shape = _build_number(constraint)
    if shape.low:
        yield Number(high=(shape.low[0], not shape.low[1]))
    if shape.high:
        yield Number(low=(shape.high[0], not shape.high[1]))
    if shape.step:
        yield Number(excluded_steps=(shape.step,))


def _build_string(constraint: SchemaConstraint) -> String:
    keywords = constraint.node.keywords
    keys = (key for key in ("format", "pattern") if key in keywords)
    matches = tuple(PatternConstraint(key, keywords[key], lenient=constraint.node.lenient) for key in keys)
    text = StringConstraints(matches, (), _get_count(keywords, "minLength") or 0, _get_count(keywords, "maxLength"))
    return String(
        text=UNCONSTRAINED if text == UNCONSTRAINED else text,
        # A date is normalized, so it cannot be a span. The server checks it against the input's dates.
        verbatim=keywords.get(VERBATIM) is True and keywords.get("format") not in ("date", "date-time"),
        deferred=tuple(constraint.get_keyword_location(keyword) for keyword in keywords if keyword in CONTENT),
    )


def _negate_string(constraint: SchemaConstraint) -> Iterator[Shape]:
    shape = _build_string(constraint)
    if shape.text.low:
        yield String(text=StringConstraints(high=shape.text.low - 1))
    if shape.text.high is not None:
        yield String(text=StringConstraints(low=shape.text.high + 1))
    for match in shape.text.matches:
        yield String(text=StringConstraints((match._replace(expected=False),)))
    if shape.deferred:
        yield String(deferred=shape.deferred)


def _build_contains(constraint: SchemaConstraint) -> shapes.ContainsConstraint:
    keywords = constraint.node.keywords
    inner = constraint._replace(origin=constraint.get_keyword_location("contains"))
    hit, miss = inner.apply_to(keywords["contains"]), inner.apply_to(keywords["contains"], negated=True)
    low, high = int(keywords.get("minContains", 1)), _get_count(keywords, "maxContains")
    return shapes.ContainsConstraint(hit, miss, low, high)


def _build_array(constraint: SchemaConstraint) -> Array:
    keywords = constraint.node.keywords
    prefix, rest = get_item_nodes(keywords)
    return Array(
        prefix=tuple(map(constraint.apply_to, prefix)),
        rest=constraint.apply_to(rest) if rest else (),
        low=_get_count(keywords, "minItems") or 0,
        high=_get_count(keywords, "maxItems"),
        unique=keywords.get("uniqueItems", False),
        contains=(_build_contains(constraint),) if "contains" in keywords else (),
        evaluated=(inf if rest else len(prefix)) if _has_annotations(constraint) else 0,
    )


def _negate_array(constraint: SchemaConstraint) -> Iterator[Shape]:
    shape = _build_array(constraint)
    prefix, rest = get_item_nodes(constraint.node.keywords)
    if shape.low:
        yield Array(high=shape.low - 1)
    if shape.high is not None:
        yield Array(low=shape.high + 1)
    for index, node in enumerate(prefix):
        yield Array(prefix=((),) * index + (constraint.apply_to(node, negated=True),), low=index + 1)
    if rest and shape.rest:
        violation = shapes.ContainsConstraint(constraint.apply_to(rest, negated=True), start=len(prefix))
        yield Array(contains=(violation,), low=len(prefix) + 1)
    for condition in shape.contains:
        if condition.low:
            yield Array(contains=(condition._replace(low=0, high=condition.low - 1),))
        if condition.high is not None:
            yield Array(contains=(condition._replace(low=condition.high + 1, high=None),))
    if shape.unique:
        yield Array(low=2, deferred=(constraint.get_keyword_location("uniqueItems"),))


def _get_pattern_nodes(node: Node) -> dict[PatternConstraint, Node]:
    parts = node.keywords.get("patternProperties", {})
    return {PatternConstraint("pattern", pattern, lenient=node.lenient): part for pattern, part in parts.items()}


def _build_object(constraint: SchemaConstraint) -> Object:
    keywords = constraint.node.keywords
    nodes = keywords.get("properties", {})
    properties = {name: constraint.apply_to(node) for name, node in nodes.items()}
    additional = keywords.get("additionalProperties")
    patterns = tuple((key, constraint.apply_to(node)) for key, node in _get_pattern_nodes(constraint.node).items())
    extra = shapes.AdditionalProperties(patterns, constraint.apply_to(additional) if additional else ())
    if patterns:
        properties = {
            name: conjoin_constraints(own, extra.get_constraints(name, named=True)) for name, own in properties.items()
        }
    required = tuple(dict.fromkeys(keywords.get("required", ())))
    properties |= {name: extra.get_constraints(name) for name in required if name not in properties}
    annotates = _has_annotations(constraint)
    return Object(
        properties=properties,
        required=required,
        additional=(extra,) if any(extra) else (),
        names=constraint.apply_to(keywords["propertyNames"]) if "propertyNames" in keywords else (),
        low=_get_count(keywords, "minProperties") or 0,
        high=_get_count(keywords, "maxProperties"),
        declared=tuple(nodes) if annotates else (),
        patterns=tuple(pattern for pattern, _ in patterns) if annotates else (),
        has_properties=bool(nodes) and constraint.origin is None,
        allows_extra=additional is not None and constraint.origin is None,
        evaluated=additional is not None and annotates,
    )


def _negate_object(constraint: SchemaConstraint) -> Iterator[Shape]:
    keywords, location = constraint.node.keywords, constraint.get_keyword_location("not")
    nodes, patterns = keywords.get("properties", {}), _get_pattern_nodes(constraint.node)
    yield from map(forbid_key, keywords.get("required", ()))
    for name, node in nodes.items():
        yield Object(properties={name: constraint.apply_to(node, negated=True)}, required=(name,))
    if low := _get_count(keywords, "minProperties"):
        yield Object(high=low - 1)
    if (high := _get_count(keywords, "maxProperties")) is not None:
        yield Object(low=high + 1)
    existentials = [(StringConstraints((pattern,)), node) for pattern, node in patterns.items()]
    if "additionalProperties" in keywords:
        unmatched = tuple(pattern._replace(expected=False) for pattern in patterns)
        existentials.append((StringConstraints(unmatched, tuple(nodes)), keywords["additionalProperties"]))
    for text, node in existentials:
        if constraint.apply_to(node):
            existential = shapes.ExistsConstraint(text, constraint.apply_to(node, negated=True), location)
            yield Object(existentials=(existential,))
    if "propertyNames" in keywords and constraint.apply_to(keywords["propertyNames"]):
        yield Object(low=1, deferred=(location,))


def _has_annotations(constraint: SchemaConstraint) -> bool:
    """Return whether `constraint` contributes annotations to `unevaluatedProperties` and `unevaluatedItems`."""
    return constraint.origin is None or constraint.origin.keyword == "if"


_BUILDERS: dict[str, Callable[[SchemaConstraint], Shape]]
_BUILDERS = {"number": _build_number, "string": _build_string, "array": _build_array, "object": _build_object}
_NEGATORS = {"number": _negate_number, "string": _negate_string, "array": _negate_array, "object": _negate_object}
