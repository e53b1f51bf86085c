"""Rules for JSON strings.

An unconstrained string may use any valid escape. A constrained one uses only the canonical encoding, that of
`json.dumps(..., ensure_ascii=False)`; otherwise `"\\u0061"` would bypass a rule that excludes `"a"`.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from grammars.cache import cache_per_owner
from grammars.rules.chars import ANY, DIGIT, Chars
from grammars.rules.traversal import map_children
from grammars.rules.tree import NOTHING, Expr, Native, Repeat, Rule, alt, build_char_class, lexeme, repeat, seq

encode_json = json.JSONEncoder(ensure_ascii=False).encode

_ESCAPED = '"\\' + "".join(map(chr, range(0x20)))
_PLAIN = ~Chars.from_chars(_ESCAPED)
_HEX = DIGIT | Chars.from_range("a", "f") | Chars.from_range("A", "F")
_D = Chars.from_chars("dD")
_SURROGATE_PAIR = seq(_D, Chars.from_chars("89abAB"), _HEX, _HEX, "\\u", _D, Chars.from_chars("cdefCDEF"), _HEX, _HEX)
_CODE = alt(seq(_HEX - _D, repeat(_HEX, 3, 3)), seq(_D, Chars.from_range("0", "7"), _HEX, _HEX), _SURROGATE_PAIR)
_AFTER_BACKSLASH = Rule("escaped", alt(Chars.from_chars('"\\/bfnrt'), seq("u", _CODE)), lexeme=True)
_ESCAPE = seq("\\", _AFTER_BACKSLASH)
_CHAR = Rule("char", alt(_PLAIN, _ESCAPE), lexeme=True)


def _build_loop(plain: Expr, escape: Expr, low: int = 0) -> Expr:
    """Build `low` or more characters as runs between escapes: xgrammar is 1,000 times faster on a repeated class."""
    run = repeat(plain)
    start = alt(repeat(plain, 1), seq(escape, run)) if low else run
    return seq(repeat(alt(plain, escape), low - 1, low - 1) if low else "", start, repeat(seq(escape, run)))


STRING = Rule("string", seq('"', _build_loop(_PLAIN, _ESCAPE), '"'), lexeme=True, lark=seq('"', repeat(_CHAR), '"'))


@cache_per_owner
def build_bounded_string(low: int, high: int | None) -> Expr:
    if (low, high) == (0, None):
        return STRING
    exact = seq('"', repeat(_CHAR, low, high), '"')
    if exact is NOTHING or high == 0:
        return lexeme("string", exact)

    def build_with_fast_paths() -> Expr:
        if high is None:
            general = seq('"', _build_loop(_PLAIN, _ESCAPE, low), '"')
            return general if low == 1 else alt(seq('"', repeat(_PLAIN, low), '"'), general)
        # xgrammar counts quickly only over a single class, and skips tokens that another alternative has accepted. So
        # two redundant alternatives come first: one without escapes, and one for the run after the last escape.
        half = high // 2
        unescaped = repeat(_PLAIN, low, min(high, 2000))
        last_run = repeat(_PLAIN, max(low - 1, 0), min(half, 2000))
        after_escape = seq(repeat(_CHAR, 0, min(high - half - 1, 2000)), _ESCAPE, last_run, '"')
        return seq('"', alt(seq(unescaped, '"'), after_escape, seq(repeat(_CHAR, low, high), '"')))

    name = f"string-{low}-or-more" if high is None else f"string-{low}-to-{high}"
    return Rule(name, build_with_fast_paths, lexeme=True, lark=exact)


@lru_cache(4096)
def escape_expression(expr: Expr) -> Expr:
    """Apply JSON string escaping to `expr`, a tree over unescaped characters."""
    if isinstance(expr, str):
        return encode_json(expr)[1:-1]
    if isinstance(expr, Chars):
        return alt(*_split_by_escaping(expr))
    if isinstance(expr, Repeat) and isinstance(expr.item, Chars) and expr.high is None:
        plain, escape = _split_by_escaping(expr.item)
        return repeat(plain, expr.low) if escape is NOTHING else _build_loop(plain, escape, expr.low)
    return map_children(expr, escape_expression)


@lru_cache(4096)
def _split_by_escaping(chars: Chars) -> tuple[Expr, Expr]:
    """Return `(unescaped, escaped)` expressions that together cover `chars`."""
    plain = build_char_class(chars & _PLAIN)
    if isinstance(plain, Chars) and len(plain.ranges) > 16:
        plain = lexeme("letter", plain)
    return plain, _build_escapes("".join(character for character in _ESCAPED if character in chars))


@lru_cache(256)
def _build_escapes(characters: str) -> Expr:
    endings = defaultdict(list)
    for character in characters:
        escape = encode_json(character)[1:-1]
        endings[escape[:-1]].append(escape[-1])
    escapes = (seq(start, build_char_class(Chars.from_chars(last_chars))) for start, last_chars in endings.items())
    return lexeme("escape", alt(*escapes))


_REST = Rule("string-rest", seq(escape_expression(repeat(ANY)), '"'), lexeme=True)
_CANONICAL_STRING = Rule("any-string", seq('"', repeat(alt(*_split_by_escaping(ANY))), '"'), lexeme=True)


def build_string_excluding(name: str, words: Iterable[str]) -> Expr:
    if not (excluded := list(words)):
        return STRING
    lark = Native("{} & ~{}", (_CANONICAL_STRING, alt(*map(encode_json, excluded))))
    return Rule(name, lambda: seq('"', _build_trie_complement(excluded)), lexeme=True, lark=lark)


def _build_trie_complement(words: list[str]) -> Expr:
    trie: dict[str, dict[str, None]] = defaultdict(dict)
    for word in words:
        trie.setdefault(word, {})
        for index, character in enumerate(word):
            trie[word[:index]][character] = None
    built: dict[str, Expr] = {}
    excluded = set(words)
    for prefix in sorted(trie, key=len, reverse=True):
        branches = (seq(escape_expression(character), built.pop(prefix + character)) for character in trie[prefix])
        mismatch = _build_mismatch("".join(sorted(trie[prefix])), may_end=prefix not in excluded)
        built[prefix] = alt(mismatch, *branches)
    return built[""]


@lru_cache(4096)
def _build_mismatch(characters: str, *, may_end: bool) -> Expr:
    """Return an `Expr` for a suffix that starts outside `characters`. Cached, as xgrammar preprocesses each rule."""
    plain, escape = _split_by_escaping(~Chars.from_chars(characters))
    name = f"not-{characters[:8]}" if characters else "not-ended"
    return Rule(name, alt('"' if may_end else NOTHING, seq(plain, _REST), seq(escape, _REST)), lexeme=True)
