"""Suffix grammars and shortest completions for a prefix of the output."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from os.path import commonprefix

from grammars.errors import Problem, Violation
from grammars.rules.chars import Chars
from grammars.rules.traversal import Stack, expand_stack, find_reachable_rules
from grammars.rules.tree import Alt, Expr, Native, Repeat, Rule, Seq, alt, lexeme, seq

_TOKEN_END = Native("")
_MAX_COMPLETION_CHARS = 100_000  # a few nested minimum counts could otherwise require gigabytes
_FILLERS = " 0aA"  # preferred where a character is required; a space changes a value least


class PrefixCompleter:
    def __init__(self, root: Expr) -> None:
        self._root = root

    def create_completer(self) -> Callable[[str], str]:
        parser = PrefixParser(self._root)
        return lambda prefix: self.find_shortest_text(parser.build_suffix(prefix))

    def find_shortest_text(self, expr: Expr) -> str:
        """Return a shortest string derivable from `expr`, a subexpression of this grammar."""
        if (shortest := _find_shortest_string(expr, self._shortest_texts)) is None:
            message = f"the shortest completion has over {_MAX_COMPLETION_CHARS:,} characters"
            raise Violation([Problem("", "syntax", message, preventable=False)])
        return shortest

    @cached_property
    def _shortest_texts(self) -> dict[Rule, str | None]:
        texts: dict[Rule, str | None] = dict.fromkeys(reversed(find_reachable_rules(self._root)))
        improved = True
        while improved:
            improved = False
            for rule, known in texts.items():
                text = _find_shortest_string(rule.body, texts)
                if text is not None and (known is None or len(text) < len(known)):
                    texts[rule], improved = text, True
        return texts


def _find_shortest_string(root: Expr, texts: dict[Rule, str | None]) -> str | None:
    """Return a shortest string that `root` derives. Iterative, since counted patterns nest hundreds of levels."""
    found: dict[int, str | None] = {}
    pending = [root]
    while pending:
        parts = _get_operands(expr := pending[-1], texts)
        if unresolved := [part for part in parts if id(part) not in found]:
            pending += unresolved
        else:
            found[id(pending.pop())] = _combine_shortest_strings(expr, [found[id(part)] for part in parts], texts)
    return found[id(root)]


def _get_operands(expr: Expr, texts: dict[Rule, str | None]) -> Sequence[Expr]:
    match expr:
        case Seq(items) | Alt(items):
            return items
        case Repeat(item, low, _) if low:
            return (item,)
        case Rule() if expr not in texts:
            return (expr.body,)
    return ()


def _combine_shortest_strings(expr: Expr, parts: list[str | None], texts: dict[Rule, str | None]) -> str | None:
    known = [part for part in parts if part is not None]
    match expr:
        case str():
            return expr
        case Chars(()):
            return None
        case Chars():
            return next((filler for filler in _FILLERS if filler in expr), expr.first)
        case Rule() if expr in texts:
            return texts[expr]
        case Alt():
            return min(known, key=len, default=None)
    count = expr.low if isinstance(expr, Repeat) else 1
    is_valid = len(known) == len(parts) and count * sum(map(len, known)) <= _MAX_COMPLETION_CHARS
    return "".join(known) * count if is_valid else None


def _iter_stack(stack: Stack) -> Iterator[Expr]:
    while stack is not None:
        item, stack = stack
        yield item


class PrefixParser:
    """Tracks all parses of a prefix at once. Stacks are interned, so comparison takes constant time."""

    def __init__(self, root: Expr) -> None:
        self._interned: dict[tuple[Expr, int], Stack] = {}
        self._edges: dict[int, list[tuple[str | Chars, Stack]]] = {}
        self._text = ""
        self._history = [[self._push_expression(root, None)]]  # the parse stacks at each valid offset of `_text`

    def build_suffix(self, prefix: str) -> Expr:
        tokens_by_tail: dict[tuple[Expr, ...], list[Expr]] = defaultdict(list)
        for stack in self._parse_prefix(prefix):
            items = list(_iter_stack(stack))
            # The remainder of a partially consumed lexeme becomes a single lexeme.
            token_end = max((index for index, item in enumerate(items) if item is _TOKEN_END), default=0)
            token = seq(*(item for item in items[:token_end] if item is not _TOKEN_END))
            tokens_by_tail[tuple(item for item in items[token_end:] if item is not _TOKEN_END)].append(token)
        return alt(*(seq(lexeme("rest", alt(*tokens)), *tail) for tail, tokens in tokens_by_tail.items()))

    def _parse_prefix(self, prefix: str) -> list[Stack]:
        """Return the parse stacks after `prefix`, reusing its common prefix with the previous text."""
        if not self._text.startswith(prefix):
            shared = self._text if prefix.startswith(self._text) else commonprefix([self._text, prefix])  # noqa: RUF071
            del self._history[len(shared) + 1 :]
            self._text = prefix
        for offset in range(len(self._history) - 1, len(prefix)):
            stacks, char = self._history[offset], prefix[offset]
            matched = {id(rest): rest for stack in stacks for chars, rest in self._get_edges(stack) if char in chars}
            if not matched:
                message = f"the grammar does not allow {char!r} at offset {offset}"
                raise Violation([Problem("", "syntax", message, preventable=True)])
            self._history.append(list(matched.values()))
        return self._history[len(prefix)]

    def _push_expression(self, expr: Expr, rest: Stack) -> Stack:
        return self._interned.setdefault((expr, id(rest)), (expr, rest))

    def _get_edges(self, start: Stack) -> list[tuple[str | Chars, Stack]]:
        """Return the `(characters, remaining_stack)` transitions from `start`."""
        if id(start) not in self._edges:
            edges = self._edges[id(start)] = []
            pending, seen = [start], set()
            for stack in pending:
                if stack is None or id(stack) in seen:
                    continue
                seen.add(id(stack))
                head, rest = stack
                if isinstance(head, Chars):
                    edges.append((head, rest))
                elif isinstance(head, str) and head:
                    edges.append((head[0], self._push_expression(head[1:], rest) if head[1:] else rest))
                else:
                    if isinstance(head, Rule) and head.lexeme and (rest is None or rest[0] is not _TOKEN_END):
                        rest = self._push_expression(_TOKEN_END, rest)
                    pending += expand_stack(head, rest, self._push_expression)
        return self._edges[id(start)]
