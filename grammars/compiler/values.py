"""Rules for JSON values: one per distinct set of constraints, so that recursive schemas yield recursive rules."""

import json
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from grammars.compiler import arrays, objects
from grammars.compiler.sequences import ARRAY, BOOLEAN, COLON, OBJECT, VALUE
from grammars.errors import InexactGrammarError, KeywordLocation, SchemaError
from grammars.lexemes import numbers, string_constraints
from grammars.lexemes.string_constraints import UNCONSTRAINED, StringConstraints
from grammars.lexemes.strings import encode_json
from grammars.rules.traversal import compute_depth, prune_rules
from grammars.rules.tree import MAX_DEPTH, NOTHING, Alt, Expr, Rule, alt, build_choice, seq
from grammars.schema.document import Constraints
from grammars.schema.normal_form import NormalForm
from grammars.schema.shapes import TOP_SHAPES, Array, Boolean, Null, Number, Object, Shape, String
from grammars.schema.specs import VERBATIM, Spec

MAX_RULES = 60_000
_STATE_BUDGET = 1_000  # states per grammar for tracking which optional keys were emitted
_DEPENDENT_KEYWORDS = {"if": ("then", "else"), "contains": ("minContains", "maxContains")}  # deferred together
_DEFINITIONS = ("/$defs", "/definitions")


class Grammar(NamedTuple):
    root: Expr
    deferred: tuple[KeywordLocation, ...] = ()
    verbatim: bool = False  # at least one string has `x-verbatim`


class GrammarCompiler:
    """Builds the strict grammar. `span` is the rule for `x-verbatim` strings; if None, they are unconstrained."""

    def __init__(self, normal: NormalForm, closed: bool, span: Expr | None) -> None:
        self.normal = normal
        self.closed = closed
        self._span = span
        self._verbatim = False
        self._state_budget = _STATE_BUDGET
        self._deferred: dict[KeywordLocation, None] = {}
        self._values: dict[Constraints, Expr] = {(): VALUE}
        self._shape_rules: dict[Shape, Expr] = {TOP_SHAPES["array"]: ARRAY, TOP_SHAPES["object"]: OBJECT}
        self._members: dict[tuple[str, Expr], Rule] = {}
        self._strings: dict[StringConstraints, tuple[Expr, frozenset[str]]] = {}
        self._rules: list[Rule] = []
        # Containers are queued, because recursing through a long chain of definitions would overflow the stack.
        self._pending: deque[tuple[Rule, Array | Object]] = deque()
        self._unproductive: set[Rule] = set()

    def build_grammar(self) -> Grammar:
        root = self.build_value(self.normal.root, "")
        while self._pending:
            rule, shape = self._pending.popleft()
            name = rule.name.removesuffix("-value")
            if isinstance(shape, Array):
                rule.body = arrays.build_array(self, shape, name)
            else:
                rule.body = objects.ObjectBuilder(self, shape, name).build_rules()
        self._unproductive = prune_rules(self._rules)
        if self._is_empty(self.normal.root):
            raise self._explain_unsatisfiable(self.normal.root, set())
        if len(self._rules) > MAX_DEPTH // 8 and compute_depth(root) > MAX_DEPTH:
            raise SchemaError(f"the reference chain exceeds the maximum rule depth of {MAX_DEPTH:,}", "$ref")
        return Grammar(root, tuple(dict.fromkeys(self._iter_deferred_keywords())), self._verbatim)

    def _iter_deferred_keywords(self) -> Iterator[KeywordLocation]:
        for location in self._deferred:
            yield location
            for keyword in _DEPENDENT_KEYWORDS.get(location.keyword, ()):
                if keyword in self.normal.document.nodes[location.pointer].keywords:
                    yield KeywordLocation(location.pointer, keyword)

    def build_value(self, constraints: Constraints, name: str) -> Expr:
        constraints = self.normal.follow_refs(constraints)
        if constraints not in self._values:
            node = constraints[0].node
            if node.pointer.rpartition("/")[0].endswith(_DEFINITIONS):
                name = node.name
            name = name or "root"
            shapes = self._simplify_union(self.normal.get_shapes(constraints))
            expr = alt(*(self.build_shape(shape, name) for shape in shapes))
            self._values[constraints] = self.add_rule(name, expr) if isinstance(expr, Alt) and expr.items else expr
        return self._values[constraints]

    def build_shape(self, shape: Shape, name: str) -> Expr:
        if shape not in self._shape_rules:
            self.defer_keywords(shape)
            self._shape_rules[shape] = self._compile_shape(shape, name)
        return self._shape_rules[shape]

    def build_member(self, key: str, constraints: Constraints) -> Expr:
        if (value := self.build_value(constraints, f"{key}-value")) is NOTHING:
            return NOTHING
        if (key, value) not in self._members:
            self._members[key, value] = self.add_rule(key, seq(encode_json(key), COLON, value))
        return self._members[key, value]

    def add_rule(self, name: str, body: Expr) -> Rule:
        if len(self._rules) == MAX_RULES:
            raise SchemaError(f"the grammar exceeds the limit of {MAX_RULES:,} rules", "schema")
        self._rules.append(rule := Rule(name, body))
        return rule

    def reserve_states(self, state_count: int) -> bool:
        """Deduct `state_count` from the state budget. Return False, deducting nothing, if the budget is too small."""
        if available := state_count <= self._state_budget:
            self._state_budget -= state_count
        return available

    def defer_keywords(self, shape: Shape, *keywords: str) -> None:
        """Defer `keywords` and `shape.deferred` to validation."""
        self._deferred.update(dict.fromkeys(shape.deferred))
        if keywords:
            self._deferred |= {location: None for key, location in shape.locations if key in (*keywords, "not")}

    def _simplify_union(self, shapes: list[Shape]) -> list[Shape]:
        """Remove subsumed shapes from the union `shapes`, and merge its string enums."""
        if len(shapes) > 1:
            covered = {shape.kind for shape in shapes if shape is TOP_SHAPES[shape.kind]}
            shapes = [shape for shape in shapes if shape.kind not in covered or shape is TOP_SHAPES[shape.kind]]
            enums = {s: s.values for s in shapes if isinstance(s, String) and s.values and not s.verbatim}
            if len(enums) > 1:
                merged = String(values=tuple(dict.fromkeys(value for values in enums.values() for value in values)))
                merged.deferred = tuple(location for enum in enums for location in enum.deferred)
                shapes = [merged, *(shape for shape in shapes if shape not in enums)]
        if candidates := [shape for shape in shapes if isinstance(shape, Object)]:
            return [*objects.select_variants(self, candidates), *(shape for shape in shapes if shape.kind != "object")]
        return shapes

    def _compile_shape(self, shape: Shape, name: str) -> Expr:
        match shape:
            case Null():
                return "null"
            case Boolean():
                return BOOLEAN if len(shape.values) == 2 else json.dumps(shape.values[0])
            case Number():
                return self._build_number(shape, name)
            case String():
                return self._build_string(shape, name)
        self._pending.append((rule := self.add_rule(name, NOTHING), shape))
        return rule

    def _build_number(self, shape: Number, name: str) -> Expr:
        # The standard counts 1.0 as an integer from draft 6 on, but code that asks for an integer expects 1.
        point = not shape.integer or (not self.closed and self.normal.document.spec > Spec.V4)
        if shape.values is not None:
            literals = (text for value in shape.values for text in self._iter_number_literals(value, point))
            return build_choice(name, [*dict.fromkeys(literals)])
        if shape.excluded_steps:
            self.defer_keywords(shape, "not")
        try:
            expr, relaxed = numbers.build_number(shape.low, shape.high, shape.step, point=point)
        except InexactGrammarError:
            unit = shape.step and numbers.get_decimal_unit(shape.step)
            expr, relaxed = numbers.build_number(shape.low, shape.high, unit, point=point)[0], True
        if relaxed:
            self.defer_keywords(shape, "multipleOf")
        return expr

    def _iter_number_literals(self, value: float | Decimal, point: bool) -> Iterator[str]:
        digits = Decimal(str(value))
        is_integer = digits == int(digits)
        if point or not is_integer:
            yield str(value)
            if "e" in str(value).lower():
                yield f"{digits:e}"
                yield f"{digits:e}".replace("+", "")
        yield str(int(digits)) if is_integer else f"{digits:f}"
        if is_integer and point and not self.closed and abs(digits) <= 2**53:
            yield f"{int(digits)}.0"

    def _build_string(self, shape: String, name: str) -> Expr:
        self._verbatim |= shape.verbatim
        grounded = shape.verbatim and self._span is not None
        if shape.values is not None:
            if grounded:
                self.defer_keywords(shape, VERBATIM)
            return build_choice(name, [*map(encode_json, shape.values)])
        if grounded and self._span is not None:
            if shape.text != UNCONSTRAINED:
                self.defer_keywords(shape, "pattern", "format", "minLength", "maxLength")
            return self._span
        if shape.text not in self._strings:
            self._strings[shape.text] = string_constraints.build_string(shape.text, name)
        expr, relaxed = self._strings[shape.text]
        self.defer_keywords(shape, *relaxed)
        return expr

    def _is_empty(self, constraints: Constraints) -> bool:
        expr = self._values.get(self.normal.follow_refs(constraints))
        return expr is NOTHING or expr in self._unproductive

    def _explain_unsatisfiable(self, constraints: Constraints, visited: set[Constraints]) -> SchemaError:
        """Return an error that locates the unsatisfiable keyword, by descending into required properties and items."""
        constraints = self.normal.follow_refs(constraints)
        pointer = constraints[0].node.pointer
        if constraints in visited:
            return SchemaError("the recursive reference is required, so no finite value is valid", "$ref", pointer)
        shapes = self.normal.get_shapes(constraints)
        location = self.normal.empty_causes.get(constraints, KeywordLocation(pointer, "false"))
        for shape in shapes[:1]:
            location = shape.locations[-1][1] if shape.locations else KeywordLocation(pointer, "schema")
            required_parts = []
            if isinstance(shape, Object):
                required_parts = [shape.get_property(name) for name in shape.required]
                location = next((origin for keyword, origin in shape.locations if keyword == "required"), location)
            elif isinstance(shape, Array):
                required_parts = [shape.get_item(index) for index in range(min(shape.low, len(shape.prefix) + 1))]
            for part in filter(self._is_empty, required_parts):
                if part[0].node.keywords:
                    return self._explain_unsatisfiable(part, visited | {constraints})
        return SchemaError("the subschema is unsatisfiable", location.keyword, location.pointer)
