import json
import random
from fractions import Fraction

import pytest

import grammars
from grammars.lexemes.formats import APPROXIMATE_FORMATS, PATTERNS
from tests.grammars.examples import EXAMPLES, INTEGER, STRING, make_array, make_object, make_string
from tests.grammars.generators import generate_texts


def serialize_value(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize("name", EXAMPLES)
def test_grammar_is_exact_without_deferred_keywords(name, closed):
    schema, valid, invalid = EXAMPLES[name]
    contract = grammars.compile(schema, closed=closed)
    assert contract.deferred == ()
    for value in valid:
        assert contract.admits(serialize_value(value)), value
        assert contract.validate(serialize_value(value)) == value
    for value in invalid:
        assert not contract.admits(serialize_value(value)), value
        with pytest.raises(grammars.Violation) as exc_info:
            contract.validate(serialize_value(value))
        assert exc_info.value.preventable


@pytest.mark.parametrize(
    ("schema", "deferred", "valid", "invalid"),
    [
        (
            make_object(a=make_array(INTEGER, uniqueItems=True)),
            [("/properties/a", "uniqueItems")],
            {"a": [1, 2]},
            {"a": [1, 1]},
        ),
        (make_string(pattern=r"^(a|b)\1$"), [("", "pattern")], "aa", "ab"),
        (make_string(pattern="(?<!a)b"), [("", "pattern")], "b", "ab"),
        (make_string(pattern="^(a+b)+$", maxLength=900), [("", "maxLength")], "ab", "ab" * 451),
        (make_string(format="hostname"), [("", "format")], "a-b.example", "a" * 64),
        ({"type": "integer", "multipleOf": 997}, [("", "multipleOf")], 1994, 1995),
        ({"type": "integer", "multipleOf": 12}, [("", "multipleOf")], 12 * 10**30, 12 * 10**30 + 1),
        ({"oneOf": [{"type": "number"}, INTEGER]}, [("", "oneOf")], 1.5, 1),
        ({"if": {"uniqueItems": True}, "then": {"maxItems": 1}}, [("", "if"), ("", "then")], [1, 1], [1, 2]),
        ({"anyOf": [make_array({}, uniqueItems=True), STRING]}, [("/anyOf/0", "uniqueItems")], [1], [1, 1]),
    ],
)
def test_inexpressible_keywords_are_deferred(schema, deferred, valid, invalid):
    contract = grammars.compile(schema)
    assert list(contract.deferred) == deferred
    assert contract.admits(serialize_value(valid))
    assert contract.validate(serialize_value(valid)) == valid
    assert contract.admits(serialize_value(invalid))
    with pytest.raises(grammars.Violation) as exc_info:
        contract.validate(serialize_value(invalid))
    assert not exc_info.value.preventable


def test_closed_grammar_enforces_key_order_and_forbids_extra_keys():
    schema = {"properties": {"working": STRING, "answer": INTEGER}, "required": ["answer", "working"]}
    closed, standard = grammars.compile(schema), grammars.compile(schema, closed=False)
    assert closed.admits('{"working": "", "answer": 1}')
    for invalid_text in ('{"answer": 1, "working": ""}', '{"working": "", "answer": 1, "more": 2}'):
        assert not closed.admits(invalid_text)
        assert standard.admits(invalid_text)
        assert closed.validate(invalid_text) == json.loads(invalid_text)


def test_leading_all_of_keys_are_ordered_first():
    base = make_object(a={}) | {"additionalProperties": True}
    contract = grammars.compile({"allOf": [base], "properties": {"b": {}}})
    assert contract.admits('{"a": 1, "b": 2}')
    assert not contract.admits('{"b": 2, "a": 1}')


def test_closed_branch_rejects_keys_of_other_branches():
    branches = [{"properties": {key: INTEGER}, "required": [key]} for key in "ab"]
    schema = {"type": "object", "oneOf": branches}
    assert grammars.compile(schema, closed=False).admits('{"a": 1, "b": "x"}')
    assert not grammars.compile(schema).admits('{"a": 1, "b": "x"}')


def test_exponential_combinators_are_deferred():
    pairs = {f"k{n}": [f"v{n}"] for n in range(40)}
    contract = grammars.compile({"type": "object", "properties": {"k0": {}}, "dependentRequired": pairs})
    assert contract.deferred == (("", "dependentRequired"),)
    assert contract.admits('{"k39": 1, "v39": 2}')


def test_large_bounds_keep_grammar_small():
    contract = grammars.compile(make_array(make_string(maxLength=100_000), maxItems=10**9))
    assert len(contract.gbnf) < 2000
    assert contract.admits(serialize_value(["a" * 100_000]))
    assert not contract.admits(serialize_value(["a" * 100_001]))


def test_whitespace_is_optional_and_bounded():
    value = {"a": [1, {"b": []}], "c": {}}
    contract = grammars.compile({})
    for layout in ({"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}):
        assert contract.admits(json.dumps(value, **layout))
    for output in (" 1", "1\n", '{"a" :1}', '{"a":  1}', '{"a":\n1}', "[1 ,2]", "[\n\n]", "[  ]", f"[\n{' ' * 65}]"):
        assert not contract.admits(output)


@pytest.mark.parametrize("number", ["1e999", "1e-999", "01", "1.", "+1", "NaN"])
def test_malformed_and_out_of_range_numbers_are_rejected(number):
    assert not grammars.compile({"type": "number"}).admits(number)


def test_exclusive_bound_holds_after_float_rounding():
    contract = grammars.compile({"type": "number", "exclusiveMaximum": 1})
    assert contract.admits("0." + "9" * 16)
    assert not contract.admits("0." + "9" * 17)


def test_bounds_and_multiple_of_match_arithmetic():
    rng = random.Random(0)
    for _ in range(60):
        low, high = sorted(Fraction(rng.randint(-3000, 3000), rng.choice([1, 10, 100])) for _ in range(2))
        step = rng.choice([None, None, 1, 3, 5, 100, Fraction(1, 4), Fraction(3, 10), Fraction(1, 100)])
        schema = {"type": ["number", "null"], "exclusiveMinimum": float(low), "maximum": float(high)}
        contract = grammars.compile(schema | ({"multipleOf": float(step)} if step else {}))
        assert contract.deferred == ()
        for _ in range(60):
            scale = rng.choice([1, 10, 100, 1000])
            number = Fraction(int(rng.choice([low, high, (low + high) / 2, 0]) * scale) + rng.randint(-9, 9), scale)
            expected = low < number <= high and (not step or number % step == 0)
            assert contract.admits(repr(float(number))) == expected, (schema, step, number)


def test_string_accepts_escapes_except_unpaired_surrogates():
    contract = grammars.compile(make_string(maxLength=2))
    assert contract.admits(json.dumps("中🙂"))
    assert contract.admits(r'"\/\""')
    for invalid in (r'"\ud83d"', r'"\ude42"', r'"\ud83da"', '"\t"', r'"\x41"'):
        assert not contract.admits(invalid)


def test_escaped_key_cannot_bypass_property_schema():
    contract = grammars.compile({"properties": {"a": INTEGER}, "additionalProperties": True})
    assert not contract.admits(r'{"\u0061": "x"}')


@pytest.mark.parametrize("name", sorted(PATTERNS.keys() - APPROXIMATE_FORMATS))
def test_format_grammar_generates_only_valid_values(name):
    contract = grammars.compile(make_string(format=name))
    for output in generate_texts(contract.gbnf, random.Random(0), 150):
        assert contract.validate(output) == json.loads(output)


def test_rule_names_derive_from_property_names():
    gbnf = grammars.compile(make_object(unitPrice={"type": "number"}, tags=make_array(STRING))).gbnf
    assert gbnf.startswith('root ::= "{" ws unit-price comma tags ws "}"\n')
    assert 'unit-price ::= "\\"unitPrice\\"" colon number\n' in gbnf


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [(r"\bSKU\b", "编号SKU号", "ASKU"), (r"^a\B.$", "ab", "a中"), (r"^\<b\>$", "<b>", "b"), (r"^[\b]$", "\b", "b")],
)
def test_grammar_and_validator_agree_on_regex_escapes(pattern, valid, invalid):
    valid, invalid = (json.dumps(text, ensure_ascii=False) for text in (valid, invalid))
    key_pattern_schema = {"patternProperties": {pattern: True}, "additionalProperties": False}
    for schema, template in (({"pattern": pattern}, "%s"), (key_pattern_schema, "{%s: 1}")):
        contract = grammars.compile(schema, closed=False)
        assert contract.admits(template % valid)
        assert not contract.admits(template % invalid)
        contract.validate(template % valid)
        with pytest.raises(grammars.Violation) as raised:
            contract.validate(template % invalid)
        assert "(?" not in str(raised.value)  # the message shows the original pattern


@pytest.mark.parametrize(
    ("keyword", "text"), [("maxLength", '"a"'), ("maxItems", "[1]"), ("maxProperties", '{"a": 1}')]
)
def test_max_safe_integer_bound_is_supported(keyword, text):
    assert grammars.compile({keyword: 2**53 - 1}).admits(text)


def test_subschema_uses_its_declared_draft():
    old = {"$schema": "http://json-schema.org/draft-07/schema#"}
    pair = old | {"type": "array", "items": [old | {"type": "string", "format": "uuid"}], "additionalItems": False}
    contract, uuid = grammars.compile({"items": pair}), '"123e4567-e89b-12d3-a456-426614174000"'
    assert contract.admits(f"[[{uuid}]]")
    assert not contract.admits(f"[[{uuid}, 1]]")
    with pytest.raises(grammars.Violation, match="uuid"):
        contract.validate('[["x"]]')
