"""JSON punctuation and the comma-separated lists that arrays and objects share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeVar

from grammars.errors import InexactGrammarError
from grammars.lexemes.numbers import NUMBER
from grammars.lexemes.strings import STRING
from grammars.rules.chars import Chars
from grammars.rules.tree import NEVER, NOTHING, Expr, Rule, alt, optional, repeat, seq
from grammars.schema.document import Constraints
from grammars.schema.normal_form import NormalForm
from grammars.schema.shapes import Shape

MAX_INDENT = 64
_MAX_STATES = 300

_State = TypeVar("_State", bound=Hashable)


class Builder(Protocol):
    """The compiler interface that the array and object rules depend on."""

    normal: NormalForm
    closed: bool

    def build_value(self, constraints: Constraints, name: str) -> Expr: ...
    def build_shape(self, shape: Shape, name: str) -> Expr: ...
    def build_member(self, key: str, constraints: Constraints) -> Expr: ...
    def add_rule(self, name: str, body: Expr) -> Rule: ...
    def reserve_states(self, state_count: int) -> bool: ...
    def defer_keywords(self, shape: Shape, *keywords: str) -> None: ...


def build_barrier(name: str, body: Expr, *, lexeme: bool = False) -> Rule:
    """Build a rule that stops llguidance from merging it, or a rule that contains it, into a single lexeme."""
    return Rule(name, alt(body, NEVER), lexeme=lexeme, lark=body)


_BLANK = Rule("blank", alt(" ", seq("\n", repeat(Chars.from_chars(" \t"), 0, MAX_INDENT))), lexeme=True)
_WS = build_barrier("ws", optional(_BLANK), lexeme=True)
COMMA = build_barrier("comma", seq(",", optional(_BLANK)), lexeme=True)
COLON = build_barrier("colon", seq(":", optional(" ")), lexeme=True)


def wrap_in_brackets(brackets: str, elements: Expr, *, may_be_empty: bool) -> Expr:
    """Wrap `elements`, a non-empty list, in `brackets`."""
    inside = seq(elements, _WS)
    return seq(brackets[0], _WS, optional(inside) if may_be_empty else inside, brackets[1])


def build_list(element: Expr, low: int, high: int | None) -> Expr:
    """Return an `Expr` for `max(low, 1)` to `high` comma-separated occurrences of `element`."""
    return seq(element, repeat(seq(COMMA, element), max(low - 1, 0), None if high is None else high - 1))


def build_stateful_list(
    builder: Builder,
    start: _State,
    iter_edges: Callable[[_State], Iterable[tuple[Expr, _State]]],
    is_accepting: Callable[[_State], bool],
    name: str,
) -> Expr:
    """Build a non-empty comma-separated list from the state machine that `start` and `iter_edges` define."""
    graph: dict[_State, dict[_State, list[Expr]]] = {}
    pending = [start]
    for state in pending:
        if state not in graph:
            if len(graph) == _MAX_STATES:
                raise InexactGrammarError
            graph[state] = defaultdict(list)
            for element, target in iter_edges(state):
                if element is not NOTHING:
                    graph[state][target].append(element)
            pending += graph[state]
    rules = {state: builder.add_rule(f"{name}-rest", NOTHING) for state in graph if graph[state]}

    def build_tail(state: _State) -> Expr:
        tail = seq(COMMA, rules.get(state, NOTHING))
        return optional(tail) if is_accepting(state) else tail

    for state, state_rule in rules.items():
        # Self-transitions use repetition instead of recursion, so a long list adds no parser stack depth.
        self_loops = alt(*graph[state].pop(state, ()))
        exits = alt(*(seq(alt(*elements), build_tail(target)) for target, elements in graph[state].items()))
        if is_accepting(state):
            state_rule.body = alt(seq(build_list(self_loops, 1, None), optional(seq(COMMA, exits))), exits)
        else:
            state_rule.body = seq(repeat(seq(self_loops, COMMA)), exits)
    return rules.get(start, NOTHING)


VALUE = Rule("value")
BOOLEAN = Rule("boolean", alt("true", "false"), lexeme=True)
ARRAY = Rule("array", wrap_in_brackets("[]", build_list(VALUE, 0, None), may_be_empty=True))
OBJECT = Rule("object", wrap_in_brackets("{}", build_list(seq(STRING, COLON, VALUE), 0, None), may_be_empty=True))
VALUE.body = alt(STRING, NUMBER, BOOLEAN, "null", ARRAY, OBJECT)
