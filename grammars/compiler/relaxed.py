"""The relaxed grammar: the schema's structure, with unconstrained strings and numbers.

Masking the model's preferred token forces another one, which yields a valid but incorrect value. This grammar accepts
the preferred text even if it is not JSON: `12,480`, `C:\\Users`, or text after an unescaped quote. The caller must
check the output incrementally, and repair or abort it wherever the strict grammar rejects it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from grammars.compiler.sequences import BOOLEAN, COLON, COMMA, build_barrier, build_list, wrap_in_brackets
from grammars.compiler.values import Grammar, GrammarCompiler
from grammars.lexemes.strings import STRING
from grammars.rules.chars import DIGIT, Chars
from grammars.rules.traversal import iter_descendants, map_children
from grammars.rules.tree import Alt, Expr, Rule, Seq, alt, optional, repeat, seq
from grammars.schema.normal_form import NormalForm
from grammars.schema.shapes import TOP_SHAPES, Array, Null, Number, Object, Shape, String

_CONTROLS = "".join(map(chr, range(0x20)))


def _exclude_chars(characters: str) -> Chars:
    return ~Chars.from_chars(characters + _CONTROLS)


def _build_token(name: str, *parts: Expr) -> Rule:
    return Rule(name, seq(*parts), lexeme=True)


def _build_string_body(escaped: Chars) -> Expr:
    plain = repeat(_exclude_chars('"\\'))
    return seq(plain, repeat(seq("\\", escaped, plain)))


# The lexer never backtracks, so no token may consume punctuation that is valid JSON at that position.
_LINE = repeat(_exclude_chars(""))
_TEXT = _build_token("text", '"', _build_string_body(_exclude_chars("")), '"')
_UNQUOTED = _build_token("unquoted", _build_string_body(_exclude_chars('"')))
_QUOTED = seq('\\"', _UNQUOTED, '\\"', _UNQUOTED)
_QUOTING = _build_token("quoting", '"', _UNQUOTED, repeat(_QUOTED), '\\"', _UNQUOTED, '"')
_INCHES = _build_token("inches", '"', _UNQUOTED, DIGIT, '"')
_MORE_TEXT = _build_token("more-text", optional(" "), _exclude_chars(" ,]}"), _LINE)
_MORE_QUOTING = _build_token("more-quoting", alt("]", seq(",", optional(" "), _exclude_chars(' "}'))), _LINE)
_DIGITS = seq(DIGIT, repeat(_exclude_chars(' ,]}"')))
_NUMERAL = _build_token("numeral", optional(Chars.from_chars("+-−")), optional("."), _DIGITS)
_SPACED = _build_token("spaced-digits", " ", _DIGITS)
_GROUP = _build_token("grouped-digits", ",", _DIGITS)
_UNIT = _build_token("unit", " ", repeat(Chars.from_range("a", "z") | Chars.from_range("A", "Z"), 1))

_RELAXED_STRING = build_barrier("open-string", seq(_TEXT, optional(_MORE_TEXT)))
_RELAXED_NUMBER = build_barrier("open-number", seq(_NUMERAL, repeat(_SPACED), optional(_UNIT)))
# Outside an array, a comma may be part of the value. It may also start a key that the schema lacks, and masking it
# would make the model extend the value instead.
_WITH_COMMAS: dict[Expr, Expr] = {
    _RELAXED_STRING: build_barrier(
        "string-and-comma", alt(seq(_TEXT, ","), seq(alt(_QUOTING, _INCHES), _MORE_QUOTING))
    ),
    _RELAXED_NUMBER: build_barrier("number-and-comma", seq(_NUMERAL, alt(seq(repeat(_GROUP, 1), optional(",")), ","))),
}


# The same applies to a closing brace that precedes a required key.
_CLOSING_BRACKETS = seq("}", repeat(alt("}", "]", COMMA), 0, 2))
_WITH_BRACES: dict[Expr, Expr] = {
    _RELAXED_STRING: build_barrier("string-and-brace", seq(_TEXT, _CLOSING_BRACKETS)),
    _RELAXED_NUMBER: build_barrier("number-and-brace", seq(_NUMERAL, _CLOSING_BRACKETS)),
}


def _relax_member_value(value: Expr, *, before_comma: bool = False) -> Expr:
    body = value.body if isinstance(value, Rule) and not value.lexeme else value
    options = (value, *body.items) if isinstance(body, Alt) else (value,)
    tables = (_WITH_COMMAS, _WITH_BRACES) if before_comma else (_WITH_COMMAS,)
    return alt(value, *(table[option] for table in tables for option in options if option in table))


def _relax_members(expr: Expr, *, before_comma: bool = False) -> Expr:
    if not isinstance(expr, Seq) or COLON not in expr.items:
        return map_children(expr, _relax_members)
    pairs = pairwise(("", *expr.items))
    relax_value = partial(_relax_member_value, before_comma=before_comma)
    return seq(*(relax_value(item) if previous is COLON else _relax_members(item) for previous, item in pairs))


def _iter_items_before_comma(expr: Expr) -> Iterator[Expr]:
    """Yield the elements of `expr` that must be followed by a comma."""
    for part in iter_descendants(expr):
        for item, following in pairwise(part.items) if isinstance(part, Seq) else ():
            if following is COMMA:
                yield from item.items if isinstance(item, Alt) else (item,)


_VALUE, _OBJECT = Rule("value"), Rule("object")
_ARRAY = Rule("array", wrap_in_brackets("[]", build_list(_VALUE, 0, None), may_be_empty=True))
_VALUE.body = alt(_RELAXED_STRING, _RELAXED_NUMBER, BOOLEAN, "null", _ARRAY, _OBJECT)
_MEMBER = seq(STRING, COLON, _relax_member_value(_VALUE))
_OBJECT.body = wrap_in_brackets("{}", build_list(_MEMBER, 0, None), may_be_empty=True)


class RelaxedGrammarCompiler(GrammarCompiler):
    """Builds a superset of the strict grammar, whose `deferred` lists the enums and patterns it does not enforce."""

    def __init__(self, normal: NormalForm, closed: bool, span: Expr | None) -> None:
        super().__init__(normal, closed, span)
        self._values[()] = _VALUE
        self._shape_rules |= {TOP_SHAPES["array"]: _ARRAY, TOP_SHAPES["object"]: _OBJECT}

    def build_grammar(self) -> Grammar:
        grammar = super().build_grammar()
        before_comma = {item for rule in self._rules for item in _iter_items_before_comma(rule.body)}
        for rule in self._rules:
            rule.body = _relax_members(rule.body, before_comma=rule in before_comma)
        return grammar._replace(root=_relax_member_value(grammar.root))

    def _simplify_union(self, shapes: list[Shape]) -> list[Shape]:
        """Also treat a nullable string constant as an enum, so that it is relaxed."""
        shapes = super()._simplify_union(shapes)
        if not any(isinstance(shape, Null) for shape in shapes):
            return shapes
        return [replace(s, values=s.values * 2) if isinstance(s, String) and s.values else s for s in shapes]

    def _compile_shape(self, shape: Shape, name: str) -> Expr:
        if isinstance(shape, Number | String) and len(shape.values or ()) != 1:  # constants stay enforced
            self.defer_keywords(shape, "enum", "pattern")
            if isinstance(shape, Number):
                return _RELAXED_NUMBER
            if shape.verbatim and shape.values is None and self._span is not None:
                return build_barrier("open-span", seq(self._span, optional(_MORE_TEXT)))
            return _RELAXED_STRING
        if isinstance(shape, Array) and (shape.high is None or 0 < shape.high >= shape.low) and not shape.contains:
            rest = () if shape.prefix and not self.normal.get_shapes(shape.rest) else shape.rest
            shape = replace(shape, rest=rest, low=0, high=None, unique=False)
        if isinstance(shape, Object) and not shape.properties and shape.high != 0:  # its keys are data
            shape = replace(shape, names=(), high=None)
        return super()._compile_shape(shape, name)
