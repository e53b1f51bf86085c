"""Non-standard schemas from common tools, and values that the corresponding Python types accept."""

import json
import math
import random
import re
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import permutations
from typing import Annotated

import pytest
from pydantic import AwareDatetime, BaseModel, Field, NaiveDatetime, TypeAdapter, ValidationError

import grammars
from tests.grammars.examples import DRAFT4, DRAFT7, INTEGER, STRING, make_object, make_ref, make_string
from tests.grammars.generators import generate_texts, is_accepted


def accepts_value(contract, value):
    return is_accepted(contract, json.dumps(value, ensure_ascii=False))


def assert_accepts_only_valid_values(schema, valid, invalid):
    contract = grammars.compile(schema)
    assert [value for value in valid + invalid if accepts_value(contract, value)] == valid
    return contract


@pytest.mark.parametrize("draft", [{}, {"$schema": DRAFT7}])
@pytest.mark.parametrize(
    "part",
    [
        {"type": "string", "maxLength": 1, "nullable": True},
        {"type": "string", "enum": ["a"], "nullable": True},
        {"const": "a", "x-nullable": True},
        {**make_ref("A"), "nullable": True},
        {"allOf": [make_ref("A")], "nullable": True},
        {"anyOf": [make_ref("A"), INTEGER], "nullable": True},
        {"oneOf": [make_ref("A"), {"type": "null"}], "nullable": True},
        {"type": ["string", "null"], "enum": ["a"]},
    ],
    ids=str,
)
def test_nullable_allows_null(part, draft):
    schema = draft | {"$defs": {"A": make_string(enum=["a"])}} | make_object(x=part, y=make_ref("A"))
    valid, invalid = [{"x": None, "y": "a"}, {"x": "a", "y": "a"}], [{"x": "bb", "y": "a"}, {"x": "a", "y": None}]
    contract = assert_accepts_only_valid_values(schema, valid, invalid)
    assert "null" in contract.outline
    assert accepts_value(grammars.compile(contract.schema, closed=False), valid[0])  # standard semantics agree


def test_ref_tracks_subschema_moved_by_nullable():
    schema = make_object(a={"allOf": [make_object(n=INTEGER)], "nullable": True}, b={"$ref": "#/properties/a/allOf/0"})
    assert_accepts_only_valid_values(schema, [{"a": None, "b": {"n": 1}}], [{"a": None, "b": None}])


def test_standard_mode_disables_lenient_parsing():
    for schema, value in [
        (make_string(nullable=True), None),
        ({"type": ["string", "null"], "enum": ["a"]}, None),
        (make_string(format="time"), "07:30:00"),
        (make_string(format="duration"), "-PT15M"),
        (make_string(pattern=r"^\w+$"), "Zoë"),
    ]:
        assert accepts_value(grammars.compile(schema), value)
        assert not accepts_value(grammars.compile(schema, closed=False), value)
    assert accepts_value(grammars.compile({"name": "string"}, closed=False), 1)


def test_empty_properties_allow_any_key():
    assert (
        assert_accepts_only_valid_values({"type": "object", "properties": {}}, [{}, {"year": 2030}], [1]).outline
        == "object"
    )
    assert assert_accepts_only_valid_values(make_object(), [{}], [{"year": 2030}]).outline == "{}"


@pytest.mark.parametrize("required", ["", "a", "c", "bd"])
@pytest.mark.parametrize("additional", [False, STRING])
def test_optional_key_may_be_reordered_but_not_duplicated(required, additional):
    schema = make_object(**dict.fromkeys("abcd", INTEGER))
    schema |= {"required": [*required], "additionalProperties": additional}
    contract = grammars.compile(schema)
    for keys in permutations("abcd"):
        output = json.dumps(dict.fromkeys(keys, 1))
        is_ordered = all(keys.index(first) < keys.index(key) for first in required for key in keys if key > first)
        assert contract.admits(output) == is_ordered, output
        assert not any(contract.admits(f'{output[:-1]}, "{key}": 1}}') for key in keys)


def test_many_unordered_optional_keys_keep_grammar_small():
    keys = [f"k{n}" for n in range(40)]
    contract = grammars.compile(make_object(**dict.fromkeys(keys, INTEGER)) | {"required": ["k39"]})
    assert accepts_value(contract, dict.fromkeys(reversed(keys), 1))
    assert len(contract.gbnf) < 3000
    with pytest.raises(grammars.Violation, match="twice") as exc_info:
        contract.validate('{"k39": 1, "k0": 1, "k0": 1}')
    assert not exc_info.value.preventable


@pytest.mark.parametrize(
    ("change", "required"),
    [
        ({"required": None}, []),
        ({"required": False}, []),
        ({"required": [], "$schema": DRAFT4}, []),
        ({"required": "a"}, ["a"]),
        ({"required": "a, b"}, ["a", "b"]),
        ({"required": ["a", "a"]}, ["a"]),
        ({"properties": {"a": make_string(required=True), "b": make_string(required=False)}}, ["a"]),
        ({"properties": {"a": STRING, "b": STRING, "required": ["b"]}}, ["b"]),
        (dict.fromkeys(["description", "enum", "additionalProperties", "anyOf", "$ref", "$defs", "minProperties"]), []),
    ],
    ids=str,
)
def test_nonstandard_required_is_normalized(change, required):
    contract = grammars.compile({"type": "object", "properties": {"a": STRING, "b": STRING}} | change)
    assert contract.schema.get("required", []) == required
    assert accepts_value(contract, {"a": "", "b": ""})
    assert accepts_value(contract, {}) == (not required)


def test_repair_preserves_keyword_named_properties_and_null_const():
    constant = {"nullable": True, "type": None}
    schema = make_object(required={"const": None, "default": None}, nullable={"const": constant})
    assert grammars.compile(schema).schema == schema


@pytest.mark.parametrize("name", ["Postal Address", "Page[Pet]", "Map<a, b>", "地址", "100%", "a/b", "a%20b", "a#b"])
def test_unescaped_ref_resolves(name):
    assert_accepts_only_valid_values(
        {"$defs": {name: INTEGER}} | make_object(a=make_ref(name)), [{"a": 1}], [{"a": ""}]
    )


@pytest.mark.parametrize("closed", [True, False])
@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[+-\d]$", "-", ","),
        (r"^\_\é\h\ \:$", "_éh :", "_"),
        (r"^{a}{,2}]$", "{a}{,2}]", "a"),
        (r"^\101\8\0$", "A8\0", "A"),
        (r"^\xg\u1\k\p\c$", "xgu1kp\\c", "x"),
        (r"^[\c1\B[&&]+$", "\x11B[&", "c"),
        (r"^(?=a)*b$", "b", "a"),
    ],
)
def test_annex_b_pattern_is_supported(pattern, valid, invalid, closed):
    contract = grammars.compile(make_string(pattern=pattern), closed=closed)
    assert accepts_value(contract, valid)
    assert not accepts_value(contract, invalid)
    assert contract.schema["pattern"] == pattern
    with pytest.raises(grammars.Violation, match=re.escape(pattern)):
        contract.validate(json.dumps(invalid))
    assert grammars.regex(pattern).admits(valid)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^\w+$",
        r"^\W+$",
        r"^[^\W\d_]+$",
        r"^[\W\w]$",
        r"^[\w .-]{2,3}$",
        r"\ba\b",
        r"a\B",
        r"^\D+$",
        r"^[[:alpha:][:punct:]]+$",
    ],
)
def test_character_classes_match_pydantic(pattern):
    contract = grammars.compile(make_string(pattern=pattern))
    adapter = TypeAdapter(Annotated[str, Field(pattern=pattern)])
    rng = random.Random(0)
    for _ in range(150):
        value = "".join(rng.choices("aaZë中_1١ .-€\u0301", k=rng.randint(1, 3)))
        try:
            expected = adapter.validate_python(value) == value
        except ValidationError:
            expected = False
        assert accepts_value(contract, value) == expected, value


def test_unicode_digits_validate_but_grammar_generates_ascii():
    contract = grammars.compile(make_string(pattern=r"^\d$"))
    assert contract.validate('"١"') == "١"
    assert not contract.admits('"١"')


def test_large_word_class_quantifier_compiles():
    assert_accepts_only_valid_values(make_string(pattern=r"^[\w ]{1,2000}$"), ["Zoë " * 500], ["Zoë " * 501, "!"])


@pytest.mark.parametrize(
    ("annotation", "values"),
    [
        (datetime, ["2031-03-04T09:30:00", "2031-03-04T09:30:00.123456789012345Z", "2031-03-04T09:30:00+08:00"]),
        (time, ["07:30:00", "07:30:00.25", "07:30:00Z"]),
        (timedelta, ["-PT15M", "PT1.5S", "P1Y35D", "PT1H30S", "P1W2D", "P1.5D", "-P1DT2H0.000001S"]),
        (Decimal, ["1E+3", "0." + "0" * 40 + "1", "7" * 40]),
        (dict[int, int], [{str(2**80): 1}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_contract_accepts_values_of_python_type(annotation, values):
    for contract in (grammars.compile(annotation), grammars.compile(grammars.compile(annotation).schema)):
        assert all(accepts_value(contract, value) for value in values)
        assert not accepts_value(contract, "PT")


def test_generated_durations_parse_as_timedelta():
    contract = grammars.compile(timedelta)
    for output in generate_texts(contract.gbnf, random.Random(0), 100):
        assert isinstance(contract.validate(output), timedelta)


def test_datetime_type_requires_or_forbids_utc_offset():
    local, offset_datetime = "2031-03-04T09:30:00", "2031-03-04T09:30:00-04:00"
    assert_accepts_only_valid_values(grammars.compile(AwareDatetime).schema, [offset_datetime], [local])
    assert_accepts_only_valid_values(grammars.compile(NaiveDatetime).schema, [local], [offset_datetime])


def test_email_accepts_non_ascii_letters():
    assert_accepts_only_valid_values(make_string(format="email"), ["josé@example.org", "a@example.org"], ["josé"])


def test_compiled_pattern_preserves_flags():
    assert accepts_value(grammars.compile(Annotated[str, Field(pattern=re.compile("^ab$", re.IGNORECASE))]), "AB")


def test_infinite_default_and_bound_are_dropped():
    class Budget(BaseModel):
        limit: float = Field(math.inf, le=math.inf)

    for schema in (Budget, Budget.model_json_schema()):
        contract = assert_accepts_only_valid_values(schema, [{}, {"limit": 2.5}], [{"limit": "x"}])
        assert "Infinity" not in json.dumps(contract.schema)


def test_outline_renders_formats_without_utc_offset():
    outlines = [grammars.compile(kind).outline for kind in (time, datetime, NaiveDatetime, timedelta)]
    timestamp = "string (date-time as YYYY-MM-DDThh:mm:ss)"
    assert outlines == ["string (time as hh:mm:ss)", timestamp, timestamp, "string (duration as PnDTnHnMnS)"]


@pytest.mark.parametrize(
    "sample",
    [
        {"name": "string", "age": "integer"},
        {"name": "string", "type": "string"},
        {"type": "invoice", "total": 12.5},
        {"title": "Dune", "year": 1965},
        {"description": "Mug", "price": 4, "format": "large"},
        {"title": "string", "description": "string"},
        {"vendor": "Acme", "items": [{"sku": "A-1"}]},
        {"name": STRING, "age": INTEGER},
    ],
    ids=str,
)
def test_sample_value_is_rejected(sample):
    with pytest.raises(grammars.SchemaError, match="sample value"):
        grammars.compile(sample)


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"title": "Anything", "description": "Any value"},
        {"x-order": 1},
        make_string(name="city"),
        make_object() | {"name": "a"},
    ],
    ids=str,
)
def test_minimal_schema_is_not_rejected_as_sample_value(schema):
    assert grammars.compile(schema).schema == schema


def test_openai_wrappers_are_unwrapped():
    inner_schema = make_object(age=INTEGER)
    named_schema = {"name": "person", "strict": True, "schema": inner_schema}
    for wrapper in (
        named_schema,
        {"type": "json_schema", "json_schema": named_schema},
        {"type": "json_schema"} | named_schema,
    ):
        assert assert_accepts_only_valid_values(wrapper, [{"age": 31}], ["Ann"]).schema == inner_schema
