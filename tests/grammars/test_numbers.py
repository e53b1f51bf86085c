"""Numbers are neither truncated nor rounded between the schema and the grammar, validator or outline."""

import random
from decimal import Decimal
from fractions import Fraction

import pytest

import grammars
from grammars import lossless_json
from tests.grammars.generators import generate_texts, is_accepted

LONG = "0.12345678901234567890123"


@pytest.mark.parametrize("bounds", [{}, {"minimum": 0}, {"exclusiveMinimum": 0}])
@pytest.mark.parametrize(
    "text",
    [
        *["3e-5", "3E-05", "12e3", "0.5e-3", "6.022e+23", "1e200", "1.7976931348623157e308", "5e-324"],
        *["7" * 80, "0." + "0" * 40 + "16726", "7" * 30 + "." + "7" * 30],
    ],
)
def test_number_digit_count_is_unlimited(bounds, text):
    assert is_accepted(grammars.compile({"type": "number"} | bounds), text)


def test_bounds_agree_with_arithmetic_in_both_notations():
    rng = random.Random(0)

    def generate_number():
        digits = "".join(rng.choices("00159", k=rng.randrange(1, 5)))
        return f"{rng.choice(['', '', '-'])}{rng.randint(1, 9)}.{digits}e{rng.choice([-30, -5, -2, -1, 0, 0, 1, 3])}"

    for _ in range(80):
        limits = sorted([rng.choice([generate_number(), generate_number(), "0"]), generate_number()], key=Fraction)
        keywords = rng.choice(["minimum", "exclusiveMinimum", "x-"]), rng.choice(["maximum", "exclusiveMaximum", "x-"])
        contract = grammars.compile({"type": ["number", "null"]} | dict(zip(keywords, map(float, limits), strict=True)))
        for text in [*limits, *(generate_number() for _ in range(30))]:
            is_accepted(contract, text)
            is_accepted(contract, f"{Decimal(text):f}")
        for text in generate_texts(contract.gbnf, rng, 10):
            assert is_accepted(contract, text)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (f'{{"const": {LONG}}}', [LONG], [repr(float(LONG)), LONG + "1"]),
        (f'{{"enum": [{LONG}, {LONG}4]}}', [LONG, LONG + "4"], [LONG + "5"]),
        (f'{{"const": [{LONG}]}}', [f"[{LONG}]"], [f"[{LONG}4]"]),
        (f'{{"maximum": {LONG}}}', [LONG], [LONG + "1"]),
        (f'{{"exclusiveMinimum": {LONG}}}', [LONG + "01"], [LONG]),
        (f'{{"enum": [{10**30 + 1}]}}', [str(10**30 + 1)], [str(10**30)]),
        (f'{{"type": "integer", "maximum": {10**30 + 1}}}', [str(10**30 + 1)], [str(10**30 + 2)]),
    ],
)
def test_schema_numbers_preserve_precision(schema, valid, invalid):
    contract = grammars.compile(lossless_json.loads(schema))
    assert [is_accepted(contract, text) for text in valid + invalid] == [True] * len(valid) + [False] * len(invalid)
    assert LONG in contract.outline or str(10**30 + 1) in contract.outline
    assert lossless_json.dumps(contract.schema) == schema


@pytest.mark.parametrize("text", ["3e-05", "3e-5", "0.00003"])
def test_enum_number_accepts_common_notations(text):
    assert is_accepted(grammars.compile({"enum": [3e-5]}), text)


def test_multiple_of_is_exact_for_long_numbers():
    contract = grammars.compile({"type": "number", "multipleOf": 0.01})
    assert is_accepted(contract, "12345678901234567890123.45")
    assert not is_accepted(contract, "12345678901234567890123.456")


@pytest.mark.parametrize("text", ["7" * 5000, "7" * 400 + ".5", "0." + "0" * 400 + "1"], ids=len)
def test_out_of_range_number_is_rejected_not_truncated(text):
    contract = grammars.compile({"type": "number"})
    assert contract.admits(text)
    with pytest.raises(grammars.Violation, match=r"digit limit for integers|range of a 64-bit float") as exc_info:
        contract.validate(text)
    assert not exc_info.value.preventable


def test_underflowing_bound_is_rejected():
    with pytest.raises(grammars.SchemaError, match=r"1e-999999999 exceeds .* the range of a 64-bit float"):
        grammars.compile(lossless_json.loads('{"minimum": 1e-999999999}'))


def test_mantissa_length_is_bounded_when_exponent_is_required():
    contract = grammars.compile({"type": "number", "minimum": 0, "maximum": 1})
    assert contract.completion("8." + "0" * 17).startswith(("e", "E"))
    with pytest.raises(grammars.Violation):
        contract.completion("8." + "0" * 18)
