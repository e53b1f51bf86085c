"""A parser from GBNF text to the rule tree."""

import re
from graphlib import CycleError, TopologicalSorter
from typing import NoReturn

from grammars.errors import SchemaError
from grammars.gbnf_parser.analysis import GrammarAnalysis
from grammars.rules.chars import ANY, MAX_CODE_POINT, Chars
from grammars.rules.traversal import compute_depth, find_reachable_rules, iter_descendants, prune_rules
from grammars.rules.tree import MAX_DEPTH, Expr, Repeat, Rule, alt, build_char_class, repeat, seq

_TOKEN = re.compile(
    r"""(?:\s|\#[^\n]*)*+
    (?: (?P<definition>[\w-]+)[ \t]*::= | (?P<name>[\w-]+) | "(?P<literal>(?:[^"\\]|\\.)*+)"
      | \[(?P<class>(?:[^\]\\]|\\.)*+)\] | (?P<count>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\}) | (?P<mark>.|\Z) )""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {mark: mark for mark in '\\"[]-^'}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse_gbnf(text: str) -> Rule:
    """Parse `text` and return its `root` rule. Reject grammars that llama.cpp, xgrammar or llguidance cannot run."""
    root = _Parser(text).parse_grammar()
    if compute_depth(root) > MAX_DEPTH:
        raise SchemaError(f"rules are nested more than {MAX_DEPTH:,} levels deep", "gbnf")
    if root in prune_rules(find_reachable_rules(root)):
        raise SchemaError("the rule root derives no text", "gbnf")
    analysis = GrammarAnalysis(root)
    for rule in analysis.rules:
        for part in iter_descendants(rule.body):
            if isinstance(part, Repeat) and part.high is None and analysis.is_nullable(part.item):
                raise SchemaError(f"the rule {rule.name} repeats an expression that can be empty", "gbnf")
    leftmost = {rule: list(analysis.iter_left_corners(rule.body)) for rule in analysis.rules}
    try:
        TopologicalSorter(leftmost).prepare()
    except CycleError as cycle:
        raise SchemaError(f"the rule {cycle.args[1][0].name} is left-recursive", "gbnf") from None
    return root


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens = _TOKEN.finditer(text)
        self._token = next(self._tokens)
        self._rules = {"root": Rule("root")}

    def parse_grammar(self) -> Rule:
        defined = set()
        while name := self._token["definition"]:
            if name in defined:
                self._raise_error(f"the rule {name} is defined twice")
            defined.add(name)
            self._advance_token()
            self._get_rule(name).body = self._parse_alternatives()
        if self._token["mark"] != "":
            self._raise_error("expected a rule, as in name ::= ...")
        for name in self._rules:
            if name not in defined:
                raise SchemaError(f"the rule {name} is not defined", "gbnf")
        return self._rules["root"]

    def _get_rule(self, name: str) -> Rule:
        return self._rules.setdefault(name, Rule(name))

    def _advance_token(self) -> None:
        self._token = next(self._tokens)

    def _raise_error(self, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, self._token.end()) + 1
        raise SchemaError(f"line {line}: {reason}", "gbnf")

    def _parse_alternatives(self) -> Expr:
        options = [self._parse_sequence()]
        while self._token["mark"] == "|":
            self._advance_token()
            options.append(self._parse_sequence())
        return alt(*options)

    def _parse_sequence(self) -> Expr:
        items: list[Expr] = []
        while not self._token["definition"] and self._token["mark"] not in ("", "|", ")"):
            if (count := self._token["count"]) and items:
                items[-1] = repeat(items[-1], *self._parse_bounds(count))
            else:
                items.append(self._parse_atom())
            self._advance_token()
        return seq(*items)

    def _parse_bounds(self, count: str) -> tuple[int, int | None]:
        if count in _QUANTIFIERS:
            return _QUANTIFIERS[count]
        parts = count[1:-1].split(",")
        low, high = int(parts[0]), int(parts[-1]) if parts[-1].strip() else None
        if high is not None and high < low:
            self._raise_error(f"the quantifier {count} has a minimum above its maximum")
        return low, high

    def _parse_atom(self) -> Expr:
        token = self._token
        if token["name"]:
            return self._get_rule(token["name"])
        if token["literal"] is not None:
            return "".join(map(self._parse_character, re.findall(_CHARACTER, token["literal"], re.DOTALL)))
        if (members := token["class"]) is not None:
            spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members.removeprefix("^"), re.DOTALL)
            ranges = [(ord(self._parse_character(low)), ord(self._parse_character(high or low))) for low, high in spans]
            if any(low > high for low, high in ranges):
                self._raise_error(f"a character range in [{members}] is out of order")
            chars = Chars.from_ranges(ranges)
            return build_char_class(~chars if members.startswith("^") else chars)
        if token["mark"] == ".":
            return ANY
        if token["mark"] != "(":
            self._raise_error(f"unexpected {token['mark'] or token['count']!r}")
        self._advance_token()
        group = self._parse_alternatives()
        if self._token["mark"] != ")":
            self._raise_error("expected ')'")
        return group

    def _parse_character(self, source: str) -> str:
        if len(source) == 2 and source[1] in _ESCAPES:
            return _ESCAPES[source[1]]
        code = ord(source) if len(source) == 1 else int(source[2:] or "-1", 16)
        if not 0 <= code <= MAX_CODE_POINT or chr(code) not in ANY:
            self._raise_error(f"{source!a} is not a character or a valid escape")
        return chr(code)
