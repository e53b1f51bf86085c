"""Finite automata for string constraints that need intersection, complement or lookahead."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import TypeAlias, TypeVar

from grammars.cache import cache_per_owner
from grammars.errors import InexactGrammarError
from grammars.rules.chars import ANY, Chars
from grammars.rules.traversal import Stack, expand_stack, find_reachable_rules, iter_descendants
from grammars.rules.tree import NOTHING, Alt, Assertion, Expr, Seq, alt, lexeme, repeat, seq

MAX_STATES = 800
_MAX_STEPS = 60_000  # of the subset construction, which lookahead and counted loops can make exponential
_MAX_FILL_IN = 1_500  # terms created during state elimination

_Pair: TypeAlias = tuple[int, int] | None  # None is the dead state
_START: _Pair = 0, 0
_State = TypeVar("_State", bound=Hashable)


@dataclass(frozen=True, slots=True, eq=False)
class Automaton:
    """A complete deterministic automaton that starts in state 0."""

    alphabet: Sequence[Chars]  # a partition of all characters
    rows: Sequence[Sequence[int]]  # the transition table, indexed by state and symbol
    accepting: Sequence[bool]

    def __invert__(self) -> "Automaton":
        return Automaton(self.alphabet, self.rows, [not accepts for accepts in self.accepting])

    def __and__(self, other: "Automaton") -> "Automaton":
        alphabet = partition_alphabet([*self.alphabet, *other.alphabet])
        symbols = [(self.get_symbol(chars.first), other.get_symbol(chars.first)) for chars in alphabet]
        self_live, other_live = self.find_live_states(), other.find_live_states()

        def get_row(state: _Pair) -> list[_Pair]:
            if state is None:
                return [None] * len(symbols)
            pairs = ((self.rows[state[0]][a], other.rows[state[1]][b]) for a, b in symbols)
            return [pair if pair[0] in self_live and pair[1] in other_live else None for pair in pairs]

        return _build_dfa(alphabet, _START, get_row, lambda s: s and self.accepting[s[0]] and other.accepting[s[1]])

    def get_symbol(self, character: str) -> int:
        return next(index for index, chars in enumerate(self.alphabet) if character in chars)

    def find_live_states(self) -> set[int]:
        """Return the states from which an accepting state is reachable."""
        sources = defaultdict(list)
        for state, row in enumerate(self.rows):
            for target in set(row):
                sources[target].append(state)
        found = [state for state, accepts in enumerate(self.accepting) if accepts]
        live = set(found)
        for state in found:
            unvisited = [source for source in sources[state] if source not in live]
            live.update(unvisited)
            found += unvisited
        return live

    def minimize(self) -> "Automaton":
        groups, count = [int(accepts) for accepts in self.accepting], 0
        distinct = list(dict.fromkeys(zip(*self.rows, strict=True)))
        while True:
            group_ids: dict[tuple[int, ...], int] = {}
            signatures = zip(groups, *([groups[target] for target in column] for column in distinct), strict=True)
            groups = [group_ids.setdefault(signature, len(group_ids)) for signature in signatures]
            if len(group_ids) == count:
                break
            count = len(group_ids)
        members = {group: state for state, group in enumerate(groups)}
        rows = [[groups[target] for target in self.rows[members[group]]] for group in range(count)]
        return Automaton(self.alphabet, rows, [self.accepting[members[group]] for group in range(count)])

    def limit_length(self, low: int, high: int | None) -> "Automaton":
        live = self.find_live_states()

        def get_row(state: _Pair) -> Sequence[_Pair]:
            if state is None or state[1] == high:
                return [None] * len(self.alphabet)
            count = state[1] + 1 if high is not None else min(state[1] + 1, low)
            return [(target, count) if target in live else None for target in self.rows[state[0]]]

        return _build_dfa(self.alphabet, _START, get_row, lambda s: s and self.accepting[s[0]] and s[1] >= low)


class StateEliminator:
    """Converts an automaton to a non-recursive expression by state elimination (Arden's rule)."""

    def __init__(self, automaton: Automaton, name: str, encode: Callable[[Expr], Expr], end: str) -> None:
        """Apply `encode` to each transition's characters in `automaton`, and append `end` to each accepted string."""
        live = automaton.find_live_states()
        self._name = name
        self._runs: dict[int, Expr] = {}  # the self-loop of each state
        self._exits: dict[int, dict[int, Expr]] = {}
        self._ends: dict[int, Expr] = {state: end if automaton.accepting[state] else NOTHING for state in live | {0}}
        self._sources: dict[int, set[int]] = defaultdict(set)
        for state in sorted(live | {0}):
            edges = defaultdict(list)
            for chars, target in zip(automaton.alphabet, automaton.rows[state], strict=True):
                if target in live:
                    edges[target].append(chars)
            self._runs[state] = encode(repeat(_merge_chars(tuple(edges.pop(state))))) if state in edges else ""
            self._exits[state] = {target: encode(_merge_chars(tuple(parts))) for target, parts in edges.items()}
            for target in edges:
                self._sources[target].add(state)

    def build_expression(self) -> Expr:
        fill = 0
        ready = [state for state in self._exits if state and not self._get_cost(state)]
        while len(self._exits) > 1:
            if not ready:
                ready.append(min(self._exits.keys() - {0}, key=self._get_cost))
                if (fill := fill + self._get_cost(ready[0]) + len(self._exits) // 50) > _MAX_FILL_IN:
                    raise InexactGrammarError
            sources = self._eliminate_state(ready.pop())
            ready += [source for source in sources if source and not self._get_cost(source) and source not in ready]
        return seq(self._pop_loop(0), self._ends[0])

    def _get_cost(self, state: int) -> int:
        exits = self._exits[state]
        return len(self._sources[state]) * (len(exits) - (state in exits))

    def _pop_loop(self, state: int) -> Expr:
        run = self._runs[state]
        return seq(run, repeat(seq(self._exits[state].pop(state, NOTHING), run)))

    def _eliminate_state(self, state: int) -> list[int]:
        sources = sorted(self._sources.pop(state, ()))
        loop = self._pop_loop(state)
        edges = self._exits.pop(state)
        outgoing = {target: self._share_expr(seq(loop, edge), len(sources)) for target, edge in edges.items()}
        ending = self._share_expr(seq(loop, self._ends[state]), len(sources))
        for target in outgoing:
            self._sources[target].discard(state)
        for source in sources:
            exits = self._exits[source]
            entry = self._share_expr(exits.pop(state), len(outgoing) + (ending is not NOTHING))
            self._ends[source] = alt(self._ends[source], seq(entry, ending))
            for target, edge in outgoing.items():
                exits[target] = alt(exits.get(target, NOTHING), seq(entry, edge))
                self._sources[target] |= {source} - {target}
        return sources

    def _share_expr(self, expr: Expr, use_count: int) -> Expr:
        return lexeme(self._name, expr) if use_count > 1 and isinstance(expr, Seq | Alt) else expr


@lru_cache(4096)
def _merge_chars(parts: tuple[Chars, ...]) -> Chars:
    return Chars.from_ranges(span for chars in parts for span in chars.ranges)


def partition_alphabet(sets: Iterable[Chars]) -> list[Chars]:
    """Return the coarsest partition of all characters that refines every set in `sets`."""
    boundaries: dict[int, int] = defaultdict(int)
    for index, chars in enumerate(dict.fromkeys([ANY, *sets])):
        for low, high in chars.ranges:
            boundaries[low] ^= 1 << index
            boundaries[high + 1] ^= 1 << index
    classes = defaultdict(list)
    membership = 0
    for low, stop in pairwise(sorted(boundaries)):
        if membership := membership ^ boundaries[low]:
            classes[membership].append((low, stop - 1))
    return [Chars(tuple(ranges)) for ranges in classes.values()]


def _build_dfa(
    alphabet: Sequence[Chars],
    start: _State,
    get_row: Callable[[_State], Sequence[_State]],
    is_accepting: Callable[[_State], object],
) -> Automaton:
    states, state_ids, rows = [start], {start: 0}, []
    for state in states:
        targets = get_row(state)
        for target in targets:
            if target not in state_ids:
                state_ids[target] = len(states)
                states.append(target)
        if len(states) > MAX_STATES:
            raise InexactGrammarError
        rows.append([state_ids[target] for target in targets])
    return Automaton(alphabet, rows, [bool(is_accepting(state)) for state in states])


def compile_words(words: Iterable[str]) -> Automaton:
    """Build the automaton that accepts exactly `words`. Each state is a set of remaining suffixes."""
    start = frozenset(words)
    alphabet = partition_alphabet(Chars.from_chars(character) for character in sorted(set("".join(start))))
    symbols = [chars.first for chars in alphabet]

    def get_row(suffixes: frozenset[str]) -> list[frozenset[str]]:
        by_first_char = defaultdict(list)
        for suffix in suffixes:
            by_first_char[suffix[:1]].append(suffix[1:])
        return [frozenset(by_first_char.get(symbol, ())) for symbol in symbols]

    return _build_dfa(alphabet, start, get_row, lambda suffixes: "" in suffixes)


# An NFA thread: a stack, and the positive or negative lookaheads that the remaining text must satisfy.
_Thread: TypeAlias = "tuple[Stack, frozenset[tuple[_Threads, bool]]]"
_Threads: TypeAlias = "frozenset[_Thread]"


@cache_per_owner
def compile_expression(expr: Expr) -> Automaton | None:
    """Build the minimal automaton of `expr`, or return None if it exceeds the size limits."""
    try:
        return _SubsetConstruction(expr).build_automaton().minimize()
    except InexactGrammarError:
        return None


class _SubsetConstruction:
    """The subset construction. Each state includes the class of the previous character, for `^` and `\\b`."""

    def __init__(self, expr: Expr) -> None:
        bodies = [expr, *(rule.body for rule in find_reachable_rules(expr))]
        parts = [part for body in bodies for part in iter_descendants(body)]
        self._start: _Threads = frozenset({((expr, None), frozenset())})
        words = (part.item for part in parts if isinstance(part, Assertion) and part.kind == "boundary")
        self._word = next((word for word in words if isinstance(word, Chars)), Chars(()))
        sets = [part for part in parts if isinstance(part, Chars)]
        sets += map(Chars.from_chars, sorted({char for part in parts if isinstance(part, str) for char in part}))
        self._alphabet = partition_alphabet(sets)
        self._steps = 0
        self._closures: dict[tuple[_Threads, str, bool], list[_Thread]] = {}

    def build_automaton(self) -> Automaton:
        symbols = [(chars.first, "a" if chars.first in self._word else " ") for chars in self._alphabet]
        return _build_dfa(
            self._alphabet,
            (self._start, ""),
            lambda state: [(self._advance_threads(*state, character), kind) for character, kind in symbols],
            lambda state: self._is_accepting(*state),
        )

    def _advance_threads(self, threads: _Threads, last: str, character: str) -> _Threads:
        moved: set[_Thread] = set()
        for stack, lookaheads in self._get_closure(threads, last, character in self._word):
            if stack is None:
                continue
            head, rest = stack
            if isinstance(head, str) and head[0] == character:
                rest = (head[1:], rest) if head[1:] else rest
            elif not (isinstance(head, Chars) and character in head):
                continue
            remaining = [(self._advance_threads(ahead, last, character), expected) for ahead, expected in lookaheads]
            if all(ahead or not expected for ahead, expected in remaining):
                moved.add((rest, frozenset(lookahead for lookahead in remaining if lookahead[0])))
        self._steps += len(moved)
        return frozenset(moved)

    def _is_accepting(self, threads: _Threads, last: str) -> bool:
        return any(
            stack is None and all(self._is_accepting(ahead, last) == expected for ahead, expected in lookaheads)
            for stack, lookaheads in self._get_closure(threads, last, False)
        )

    def _get_closure(self, threads: _Threads, last: str, next_is_word: bool) -> list[_Thread]:
        if (key := (threads, last, next_is_word)) not in self._closures:
            self._closures[key] = list(self._iter_closure(*key))
        return self._closures[key]

    def _iter_closure(self, threads: _Threads, last: str, next_is_word: bool) -> Iterator[_Thread]:
        pending, seen = list(threads), set()
        while pending:
            if (thread := pending.pop()) in seen:
                continue
            seen.add(thread)
            self._steps += 1
            if self._steps > _MAX_STEPS:
                raise InexactGrammarError
            stack, lookaheads = thread
            if stack is None or (isinstance(stack[0], str | Chars) and stack[0]):
                yield thread
            elif not isinstance(head := stack[0], Assertion):
                pending += [(branch, lookaheads) for branch in expand_stack(*stack)]
            elif head.kind == "ahead":
                ahead: _Threads = frozenset({((head.item, None), frozenset())})
                pending.append((stack[1], lookaheads | {(ahead, head.expected)}))
            elif (last == "" if head.kind == "start" else (last == "a") != next_is_word) == head.expected:
                pending.append((stack[1], lookaheads))
