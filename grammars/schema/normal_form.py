"""Reduction of subschemas to shapes: resolve references, intersect `allOf`, and push negation down to keywords.

A step may only over-approximate the value set, and then records the relaxed keyword in the shapes' `deferred`.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import combinations
from math import inf
from typing import Any, NamedTuple

from grammars.cache import current_owner, use_owner
from grammars.errors import InexactGrammarError, KeywordLocation, SchemaError
from grammars.schema import keywords as local
from grammars.schema.document import (
    UNSATISFIABLE,
    Constraints,
    Node,
    SchemaConstraint,
    SchemaDocument,
    conjoin_constraints,
)
from grammars.schema.shapes import TOP_SHAPES, AdditionalProperties, Array, Number, Object, Shape, String
from grammars.schema.specs import REFERENCES

_MAX_GROWTH = 32  # shapes of one type that a combinator may add, beyond the branches that it lists
_MAX_WORK = 40_000  # property intersections per document; above this, the remaining combinators are deferred

_ALL_SHAPES = list(TOP_SHAPES.values())
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_UNEVALUATED = ("unevaluatedProperties", "unevaluatedItems")


class _Clause(NamedTuple):
    """One conjunct of a schema: a union of shapes, at least one of which a value must match."""

    location: KeywordLocation
    shapes: list[Shape] | None  # None if it exceeds the size limits
    is_branching: bool = False  # it may multiply the shapes, so it is applied after the other clauses
    one_of: tuple[SchemaConstraint, ...] = ()  # the branches of a `oneOf`


class _RefCycleError(SchemaError):
    """Raised when the expansion of a subschema recursively requires itself."""


class NormalForm:
    def __init__(self, document: SchemaDocument) -> None:
        self.document = document
        self._lock = threading.Lock()
        self._owner = current_owner.get()
        self.empty_causes: dict[Constraints, KeywordLocation] = {}
        self._shapes: dict[Constraints, list[Shape]] = {(): _ALL_SHAPES, UNSATISFIABLE: []}
        self._clauses: dict[SchemaConstraint, list[_Clause]] = {}
        self._empty: dict[Constraints, bool] = {}
        self._in_progress: set[SchemaConstraint | Constraints] = set()
        self._work = 0

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Acquire the lock for lazy evaluation, and set `current_owner` to the tenant that compiled the schema."""
        with self._lock, use_owner(self._owner):
            yield

    @property
    def root(self) -> Constraints:
        return SchemaConstraint(self.document.root).apply_to(self.document.root)

    def get_shapes(self, constraints: Constraints) -> list[Shape]:
        if constraints not in self._shapes:
            clauses = [clause for constraint in constraints for clause in self._get_clauses(constraint)]
            self._mark_in_progress(constraints, constraints[0].node)
            try:
                self._shapes[constraints] = self._intersect_clauses(clauses, constraints)
            finally:
                self._in_progress.remove(constraints)
        return self._shapes[constraints]

    def follow_refs(self, constraints: Constraints) -> Constraints:
        """Resolve `constraints` through `$ref`-only subschemas, so that all uses of a definition share its rules."""
        for _ in range(8):
            if len(constraints) != 1 or constraints[0].node.keywords.keys() != {"$ref"}:
                break
            if (target := self.document.resolve_reference(constraints[0].node)) is None:
                break
            constraints = constraints[0].apply_to(target, negated=constraints[0].negated)
        return constraints

    def intersect_shapes(self, first: Shape, second: Any) -> Shape | None:
        """Intersect `first` and `second`, which have the same type. Return None if the result is provably empty."""
        top_shape = TOP_SHAPES[first.kind]
        if first is top_shape or second is top_shape or first is second:
            return second if first is top_shape else first
        if isinstance(first, Object):
            for name in first.required + second.required:
                if self._are_disjoint(first.get_property(name), second.get_property(name)):
                    return None
            self._work += len(first.properties) + len(second.properties)
        elif isinstance(first, Array):
            for index in range(min(max(first.low, second.low), max(len(first.prefix), len(second.prefix)) + 1)):
                if self._are_disjoint(first.get_item(index), second.get_item(index)):
                    return None
        self._work += 1
        return first.intersect(second)

    def _are_disjoint(self, first: Constraints, second: Constraints) -> bool:
        if first == UNSATISFIABLE or second == UNSATISFIABLE:
            return True
        if not first or not second or first == second:
            return False
        constraints = conjoin_constraints(self.follow_refs(first), self.follow_refs(second))
        if constraints not in self._empty:
            self._empty[constraints] = False  # the result if the computation is cyclic
            with suppress(_RefCycleError):
                self._empty[constraints] = not self.get_shapes(constraints)
        return self._empty[constraints]

    def _mark_in_progress(self, key: SchemaConstraint | Constraints, node: Node) -> None:
        if key in self._in_progress:
            raise _RefCycleError("circular reference outside any property or item", "$ref", node.pointer)
        self._in_progress.add(key)

    def _intersect_clauses(self, clauses: list[_Clause], constraints: Constraints = ()) -> list[Shape]:
        shapes = _ALL_SHAPES
        for clause in sorted(clauses, key=lambda clause: clause.is_branching):
            try:
                over_budget = clause.is_branching and shapes is not _ALL_SHAPES and self._work > _MAX_WORK
                if clause.shapes is None or over_budget:
                    raise InexactGrammarError
                shapes = (
                    self._apply_one_of(shapes, clause) if clause.one_of else self._intersect_all(shapes, clause.shapes)
                )
            except InexactGrammarError:
                shapes = [_defer_keyword(shape, clause.location, allows_extra=True) for shape in shapes]
            if not shapes:
                self.empty_causes[constraints] = clause.location
                break
        return shapes

    def _intersect_all(self, left: list[Shape], right: list[Shape]) -> list[Shape]:
        if left is _ALL_SHAPES:
            return right
        product: dict[Shape, None] = {}
        for first in left:
            for second in right:
                if first.kind == second.kind and (intersection := self.intersect_shapes(first, second)):
                    product[intersection] = None
                    if intersection is first:
                        break  # the remaining shapes in `right` could only add subsets of this one
            if len(product) > len(left) + len(right) + _MAX_GROWTH:
                raise InexactGrammarError
        return list(product)

    def _apply_one_of(self, shapes: list[Shape], clause: _Clause) -> list[Shape]:
        """Intersect `shapes` with each `oneOf` branch of `clause`, and subtract the overlapping branches."""
        branches = [self._get_node_shapes(option, option.node) for option in clause.one_of]
        narrowed = [self._intersect_all(shapes, branch) for branch in branches]
        overlapping = [shape for branch in narrowed for shape in branch]
        if len(overlapping) > len(shapes) + sum(map(len, branches)) + _MAX_GROWTH:
            raise InexactGrammarError
        disjoint = {kind for kind in TOP_SHAPES if self._are_discriminated([s for s in overlapping if s.kind == kind])}
        exclusive: list[Shape] = []
        for branch, option in zip(narrowed, clause.one_of, strict=True):
            for shape in branch:
                is_disjoint = shape.kind in disjoint
                others = (pair for pair in zip(branches, clause.one_of, strict=True) if pair[1] is not option)
                try:
                    exclusive += [shape] if is_disjoint else self._subtract_all(shape, others, clause.location)
                except InexactGrammarError:
                    exclusive.append(_defer_keyword(shape, clause.location))
        if len(exclusive) > len(overlapping) + _MAX_GROWTH:
            return [_defer_keyword(shape, clause.location) for shape in overlapping]
        return exclusive

    def _are_discriminated(self, shapes: list[Shape]) -> bool:
        """Return whether constants discriminate the same-typed `shapes`, which avoids a pairwise comparison."""
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        if len(shapes) < 2 or not objects:
            return len(shapes) < 2 or _are_distinct_constants(shapes)
        for key in objects[0].required:
            tags = [self.follow_refs(shape.get_property(key)) for shape in objects if key in shape.required]
            if len(tags) == len(objects) and all(map(_is_enumerated, tags)):
                with suppress(_RefCycleError):
                    if _are_distinct_constants([tag for constraints in tags for tag in self.get_shapes(constraints)]):
                        return True
        return False

    def _subtract_all(
        self, shape: Shape, others: Iterable[tuple[list[Shape], SchemaConstraint]], location: KeywordLocation
    ) -> list[Shape]:
        pieces = [shape]
        for branch, option in others:
            similar = [other for other in branch if other.kind == shape.kind]
            if similar and self._work > _MAX_WORK:
                raise InexactGrammarError
            kept = []
            for piece in pieces:
                if any(self.intersect_shapes(piece, other) for other in similar):
                    negation = option._replace(origin=location).apply_to(option.node, negated=True)
                    kept += self._intersect_all([piece], self.get_shapes(negation))
                else:
                    kept.append(piece)
            pieces = kept
            if len(pieces) > _MAX_GROWTH // 2 or any(location in piece.deferred for piece in pieces):
                raise InexactGrammarError
        return pieces

    def _get_node_shapes(self, constraint: SchemaConstraint, node: Node, *, negated: bool = False) -> list[Shape]:
        return self.get_shapes(self.follow_refs(constraint.apply_to(node, negated=negated)))

    def _get_clauses(self, constraint: SchemaConstraint) -> list[_Clause]:
        if constraint not in self._clauses:
            self._mark_in_progress(constraint, constraint.node)
            try:
                self._clauses[constraint] = self._expand_constraint(constraint)
            finally:
                self._in_progress.remove(constraint)
        return self._clauses[constraint]

    def _expand_constraint(self, constraint: SchemaConstraint) -> list[_Clause]:
        node = constraint.node
        if node.raw is False:
            return [_Clause(constraint.get_keyword_location("false"), [])]
        if constraint.negated:
            return [self._build_union(constraint.get_keyword_location("not"), self._iter_violations(constraint))]
        clauses = [clause for keyword in node.keywords for clause in self._expand_keyword(constraint, keyword)]
        # Keys follow document order, so a base schema's properties come first only if its reference does.
        first = next((key for key in node.keywords if key in ("properties", "allOf", "$ref")), None)
        last = next((key for key in reversed(node.keywords) if key in local.TYPE_SPECIFIC), "type")
        own_clause = _Clause(constraint.get_keyword_location(last), local.build_allowed_shapes(constraint))
        clauses.insert(len(clauses) if first in ("allOf", "$ref") else 0, own_clause)
        if any(keyword in node.keywords for keyword in _UNEVALUATED):
            shapes = [_apply_unevaluated(shape, constraint) for shape in self._intersect_clauses(clauses)]
            return [_Clause(clauses[0].location, shapes, is_branching=len(shapes) > len(TOP_SHAPES))]
        return clauses

    def _expand_keyword(self, constraint: SchemaConstraint, keyword: str) -> Iterator[_Clause]:
        """Yield the clauses of `keyword`, unless it is type-specific."""
        if keyword in local.TYPE_SPECIFIC:
            return
        value, location = constraint.node.keywords[keyword], constraint.get_keyword_location(keyword)
        inner = constraint._replace(origin=location)
        if keyword in ("enum", "const"):
            yield _Clause(location, local.build_enum_shapes(value if keyword == "enum" else [value], constraint))
        elif keyword == "allOf" or keyword in REFERENCES:
            for part in value if keyword == "allOf" else [self.document.resolve_reference(constraint.node, keyword)]:
                if part is None or part.raw is False:
                    yield _Clause(location, None if part is None else [])
                else:
                    yield from self._get_clauses(constraint._replace(node=part))
        elif keyword == "anyOf":
            yield self._build_union(location, (self._get_node_shapes(constraint, branch) for branch in value))
        elif keyword == "oneOf":
            branches = tuple(constraint._replace(node=branch) for branch in value)
            yield _Clause(location, [], is_branching=True, one_of=branches)
        elif keyword == "not":
            yield _Clause(location, self._get_node_shapes(inner, value, negated=True), is_branching=True)
        elif keyword == "if":
            yield self._build_union(location, self._expand_conditional(constraint))
        elif keyword in _DEPENDENCIES:
            for name, dependency in value.items():
                yield self._build_union(location, self._expand_dependency(constraint, name, dependency))

    def _expand_conditional(self, constraint: SchemaConstraint) -> Iterator[list[Shape]]:
        keywords = constraint.node.keywords
        inner = constraint._replace(origin=constraint.get_keyword_location("if"))
        for keyword, negated in (("then", False), ("else", True)):
            if keyword in keywords or not constraint.negated:
                node = keywords.get(keyword)
                outcome = self._get_node_shapes(constraint, node, negated=constraint.negated) if node else None
                condition = self._get_node_shapes(inner, keywords["if"], negated=negated)
                yield condition if outcome is None else self._intersect_all(condition, outcome)

    def _expand_dependency(
        self, constraint: SchemaConstraint, name: str, target: list[str] | Node
    ) -> Iterator[list[Shape]]:
        if not constraint.negated:
            yield [local.forbid_key(name), *(shape for shape in _ALL_SHAPES if shape.kind != "object")]
        if isinstance(target, Node):
            shapes = self._get_node_shapes(constraint, target, negated=constraint.negated)
            yield self._intersect_all([local.require_keys(name)], shapes)
        elif constraint.negated:
            yield self._intersect_all([local.require_keys(name)], list(map(local.forbid_key, target)))
        else:
            yield [local.require_keys(*dict.fromkeys([name, *target]))]

    def _iter_violations(self, constraint: SchemaConstraint) -> Iterator[list[Shape]]:
        """Yield the shapes of each possible violation of the subschema of `constraint`."""
        yield list(local.iter_violating_shapes(constraint))
        for keyword, value in constraint.node.keywords.items():
            if keyword in ("enum", "const"):
                values = value if keyword == "enum" else [value]
                nested = [local.build_const_node(v, constraint.node) for v in values if isinstance(v, list | dict)]
                scalars = local.build_enum_complement(values, constraint)
                yield self._intersect_all(scalars, self._negate_all(constraint, nested))
            elif keyword in REFERENCES:
                if (target := self.document.resolve_reference(constraint.node, keyword)) is None:
                    raise InexactGrammarError
                yield self._get_node_shapes(constraint, target, negated=True)
            elif keyword == "allOf":
                yield from (self._get_node_shapes(constraint, part, negated=True) for part in value)
            elif keyword in ("anyOf", "oneOf"):
                yield self._negate_all(constraint, value)
                for pair in combinations(value, 2) if keyword == "oneOf" else ():
                    yield self._intersect_all(*(self._get_node_shapes(constraint, branch) for branch in pair))
            elif keyword == "not":
                yield self._get_node_shapes(constraint, value)
            elif keyword == "if":
                yield from self._expand_conditional(constraint)
            elif keyword in _DEPENDENCIES:
                for name, dependency in value.items():
                    yield from self._expand_dependency(constraint, name, dependency)
            elif keyword in _UNEVALUATED:
                kind = "array" if keyword == "unevaluatedItems" else "object"
                yield [_defer_keyword(TOP_SHAPES[kind], constraint.get_keyword_location(keyword))]

    def _negate_all(self, constraint: SchemaConstraint, nodes: list[Node]) -> list[Shape]:
        return self.get_shapes(sum((constraint.apply_to(node, negated=True) for node in nodes), ()))

    def _build_union(self, location: KeywordLocation, parts: Iterable[list[Shape]]) -> _Clause:
        shapes: dict[Shape, None] = {}
        try:
            for part in parts:
                if self._work > _MAX_WORK and location.keyword != "anyOf":
                    raise InexactGrammarError
                shapes.update(dict.fromkeys(part))
        except InexactGrammarError:
            return _Clause(location, None)
        return _Clause(location, list(shapes), is_branching=True)


def _is_enumerated(constraints: Constraints) -> bool:
    return any("const" in constraint.node.keywords or "enum" in constraint.node.keywords for constraint in constraints)


def _are_distinct_constants(shapes: list[Shape]) -> bool:
    value_lists = [shape.values for shape in shapes if isinstance(shape, String | Number) and shape.values]
    return len(value_lists) == len(shapes) and len(set[object]().union(*value_lists)) == sum(map(len, value_lists))


def _defer_keyword(shape: Shape, location: KeywordLocation, *, allows_extra: bool = False) -> Shape:
    """Add `location` to `shape.deferred`. `allows_extra` permits properties that the keyword may require."""
    shape = replace(shape, deferred=(*shape.deferred, location))
    if allows_extra and isinstance(shape, Object):
        shape.allows_extra = True
    return shape


def _apply_unevaluated(shape: Shape, constraint: SchemaConstraint) -> Shape:
    keyword = "unevaluatedItems" if isinstance(shape, Array) else "unevaluatedProperties"
    node = constraint.node.keywords.get(keyword)
    if node is None or not isinstance(shape, Array | Object):
        return shape
    if shape.deferred or constraint.origin or (isinstance(shape, Array) and shape.contains):
        return _defer_keyword(shape, constraint.get_keyword_location(keyword))
    rest = constraint.apply_to(node)
    if isinstance(shape, Array):
        items = enumerate(shape.prefix)
        prefix = tuple(item if i < shape.evaluated else conjoin_constraints(item, rest) for i, item in items)
        rest = shape.rest if shape.evaluated == inf else conjoin_constraints(shape.rest, rest)
        return replace(shape, prefix=prefix, rest=rest, evaluated=inf)
    if shape.evaluated:
        return shape
    extra = AdditionalProperties(tuple((pattern, ()) for pattern in shape.patterns), rest)
    added = {name: extra.get_constraints(name, named=name in shape.declared) for name in shape.properties}
    properties = {name: conjoin_constraints(constraints, added[name]) for name, constraints in shape.properties.items()}
    additional = (*shape.additional, extra)
    return replace(shape, properties=properties, additional=additional, allows_extra=True, evaluated=True)
