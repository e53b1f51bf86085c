"""Serialization of the rule tree: GBNF for llama.cpp and xgrammar, Lark for llguidance."""

import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from functools import lru_cache
from graphlib import TopologicalSorter

from grammars.rules.chars import ANY, MAX_CODE_POINT, Chars
from grammars.rules.tree import Alt, Expr, Native, Repeat, Rule, Seq, alt, repeat, seq

_MAX_NESTING = 12  # deeper groups become separate rules, because every grammar engine limits nesting
_BLOCK_SIZE = 100  # llama.cpp rejects or ignores counts above 2,000, and xgrammar is 10 times slower above 128
_QUANTIFIERS = {(0, 1): "?", (0, None): "*", (1, None): "+"}
_HEX_ESCAPES = {code: f"\\x{code:02x}" for code in [*range(0x20), 0x7F]}
_LITERAL_ESCAPES = _HEX_ESCAPES | str.maketrans({"\n": "\\n", "\r": "\\r", "\t": "\\t", '"': '\\"', "\\": "\\\\"})
_CLASS_ESCAPES = _LITERAL_ESCAPES | str.maketrans({"[": "\\[", "]": "\\]", "^": "\\x5e", "-": "\\x2d", '"': '"'})
_DASH = ord("-"), ord("-")  # last in a class, it needs no escape
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def to_gbnf(root: Expr) -> str:
    return _GbnfPrinter().format_grammar(root)


def to_lark(root: Expr) -> str:
    return "%llguidance {}\n" + _LarkPrinter().format_grammar(root)


class _Printer(ABC):
    start: str

    def __init__(self) -> None:
        self._names: dict[Rule, str] = {}
        self._name_counts = {"root": 1, "start": 1, "true": 1, "false": 1}  # xgrammar reserves true and false
        self._queue: list[Rule] = []
        self._parts: dict[tuple[Expr, bool], Rule] = {}
        self._current = Rule("root")

    def format_grammar(self, root: Expr) -> str:
        start = root if isinstance(root, Rule) and not root.lexeme else Rule("root", root)
        self._names[start] = self.start
        self._queue.append(start)
        lines = {}
        for rule in self._queue:
            self._current = rule
            lines[rule] = self._format_definition(self._names[rule], rule)
        return "".join(f"{lines[rule]}\n" for rule in self._sort_rules(self._queue))

    def _sort_rules(self, rules: list[Rule]) -> list[Rule]:
        return rules

    def _format_name(self, name: str, rule: Rule) -> str:
        return name

    def _format_expr(self, expr: Expr, depth: int = 0) -> str:
        if type(expr) is str:
            return self._format_literal(expr)
        if type(expr) is Rule:
            return self._format_reference(expr)
        if type(expr) is Chars:
            return self._format_class(expr)
        if depth > _MAX_NESTING:
            return self._format_expr(self._extract_rule(expr, "part"))
        if type(expr) is Seq:
            items = [(self._format_group if type(i) is Alt else self._format_expr)(i, depth) for i in expr.items]
            return " ".join(items)
        if type(expr) is Alt:
            return " | ".join([self._format_expr(item, depth) for item in expr.items])
        if type(expr) is Repeat:
            return self._format_repeat(expr, depth)
        assert type(expr) is Native, expr
        return expr.template.format(*(self._format_group(item, depth) for item in expr.items))

    def _format_reference(self, rule: Rule) -> str:
        return self._names.get(rule) or self._register_rule(rule)

    def _format_group(self, expr: Expr, depth: int) -> str:
        is_atom = isinstance(expr, str | Rule | Chars)
        return self._format_expr(expr) if is_atom else f"({self._format_expr(expr, depth + 1)})"

    def _format_repeat(self, expr: Repeat, depth: int) -> str:
        low, high = expr.low, expr.high
        count = _QUANTIFIERS.get((low, high)) or (f"{{{low}}}" if low == high else f"{{{low},{high or ''}}}")
        return self._format_group(expr.item, depth) + count

    def _extract_rule(self, body: Expr, role: str) -> Rule:
        name = f"{self._current.name.removesuffix(f'-{role}')}-{role}"
        return self._parts.setdefault((body, self._current.lexeme), Rule(name, body, lexeme=self._current.lexeme))

    def _register_rule(self, rule: Rule) -> str:
        name = stem = _slugify_name(rule.name)
        while name in self._name_counts:
            self._name_counts[stem] += 1
            name = f"{stem}-{self._name_counts[stem]}"
        self._name_counts[name] = 1
        self._names[rule] = name = self._format_name(name, rule)
        self._queue.append(rule)
        return name

    @abstractmethod
    def _format_definition(self, name: str, rule: Rule) -> str: ...

    @abstractmethod
    def _format_literal(self, text: str) -> str: ...

    @abstractmethod
    def _format_class(self, chars: Chars) -> str: ...


class _GbnfPrinter(_Printer):
    start = "root"

    def __init__(self) -> None:
        super().__init__()
        self._dependencies: dict[Rule, dict[Rule, None]] = defaultdict(dict)

    def _sort_rules(self, rules: list[Rule]) -> list[Rule]:
        """Order `rules` with parser rules top-down, then lexemes bottom-up.

        llguidance's converter makes an extra pass over the grammar for each forward reference between lexemes.
        """
        tokens = {rule: [used for used in self._dependencies[rule] if used.lexeme] for rule in rules if rule.lexeme}
        return [*(rule for rule in rules if not rule.lexeme), *TopologicalSorter(tokens).static_order()]

    def _format_reference(self, rule: Rule) -> str:
        self._dependencies[self._current][rule] = None
        return super()._format_reference(rule)

    def _format_definition(self, name: str, rule: Rule) -> str:
        return f"{name} ::= {self._format_expr(rule.body)}"

    def _format_literal(self, text: str) -> str:
        return f'"{_escape_trailing_hex(text.translate(_LITERAL_ESCAPES))}"'

    def _format_class(self, chars: Chars) -> str:
        return _format_char_class(chars)

    def _format_repeat(self, expr: Repeat, depth: int) -> str:
        item, low, high = expr.item, expr.low, expr.high
        count = high or low
        if isinstance(item, Chars) and (low, high) == (1, None):
            return f"{self._format_class(item)} {self._format_class(item)}*"  # xgrammar has a fast path for this
        if isinstance(item, Repeat) or (count > 1 and isinstance(item, Seq | Alt)):
            # llama.cpp limits the count times the rules in the group, and llguidance misreads a group like (x*)?.
            return self._format_repeat(Repeat(self._extract_rule(item, "more"), low, high), depth)
        if count > (2000 if isinstance(item, Chars) else _BLOCK_SIZE):
            return self._format_group(self._split_into_blocks(item, low, high), depth)
        return super()._format_repeat(expr, depth)

    def _split_into_blocks(self, item: Expr, low: int, high: int | None) -> Expr:
        block = self._extract_rule(Repeat(item, _BLOCK_SIZE, _BLOCK_SIZE), "block")
        blocks, remainder = divmod(low, _BLOCK_SIZE)
        required = seq(repeat(block, blocks, blocks), repeat(item, remainder, remainder))
        if high is None:
            return seq(required, repeat(item))
        blocks, remainder = divmod(high - low, _BLOCK_SIZE)
        short = seq(repeat(block, 0, blocks - 1), repeat(item, 0, _BLOCK_SIZE - 1))
        return seq(required, alt(short, seq(repeat(block, blocks, blocks), repeat(item, 0, remainder))))


class _LarkPrinter(_Printer):
    start = "start"

    def _format_definition(self, name: str, rule: Rule) -> str:
        return f"{name}: {self._format_expr(rule.body if rule.lark is None else rule.lark)}"

    def _format_name(self, name: str, rule: Rule) -> str:
        return (name.upper() if rule.lexeme else name).replace("-", "_")

    def _format_literal(self, text: str) -> str:
        return _encode_json(text).replace("\x7f", "\\u007f")

    def _format_class(self, chars: Chars) -> str:
        return "/" + _format_char_class(chars).replace("/", "\\/") + "/"


@lru_cache(4096)
def _slugify_name(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)
    slug = "-".join(words).lower()[:48].rstrip("-")
    return slug if slug[:1].isalpha() else f"field-{slug}".rstrip("-")


@lru_cache(1024)
def _format_char_class(chars: Chars) -> str:
    # In llama.cpp, a negated class rejects every character that shares a first byte with an excluded one.
    negated = not chars or (chars != ANY and (~chars).ranges[-1][1] < 0x80)
    members = ~chars if negated else chars
    ranges = [(0, MAX_CODE_POINT)] if members == ANY else sorted(members.ranges, key=lambda span: span == _DASH)
    spans = ("-" if span == _DASH else _format_range(*span) for span in ranges)
    return f"[{'^' if negated else ''}{_escape_trailing_hex(''.join(spans))}]"


def _format_range(low: int, high: int) -> str:
    return _escape_member(low) + ("-" if high > low + 1 else "") + (_escape_member(high) if high > low else "")


def _escape_trailing_hex(escaped: str) -> str:
    """Escape the hex digits that follow a \\x escape in `escaped`, because xgrammar reads more than two."""
    if "\\x" not in escaped:
        return escaped
    return re.sub(
        r"(\\x..)([0-9a-fA-F]+)|\\.",
        lambda found: found[1] + "".join(f"\\x{ord(digit):x}" for digit in found[2]) if found[1] else found[0],
        escaped,
    )


def _escape_member(code: int) -> str:
    # llguidance's converter drops the leading zeros of \u and \U escapes, so only those without any are safe.
    if 0x1000 <= code <= 0xFFFF and not chr(code).isprintable():
        return f"\\u{code:04x}"
    return chr(code).translate(_CLASS_ESCAPES)
