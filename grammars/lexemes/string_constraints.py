"""Rules for strings with combined constraints: patterns, formats, lengths and excluded values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from math import inf
from operator import and_
from typing import NamedTuple

from grammars.cache import cache_per_owner
from grammars.errors import InexactGrammarError
from grammars.lexemes import automata, formats, patterns, strings
from grammars.rules.tree import NOTHING, Expr, Repeat, Rule, Seq, lexeme, repeat, seq


def get_min_limit(first: int | None, second: int | None) -> int | None:
    """Return the smaller upper bound, where None means unbounded."""
    return second if first is None else first if second is None else min(first, second)


class PatternConstraint(NamedTuple):
    keyword: str  # "pattern" or "format"
    value: str
    expected: bool = True
    lenient: bool = False  # use Pydantic's semantics instead of the standard's

    def accepts_value(self, text: str) -> bool:
        get_checker = patterns.get_checker if self.keyword == "pattern" else formats.get_checker
        return get_checker(self.value, lenient=self.lenient)(text) == self.expected

    @property
    def tree(self) -> Expr:
        if self.keyword == "pattern":
            return patterns.parse_pattern(self.value, lenient=self.lenient, negated=not self.expected)
        if not self.expected:
            raise InexactGrammarError  # the pattern omits rare valid forms, which its complement would accept
        return patterns.parse_pattern(formats.get_pattern(self.value, lenient=self.lenient))


@dataclass(frozen=True, slots=True)
class StringConstraints:
    matches: tuple[PatternConstraint, ...] = ()
    excluded: tuple[str, ...] = ()
    low: int = 0
    high: int | None = None

    def __and__(self, other: "StringConstraints") -> "StringConstraints":
        matches, excluded = tuple(dict.fromkeys(self.matches + other.matches)), self.excluded + other.excluded
        return StringConstraints(matches, excluded, max(self.low, other.low), get_min_limit(self.high, other.high))

    @property
    def is_contradictory(self) -> bool:
        conflicting = any(match._replace(expected=True) in self.matches for match in self.matches if not match.expected)
        return conflicting or (self.high is not None and self.low > self.high)

    def accepts_value(self, text: str) -> bool:
        length_ok = self.low <= len(text) and (self.high is None or len(text) <= self.high)
        return length_ok and text not in self.excluded and all(match.accepts_value(text) for match in self.matches)


UNCONSTRAINED = StringConstraints()


def build_string(constraints: StringConstraints, name: str) -> tuple[Expr, frozenset[str]]:
    """Return the rule for JSON strings that satisfy `constraints`, and the keywords that were relaxed."""
    if constraints.excluded:
        unlimited = replace(constraints, excluded=())
        constraints = replace(constraints, excluded=tuple(filter(unlimited.accepts_value, constraints.excluded)))
        if unlimited == UNCONSTRAINED:
            return strings.build_string_excluding(name, constraints.excluded), frozenset()
    body, relaxed = _build_with_relaxation(constraints)
    return lexeme(name, body), relaxed


def build_plain_text(pattern: str) -> Expr:
    """Return an `Expr` that accepts raw (non-JSON) strings containing a match of `pattern`."""
    tree = patterns.parse_pattern(pattern)
    constraints = StringConstraints((PatternConstraint("pattern", pattern),))
    return tree if patterns.is_expressible(tree) else _build_from_automaton(constraints, lambda expr: expr, "")


@cache_per_owner
def _build_with_relaxation(constraints: StringConstraints) -> tuple[Expr, frozenset[str]]:
    """Relax `constraints` one at a time, most expensive first, until the remaining ones have an exact grammar."""
    supported = tuple(filter(_is_supported, constraints.matches))
    approximate = [m for m in supported if m.keyword == "format" and m.value in formats.APPROXIMATE_FORMATS]
    relaxed = {match.keyword for match in constraints.matches if match not in supported or match in approximate}
    constraints = replace(constraints, matches=supported)
    while True:
        try:
            return _build_exact_expr(constraints), frozenset(relaxed)
        except InexactGrammarError:
            if constraints.high is not None:
                keyword, constraints = "maxLength", replace(constraints, high=None)
            elif constraints.excluded:
                keyword, constraints = "enum", replace(constraints, excluded=())
            elif constraints.low:
                keyword, constraints = "minLength", replace(constraints, low=0)
            else:
                *kept, dropped = sorted(constraints.matches, key=lambda match: not match.expected)
                keyword, constraints = dropped.keyword, replace(constraints, matches=tuple(kept))
            relaxed.add(keyword)


def _is_supported(match: PatternConstraint) -> bool:
    try:
        tree = match.tree
        return (patterns.is_expressible(tree) and match.expected) or automata.compile_expression(tree) is not None
    except InexactGrammarError:
        return False


def _build_exact_expr(constraints: StringConstraints) -> Expr:
    low, high = constraints.low, constraints.high
    if not constraints.matches and not constraints.excluded:
        return strings.build_bounded_string(low, high)
    if len(constraints.matches) == 1 and not constraints.excluded and (match := constraints.matches[0]).expected:
        tree = _limit_length(match.tree, low, high) if patterns.is_expressible(match.tree) else None
        if tree is match.tree and match.keyword == "format":
            return _build_format(match)
        if tree is not None:
            return seq('"', strings.escape_expression(tree), '"')
    return seq('"', _build_from_automaton(constraints, strings.escape_expression, '"'))


@lru_cache(32)
def _build_format(match: PatternConstraint) -> Rule:
    return Rule(match.value, seq('"', strings.escape_expression(match.tree), '"'), lexeme=True)


def _limit_length(tree: Expr, low: int, high: int | None) -> Expr | None:
    """Restrict `tree` to `low` to `high` characters. Return None if that requires an automaton."""
    shortest, longest = patterns.get_length_bounds(tree)
    if low <= shortest and longest <= (inf if high is None else high):
        return tree
    if low > longest or (high is not None and high < shortest):
        return NOTHING
    items: list[Expr] = list(tree.items) if isinstance(tree, Seq) else [tree]
    varying = [index for index, item in enumerate(items) if len(set(patterns.get_length_bounds(item))) > 1]
    part = items[varying[0]]
    if len(varying) > 1 or not isinstance(part, Repeat) or patterns.get_length_bounds(part.item) != (1, 1):
        return None
    fixed = int(shortest) - part.low
    max_count = part.high if high is None else min(high - fixed, part.high or high)
    items[varying[0]] = repeat(part.item, max(part.low, low - fixed), max_count)
    return seq(*items)


def _build_from_automaton(constraints: StringConstraints, encode: Callable[[Expr], Expr], end: str) -> Expr:
    max_lengths = [patterns.get_length_bounds(match.tree)[1] for match in constraints.matches if match.expected]
    high = constraints.high if (constraints.high or 0) < min(max_lengths, default=inf) else None
    if (high or constraints.low) > automata.MAX_STATES // 2:
        raise InexactGrammarError
    parts = [_build_automaton(match) for match in constraints.matches]
    parts += [~automata.compile_words(constraints.excluded)] if constraints.excluded else []
    automaton = reduce(and_, parts)
    if len(parts) > 1:
        automaton = automaton.minimize()
    if constraints.low or high is not None:
        automaton = automaton.limit_length(constraints.low, high)
    return automata.StateEliminator(automaton, "part", encode, end).build_expression()


@cache_per_owner
def is_satisfiable(matches: tuple[PatternConstraint, ...]) -> bool:
    return 0 in reduce(and_, map(_build_automaton, matches)).find_live_states()


def _build_automaton(match: PatternConstraint) -> automata.Automaton:
    if (automaton := automata.compile_expression(match.tree)) is None:
        raise InexactGrammarError
    return automaton if match.expected else ~automaton
