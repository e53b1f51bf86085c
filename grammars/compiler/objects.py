"""Grammar rules for JSON objects."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

from grammars.compiler.sequences import COLON, COMMA, Builder, build_list, build_stateful_list, wrap_in_brackets
from grammars.errors import InexactGrammarError
from grammars.lexemes import string_constraints
from grammars.lexemes.string_constraints import PatternConstraint, StringConstraints
from grammars.rules.tree import NOTHING, Alt, Expr, alt, repeat, seq
from grammars.schema.document import UNSATISFIABLE, Constraints, conjoin_constraints
from grammars.schema.shapes import Object, String

_MAX_PATTERNS = 8
_MAX_KEY_CLASSES = 24
_MAX_TRACKED_KEYS = 5  # keys whose subsets the grammar tracks, when keys may come in any order
_MAX_TRACKED_OPTIONALS = 6  # keys whose subsets the grammar tracks; above this, validation rejects duplicates
_MAX_STATES = 200
_MAX_COUNTED_KEYS = 8  # optional keys that are counted before a required one, as llama.cpp unrolls every count

_State: TypeAlias = tuple[int, frozenset[int], int]  # (runs emitted, optional keys emitted, member count)


def select_variants(builder: Builder, shapes: list[Object]) -> list[Object]:
    """Expand the existential constraints of `shapes`, and drop closed variants that require a key only by negation."""
    expanded = [variant for shape in shapes for variant in _expand_existentials(builder, shape)]
    plain = [s for s in expanded if not _is_closed(builder, s) or set(s.required) <= set(s.declared)]
    from_negation = [shape for shape in expanded if any(keyword == "not" for keyword, _ in shape.locations)]
    return [shape for shape in expanded if not plain or shape in plain or shape not in from_negation]


def _is_closed(builder: Builder, shape: Object) -> bool:
    return builder.closed and shape.has_properties and not shape.allows_extra and shape.low <= len(shape.properties)


def _expand_existentials(builder: Builder, shape: Object) -> list[Object]:
    """Rewrite an `ExistsConstraint` as a union over the keys of `shape`, or defer it if the key set is open."""
    if not shape.existentials:
        return [shape]
    existential, *remaining = shape.existentials
    if remaining or not (shape.is_sealed or (_is_closed(builder, shape) and not shape.patterns)):
        locations = (existential.location for existential in shape.existentials)
        return [replace(shape, existentials=(), low=max(shape.low, 1), deferred=(*shape.deferred, *locations))]
    names = list(filter(existential.name.accepts_value, shape.properties))
    if not existential.value and not set(names).isdisjoint(shape.required):
        return [replace(shape, existentials=())]
    choices = (Object(properties={name: existential.value}, required=(name,)) for name in names)
    intersections = (builder.normal.intersect_shapes(replace(shape, existentials=()), choice) for choice in choices)
    return [variant for variant in intersections if isinstance(variant, Object)]


class ObjectBuilder:
    def __init__(self, builder: Builder, shape: Object, name: str) -> None:
        self._builder = builder
        self._shape = shape
        self._name = name
        self._closed = _is_closed(builder, shape)
        self._required = frozenset(shape.required)
        self._key_shapes = [names for names in builder.normal.get_shapes(shape.names) if isinstance(names, String)]
        is_full = shape.high == len(shape.required)
        self._named: dict[str, Expr] = {}
        enum_keys = (key for names in self._key_shapes for key in names.values or ())
        for key in dict.fromkeys([*shape.declared, *shape.properties, *enum_keys]):
            is_allowed = key in self._required or not (is_full or (self._closed and key not in shape.declared))
            if is_allowed and (member := self._build_member(key)) is not NOTHING:
                self._named[key] = member
        self._unnamed = NOTHING if is_full or shape.is_sealed else self._build_additional_member()

    def build_rules(self) -> Expr:
        shape = self._shape
        if not self._required <= self._named.keys():
            return NOTHING
        # Counts that the keys already guarantee need no tracking.
        low = shape.low if shape.low > max(len(self._required), 1) else 0
        high = None if self._unnamed is NOTHING and (shape.high or 0) >= len(self._named) else shape.high
        if not self._named:
            members = build_list(self._unnamed, low, high)
        else:
            build_members = self._build_ordered if self._builder.closed else self._build_unordered
            try:
                members = build_members(low, high)
            except InexactGrammarError:
                self._builder.defer_keywords(shape, "minProperties", "maxProperties")
                members = build_members(0, None)
        return wrap_in_brackets("{}", members, may_be_empty=not shape.low and not self._required)

    def _build_member(self, key: str) -> Expr:
        if self._shape.names:
            matching = [names for names in self._key_shapes if names.accepts_value(key)]
            if not matching:
                return NOTHING
            if all(names.deferred for names in matching):
                self._builder.defer_keywords(matching[0])
        return self._builder.build_member(key, self._shape.get_property(key))

    def _build_additional_member(self) -> Expr:
        """Build the rule for undeclared keys, with one alternative per combination of matched patterns."""
        builder, shape = self._builder, self._shape
        if self._closed and not shape.patterns:
            return NOTHING
        try:
            classes = self._partition_keys()
        except InexactGrammarError:
            builder.defer_keywords(shape, "patternProperties", "additionalProperties")
            classes = [((), ())]
        options = []
        for matches, constraints in classes:
            if (value := builder.build_value(constraints, f"{self._name}-value")) is NOTHING:
                continue
            for names in self._key_shapes:
                if names.values is None:
                    text = names.text & StringConstraints(matches, tuple(shape.properties))
                    key, relaxed = string_constraints.build_string(text, f"{self._name}-key")
                    builder.defer_keywords(names, *relaxed)
                    if relaxed and (matches or text.excluded):
                        builder.defer_keywords(shape, "properties", "patternProperties", "additionalProperties")
                    options.append(seq(key, COLON, value))
        members = alt(*options)
        return members if members is NOTHING else builder.add_rule(f"{self._name}-other", members)

    def _partition_keys(self) -> list[tuple[tuple[PatternConstraint, ...], Constraints]]:
        patterns = list(dict.fromkeys(pattern for extra in self._shape.additional for pattern, _ in extra.patterns))
        if len(patterns) > _MAX_PATTERNS:
            raise InexactGrammarError
        classes: list[tuple[PatternConstraint, ...]] = [()]
        for pattern in patterns:
            splits = ((*matches, pattern._replace(expected=flag)) for matches in classes for flag in (True, False))
            classes = [matches for matches in splits if len(matches) == 1 or string_constraints.is_satisfiable(matches)]
            if len(classes) > _MAX_KEY_CLASSES:
                raise InexactGrammarError
        return [(matches, self._get_value_constraints(matches)) for matches in classes]

    def _get_value_constraints(self, matches: tuple[PatternConstraint, ...]) -> Constraints:
        matched = {match for match in matches if match.expected}
        if self._closed and not matched:
            return UNSATISFIABLE
        parts: list[Constraints] = []
        for extra in self._shape.additional:
            parts += [part for pattern, part in extra.patterns if pattern in matched] or [extra.unmatched]
        return reduce(conjoin_constraints, parts, ())

    def _build_ordered(self, low: int, high: int | None) -> Expr:
        elements = [(member, key in self._required) for key, member in self._named.items()]
        return _MemberOrdering(self._builder, elements, self._unnamed, self._name).build_members(low, high)

    def _build_unordered(self, low: int, high: int | None) -> Expr:
        """Build members in any order. The state is the set of tracked keys; validation rejects other duplicates."""
        tracked = [key for key in self._named if len(self._named) < _MAX_TRACKED_KEYS - 1 or key in self._required]
        untracked = alt(*(member for key, member in self._named.items() if key not in tracked), self._unnamed)
        if isinstance(untracked, Alt) and untracked.items:
            untracked = self._builder.add_rule(f"{self._name}-optional", untracked)
        orders = [tracked, list(self._shape.required)]

        def get_next_keys(emitted: frozenset[str]) -> list[str]:
            if len(tracked) <= _MAX_TRACKED_KEYS:
                return [key for key in tracked if key not in emitted]
            # Tracking every subset needs too many states, so these keys follow the order of `properties` or `required`.
            index = len(emitted)
            return [order[index] for order in orders if index < len(order) and emitted.issuperset(order[:index])]

        def iter_edges(state: tuple[frozenset[str], int]) -> Iterator[tuple[Expr, tuple[frozenset[str], int]]]:
            emitted, count = state
            if count != high:
                count = min(count + 1, high or low)
                yield untracked, (emitted, count)
                yield from ((self._named[key], (emitted | {key}, count)) for key in get_next_keys(emitted))

        def is_accepting(state: tuple[frozenset[str], int]) -> bool:
            return self._required <= state[0] and state[1] >= low

        try:
            return build_stateful_list(self._builder, (frozenset[str](), 0), iter_edges, is_accepting, self._name)
        except InexactGrammarError:
            if low or high is not None:
                raise
            return self._build_ordered(0, None)


class _MemberOrdering:
    """The member order of a closed object.

    Required keys follow the schema's order. An optional key may appear anywhere after the required keys that precede it
    in the schema, so a model that skips one can still emit it later.
    """

    def __init__(self, builder: Builder, members: Sequence[tuple[Expr, bool]], unnamed: Expr, name: str) -> None:
        """`members` holds `(rule, is_required)` pairs. `unnamed` members may follow the last required one."""
        self._builder = builder
        self._unnamed = unnamed
        self._name = name
        self._runs: list[list[Expr]] = []  # required members, grouped where no optional member can separate them
        self._optional: list[Expr] = []
        self._optional_counts = [0]  # the number of optional members allowed after each number of runs
        for member, required in members:
            if not required:
                self._optional.append(member)
                self._optional_counts[-1] += 1
            elif self._runs and not self._optional:
                self._runs[-1].append(member)
            else:
                self._runs.append([member])
                self._optional_counts.append(self._optional_counts[-1])

    def build_members(self, low: int, high: int | None) -> Expr:
        """Build `low` to `high` members, at least one. Raise `InexactGrammarError` if that exceeds the state limit."""
        unbounded = not low and high is None
        only_last = unbounded and sum(self._optional_counts) == 1 and self._unnamed is NOTHING
        tracked = bool(self._optional) and not only_last and self._can_track_optionals()
        return self._build_stateless() if unbounded and not tracked else self._build_stateful(low, high, tracked)

    def _can_track_optionals(self) -> bool:
        if len(self._optional) > _MAX_TRACKED_OPTIONALS:
            return False
        states = sum(2**count for count in self._optional_counts)
        return states <= _MAX_STATES and self._builder.reserve_states(states)

    def _build_stateful(self, low: int, high: int | None, tracked: bool) -> Expr:
        untracked = [NOTHING] * len(self._optional_counts) if tracked else self._build_optional_choices()

        def iter_edges(state: _State) -> Iterator[tuple[Expr, _State]]:
            run_index, emitted, count = state
            next_count = min(count + 1, high or low)
            if count == high:
                return
            if run_index == len(self._runs):
                yield self._unnamed, (run_index, emitted, next_count)
            elif high is None or count + len(self._runs[run_index]) <= high:
                count_after_run = min(count + len(self._runs[run_index]), high or low)
                yield self._build_run(run_index), (run_index + 1, emitted, count_after_run)
            yield untracked[run_index], (run_index, emitted, next_count)
            for index in range(self._optional_counts[run_index] if tracked else 0):
                if index not in emitted:
                    yield self._optional[index], (run_index, emitted | {index}, next_count)

        def is_accepting(state: _State) -> bool:
            return state[0] == len(self._runs) and state[2] >= low

        return build_stateful_list(self._builder, (0, frozenset[int](), 0), iter_edges, is_accepting, self._name)

    def _build_stateless(self) -> Expr:
        """Build members without state. Consecutive optional members are limited by count, so duplicates can occur."""
        *choices, last = self._build_optional_choices()
        limits = [count if count <= _MAX_COUNTED_KEYS else None for count in self._optional_counts]
        gaps = list(zip(choices, limits, strict=False))
        gaps.append((alt(last, self._unnamed), self._optional_counts[-1] if self._unnamed is NOTHING else None))
        (first, max_count), *later_gaps = gaps
        if not later_gaps:
            return build_list(first, 1, max_count)
        items = [repeat(seq(first, COMMA), 0, max_count)]
        for index, (choice, max_count) in enumerate(later_gaps):
            items += [COMMA if index else "", self._build_run(index), repeat(seq(COMMA, choice), 0, max_count)]
        return seq(*items)

    def _build_optional_choices(self) -> list[Expr]:
        """Return the alternation of allowed optional members, indexed by the number of runs already emitted."""
        choices: list[Expr] = [NOTHING]
        for start, stop in zip([0, *self._optional_counts], self._optional_counts, strict=False):
            choice = alt(choices[-1], *self._optional[start:stop])
            choices.append(self._builder.add_rule(f"{self._name}-optional", choice) if stop > max(start, 1) else choice)
        return choices[1:]

    def _build_run(self, index: int) -> Expr:
        first, *others = self._runs[index]
        return seq(first, *(seq(COMMA, member) for member in others))
