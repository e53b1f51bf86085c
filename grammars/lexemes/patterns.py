"""Parsing of ECMA-262 regular expressions into rule trees over unescaped characters."""

import re
from array import array
from collections.abc import Callable
from functools import cache, lru_cache
from math import inf
from typing import TypeVar

from grammars.cache import LruCache, build_with_size_estimate, cache_per_owner, current_owner
from grammars.errors import InexactGrammarError
from grammars.lexemes import dialects
from grammars.rules.chars import ANY, DIGIT, MAX_CODE_POINT, Chars
from grammars.rules.traversal import iter_descendants
from grammars.rules.tree import NOTHING, Alt, Assertion, Expr, Repeat, Seq, alt, build_char_class, repeat, seq

ANY_TEXT = repeat(ANY)
_WORD = DIGIT | Chars.from_range("a", "z") | Chars.from_range("A", "Z") | Chars.from_chars("_")
START, END = Assertion("start"), Assertion("ahead")

_LINE_ENDS = Chars.from_chars("\n\r\u2028\u2029")
_SPACE = Chars.from_chars("\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff") | Chars.from_range("\u2000", "\u200a")
_CLASSES = {"d": DIGIT, "w": _WORD, "s": _SPACE | _LINE_ENDS}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b"}
_ASSERTIONS = {"^": START, "\\A": START, "$": END, "\\z": END}
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_Result = TypeVar("_Result")

_checkers = LruCache[Callable[[str], bool]](32 * 2**20)


@cache_per_owner
def parse_pattern(pattern: str, *, lenient: bool = False, negated: bool = False) -> Expr:
    """Build the strings that contain a match. Raise `InexactGrammarError` for lookbehind, backreferences and flags.

    If `lenient`, `\\d` excludes the digits of every script when negated, but otherwise generates only 0 to 9.
    """
    tree = _Parser(dialects.normalize_pattern(pattern, lenient=lenient), lenient).parse_pattern(negated=negated)
    return _resolve_anchor(_resolve_anchor(tree, START), END)


def get_checker(pattern: str, *, lenient: bool = False) -> Callable[[str], bool]:
    """Return the validator's predicate for `pattern`."""
    if (checker := _checkers.get(key := (current_owner.get(), pattern, lenient))) is None:
        from jsonschema_rs import Draft202012Validator

        schema = {"pattern": dialects.translate_for_validator(pattern, lenient=lenient)}
        checker, size = build_with_size_estimate(lambda: Draft202012Validator(schema).is_valid)
        _checkers.put(key, checker, size)
    return checker


def is_expressible(expr: Expr) -> bool:
    """Return whether `expr` has no assertion and no nullable repetition, which llama.cpp treats as left recursion."""
    return not any(
        isinstance(part, Assertion)
        or (isinstance(part, Repeat) and part.high != 1 and not get_length_bounds(part.item)[0])
        for part in iter_descendants(expr)
    )


def get_length_bounds(expr: Expr) -> tuple[float, float]:
    match expr:
        case str():
            return len(expr), len(expr)
        case Chars():
            return 1, 1
        case Seq(items):
            lows, highs = zip(*map(get_length_bounds, items), strict=True)
            return sum(lows), sum(highs)
        case Alt(items) if items:
            lows, highs = zip(*map(get_length_bounds, items), strict=True)
            return min(lows), max(highs)
        case Repeat(item, low, high):
            shortest, longest = get_length_bounds(item)
            return shortest * low, longest and longest * (high or inf)
    return 0, 0


def _resolve_anchor(expr: Expr, anchor: Assertion) -> Expr:
    """Strip `anchor` from the start or end of `expr`. If it is absent, pad that side with a wildcard repetition."""
    if isinstance(expr, Alt) and anchor in iter_descendants(expr):
        return alt(*(_resolve_anchor(item, anchor) for item in expr.items))
    if expr == anchor:
        return ""
    order = 1 if anchor is START else -1
    edge, *inner = (expr.items if isinstance(expr, Seq) else (expr,))[::order]
    if edge == anchor or (isinstance(edge, Alt) and anchor in iter_descendants(edge)):
        return seq(*[_resolve_anchor(edge, anchor), *inner][::order])
    if isinstance(edge, Repeat) and edge.low != edge.high:
        # `ANY_TEXT` subsumes further repetitions, and keeping them would make the grammar ambiguous.
        return _resolve_anchor(seq(*[repeat(edge.item, edge.low, edge.low), *inner][::order]), anchor)
    return seq(*[ANY_TEXT, edge, *inner][::order])


class _Parser:
    """Parses patterns that the validator has accepted, so unknown syntax raises `InexactGrammarError`."""

    def __init__(self, pattern: str, lenient: bool) -> None:
        self._pattern = pattern
        self._lenient = lenient
        self._negations = 0  # negation depth at the current offset
        self._offset = 0
        self._groups: dict[tuple[str, int], Expr] = {}  # interned, so that equal groups share a rule

    def parse_pattern(self, *, negated: bool) -> Expr:
        expr = self._parse_nested(self._parse_alternatives, negated=negated)
        if self._offset < len(self._pattern):
            raise InexactGrammarError
        return expr

    def _accept_syntax(self, syntax: str) -> re.Match[str] | None:
        if found := _compile_regex(syntax).match(self._pattern, self._offset):
            self._offset = found.end()
        return found

    def _expect_syntax(self, syntax: str) -> str:
        if found := self._accept_syntax(syntax):
            return found[0]
        raise InexactGrammarError

    def _parse_alternatives(self) -> Expr:
        options = [self._parse_sequence()]
        while self._accept_syntax(r"\|"):
            options.append(self._parse_sequence())
        return alt(*options)

    def _parse_sequence(self) -> Expr:
        items: list[Expr] = []
        while self._pattern[self._offset : self._offset + 1] not in ("", "|", ")"):
            item = self._parse_quantifier(self._parse_atom())
            if isinstance(item, str) and items and isinstance(items[-1], str):
                items[-1] += item
            else:
                items.append(item)
        return seq(*items)

    def _parse_quantifier(self, item: Expr) -> Expr:
        if found := self._accept_syntax(r"([*+?])\??"):
            return repeat(item, *_QUANTIFIERS[found[1]])
        if found := self._accept_syntax(r"\{(\d+)(,?)(\d*)\}\??"):
            return repeat(item, int(found[1]), int(found[3]) if found[3] else None if found[2] else int(found[1]))
        return item

    def _parse_atom(self) -> Expr:
        if found := self._accept_syntax(r"[\^$]|\\[Az]"):
            return _ASSERTIONS[found[0]]
        if found := self._accept_syntax(r"\\([bB])"):
            return Assertion("boundary", found[1] == "b", self._expand_shorthand("w"))
        if found := self._accept_syntax(r"\((?:\?(?:([=!])|:|P?<\w+>))?"):
            body = self._parse_nested(self._parse_alternatives, negated=found[1] == "!")
            self._expect_syntax(r"\)")
            key = self._pattern[found.end() : self._offset], self._negations + (found[1] == "!")
            body = self._groups.setdefault(key, body)
            return Assertion("ahead", found[1] == "=", seq(body, ANY_TEXT)) if found[1] else body
        if found := self._accept_syntax(r"\[(\^?)"):
            chars = self._parse_nested(self._parse_class, negated=bool(found[1]))
            return build_char_class(~chars if found[1] else chars)
        if self._accept_syntax(r"\."):
            return ~_LINE_ENDS
        if self._accept_syntax(r"[*+?{]"):
            raise InexactGrammarError
        member = self._parse_member()
        return build_char_class(member) if isinstance(member, Chars) else member if member in ANY else NOTHING

    def _parse_nested(self, parse: Callable[[], _Result], *, negated: bool) -> _Result:
        self._negations += negated
        result = parse()
        self._negations -= negated
        return result

    def _expand_shorthand(self, letter: str) -> Chars:
        chars = _CLASSES[letter.lower()]
        if self._lenient and letter in "wW":
            chars = _resolve_unicode_class(f"[{dialects.UNICODE_WORD}]")
        elif self._lenient and (letter == "D" or (letter == "d" and self._negations)):
            chars = _resolve_unicode_class(r"\p{Nd}")
        return chars if letter.islower() else ~chars

    def _parse_class(self) -> Chars:
        ranges: list[tuple[int, int]] = []
        while not self._accept_syntax(r"\]"):
            first = self._parse_member()
            if isinstance(first, Chars):
                ranges += first.ranges
                continue
            last = self._parse_member() if self._accept_syntax(r"-(?!\])") else first
            if isinstance(last, Chars):
                raise InexactGrammarError
            ranges.append((ord(first), ord(last)))
        return Chars.from_ranges(ranges)

    def _parse_member(self) -> str | Chars:
        if (character := self._expect_syntax(r"(?s).")) != "\\":
            return character
        if found := self._accept_syntax(r"u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)"):
            return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
        if found := self._accept_syntax(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]+)\}"):
            return chr(int(found[1] or found[2] or found[3], 16))
        if found := self._accept_syntax(r"c([a-zA-Z])"):
            return chr(ord(found[1]) % 32)
        if found := self._accept_syntax(r"([pP])(\{[\w=]+\}|[A-Z])"):
            chars = _resolve_unicode_class(rf"\p{found[2]}")
            return chars if found[1] == "p" else ~chars
        character = self._expect_syntax(r"[dDwWsSnrtfvb]|[^a-zA-Z0-9]")
        return self._expand_shorthand(character) if character in "dDwWsS" else _CONTROLS.get(character, character)


_compile_regex = cache(re.compile)


@lru_cache(64)
def _resolve_unicode_class(unicode_class: str) -> Chars:
    """Return the characters of `unicode_class`, found by bisection against the validator's Unicode tables."""
    matches_any, matches_all = get_checker(unicode_class), get_checker(f"^{unicode_class}+$")
    ranges = []
    for low, high in ANY.ranges:
        pending = [array("I", range(low, min(high, MAX_CODE_POINT) + 1)).tobytes().decode("utf-32")]
        while pending:
            if matches_any(text := pending.pop()):
                if matches_all(text):
                    ranges.append((ord(text[0]), ord(text[-1])))
                else:
                    pending += text[: len(text) // 2], text[len(text) // 2 :]
    return Chars.from_ranges(ranges)
