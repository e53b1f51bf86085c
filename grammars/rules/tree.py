"""A grammar as a graph of expressions. A plain string is a literal."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import TypeAlias

from grammars.rules.chars import Chars

MAX_DEPTH = 1500  # at over twice this depth, llguidance overflows its stack and crashes the process
_MAX_FLAT_CHOICES = 100


@dataclass(slots=True, eq=False)
class Seq:
    items: "tuple[Expr, ...]"


@dataclass(slots=True, eq=False)
class Alt:
    items: "tuple[Expr, ...]"


@dataclass(frozen=True, slots=True)
class Repeat:
    item: "Expr"
    low: int
    high: int | None


@dataclass(slots=True, eq=False)
class Native:
    """llguidance-specific syntax, with a `{}` placeholder per operand. Valid only in `Rule.lark`."""

    template: str
    items: "tuple[Expr, ...]" = ()


@dataclass(frozen=True, slots=True)
class Assertion:
    """A regex assertion: `^`, `$`, `\\b` or lookahead. It is compiled to an automaton before serialization."""

    kind: str
    expected: bool = True
    item: "Expr" = ""  # the lookahead expression, or the word characters for a boundary


class Rule:
    """A named expression. The printer sanitizes `name` and makes it unique.

    A lexeme is a non-recursive rule that llguidance's lexer matches as one token. `lark` is an optional equivalent
    expression optimized for llguidance. `body` may then be a callable, which is evaluated lazily.
    """

    __slots__ = ("_body", "lark", "lexeme", "name")

    def __init__(
        self, name: str, body: "Expr | Callable[[], Expr]" = "", *, lexeme: bool = False, lark: "Expr | None" = None
    ) -> None:
        self.name = name
        self.lexeme = lexeme
        self.lark = lark
        self._body = body

    @property
    def body(self) -> "Expr":
        body = self._body
        if callable(body):
            body = self._body = body()
        return body

    @body.setter
    def body(self, body: "Expr") -> None:
        self._body = body


Expr: TypeAlias = str | Chars | Seq | Alt | Repeat | Rule | Native | Assertion

NOTHING = Alt(())  # the empty language, whereas "" matches the empty string

# llguidance's GBNF converter merges each non-recursive rule into one lexeme, and its lexer never backtracks, so a
# merged `{"a":1}` would consume the brace of an alternative object. This rule matches nothing but is recursive, so
# listing it as an alternative prevents a rule from being merged.
NEVER = Rule("never")
NEVER.body = Seq((Chars(()), NEVER))


def seq(*items: Expr) -> Expr:
    flat: list[Expr] = []
    for item in items:
        if item is NOTHING:
            return NOTHING
        if type(item) is Seq:
            flat += item.items
        elif item != "":
            flat.append(item)
    return Seq(tuple(flat)) if len(flat) > 1 else flat[0] if flat else ""


def alt(*items: Expr) -> Expr:
    flat: dict[Expr, None] = {}
    for item in items:
        if type(item) is Alt:
            flat.update(dict.fromkeys(item.items))
        else:
            flat[item] = None
    if "" in flat:
        del flat[""]
        return optional(alt(*flat))
    return Alt(tuple(flat)) if len(flat) > 1 else next(iter(flat), NOTHING)


def repeat(item: Expr, low: int = 0, high: int | None = None) -> Expr:
    if high is not None and high < low:
        return NOTHING
    if item is NOTHING:
        return NOTHING if low else ""
    if high == 0 or item == "":
        return ""
    return item if low == high == 1 else Repeat(item, low, high)


def optional(item: Expr) -> Expr:
    if type(item) is Repeat and item.low <= 1:
        return Repeat(item.item, 0, item.high)
    return repeat(item, 0, 1)


def build_char_class(chars: Chars) -> Expr:
    return chars if len(chars) > 1 else chars.first if chars else NOTHING


def lexeme(name: str, body: Expr) -> Expr:
    """Wrap `body` in a lexeme rule, unless it is already a literal or a lexeme."""
    if body is NOTHING or isinstance(body, str) or (isinstance(body, Rule) and body.lexeme):
        return body
    return Rule(name, body, lexeme=True)


def build_choice(name: str, texts: Sequence[str]) -> Expr:
    if len(texts) <= _MAX_FLAT_CHOICES:
        return lexeme(name, alt(*texts))
    return Rule(name, lambda: _build_trie(name, texts), lexeme=True, lark=alt(*texts))


def _build_trie(name: str, texts: Sequence[str]) -> Expr:
    """Factor `texts` into a trie, because llama.cpp and xgrammar try every alternative of a rule."""
    shared = commonprefix(texts)  # noqa: RUF071
    groups = defaultdict(list)
    for text in texts:
        groups[text[len(shared) : len(shared) + 1]].append(text[len(shared) + 1 :])
    return seq(shared, alt(*(seq(first, build_choice(name, suffixes)) for first, suffixes in groups.items())))
