import datetime
import pickle

import pytest

import grammars
from tests.grammars.examples import DRAFT4, INTEGER, make_array, make_object, make_ref, make_string


def make_nested_array(depth):
    return make_array(make_nested_array(depth - 1)) if depth else INTEGER


CHAIN = {f"d{n}": make_object(next={"anyOf": [make_ref(f"d{n + 1}"), {"type": "null"}]}) for n in range(2000)}
CHAIN["d2000"] = {}


@pytest.mark.parametrize(
    ("schema", "keyword", "pointer"),
    [
        ({"properties": {"size": 7}}, "properties", ""),
        (make_object(a=make_object(b={"type": "text"})), "type", "/properties/a/properties/b"),
        (make_array(make_string(minLength=-1)), "minLength", "/items"),
        (make_object(a=make_string(pattern="^(ab$")), "pattern", "/properties/a"),
        ({"patternProperties": {"(": {}}}, "patternProperties", ""),
        (make_object(a=INTEGER, b=make_ref("Missing")), "$ref", "/properties/b"),
        (make_object(a={"$ref": "#nowhere"}), "$ref", "/properties/a"),
        (make_object(a={"$ref": "https://example.invalid/a.json"}), "$ref", "/properties/a"),
        (make_object(a={"$ref": "other.json#/a"}), "$ref", "/properties/a"),
        ({"$ref": "#"}, "$ref", ""),
        ({"$defs": {"a": {"allOf": [make_ref("a")]}}, **make_ref("a")}, "$ref", "/$defs/a"),
        (make_object(again={"$ref": "#"}), "$ref", ""),
        (False, "false", ""),
        ({"enum": []}, "enum", ""),
        (make_object(a={"type": "integer", "minimum": 5, "maximum": 4}), "maximum", "/properties/a"),
        ({"type": "integer", "minimum": 1, "maximum": 4, "multipleOf": 5}, "multipleOf", ""),
        (make_array(make_string(minLength=3, maxLength=2), minItems=1), "maxLength", "/items"),
        ({"type": "string", "enum": [1]}, "enum", ""),
        (make_string(maxLength=2, pattern="^abc$"), "pattern", ""),
        ({"allOf": [INTEGER, make_string()]}, "type", "/allOf/1"),
        ({"not": {}}, "not", ""),
        ({**make_object(), "required": ["a"]}, "required", ""),
        (make_object(a=make_string(maxlength=3)), "maxlength", "/properties/a"),
        (make_array({}, min_items=3), "min_items", ""),
        ({"requried": ["a"]}, "requried", ""),
        (make_nested_array(70), "schema", "/items" * 65),
        ({"$defs": CHAIN, **make_ref("d0")}, "$ref", ""),
        ({"description": "a" * 2_000_000}, "schema", ""),
        ({"maximum": float("nan")}, "schema", ""),
        ({"default": datetime.date(2020, 1, 1)}, "schema", ""),
        ({"const": "\ud800"}, "schema", ""),
        ("int", "schema", ""),
        (type("Plain", (), {}), "type", ""),
    ],
    ids=lambda value: str(value)[:40].encode("ascii", "replace").decode(),
)
def test_schema_error_reports_keyword_and_pointer(schema, keyword, pointer):
    with pytest.raises(grammars.SchemaError) as exc_info:
        grammars.compile(schema)
    assert (exc_info.value.keyword, exc_info.value.pointer) == (keyword, pointer)
    assert keyword in str(exc_info.value)
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_unreachable_malformed_ref_is_ignored():
    assert grammars.compile({"if": {"$ref": 0}}).outline == "any"


def test_file_ref_is_not_fetched(tmp_path):
    (path := tmp_path / "other.json").write_text('{"type": "integer"}')
    with pytest.raises(grammars.SchemaError, match="nothing is fetched"):
        grammars.compile({"$ref": path.as_uri()})


def test_standard_mode_warns_on_misspelled_keyword():
    (warning,) = grammars.compile(make_string(maxlength=3), closed=False).warnings
    assert "did you mean maxLength" in warning


def test_ignored_constraints_produce_warnings():
    assert "draft 4" in grammars.compile({"$schema": DRAFT4, "const": 1}).warnings[0]
    assert "not a standard format" in grammars.compile(make_string(format="phone")).warnings[0]


def test_extensions_and_property_names_produce_no_warnings():
    schema = make_object(maxlength=INTEGER) | {"x-order": 1, "_format": "a", "nullable": True, "example": {"typ": "a"}}
    assert grammars.compile(schema).warnings == ()


@pytest.mark.parametrize(
    "output", ["", "{", "[1,]", "1 2", "NaN", "-Infinity", "1e999", "1e-999", r'"\udc00"', '"\ud800"']
)
def test_validation_requires_strict_json(output):
    with pytest.raises(grammars.Violation) as exc_info:
        grammars.compile({}).validate(output)
    assert [(problem.keyword, problem.preventable) for problem in exc_info.value.problems] == [("syntax", True)]


@pytest.mark.parametrize("output", ['{"a": {"b": 1, "b": 1}}', "[" * 100_000 + "]" * 100_000], ids=["twice", "deep"])
def test_duplicate_keys_and_deep_nesting_are_unpreventable_violations(output):
    with pytest.raises(grammars.Violation) as exc_info:
        grammars.compile({}).validate(output)
    assert not exc_info.value.preventable


def test_problems_report_pointer_keyword_and_preventable():
    properties = {"a/b": make_array(INTEGER, uniqueItems=True), "c": make_string(maxLength=1)}
    contract = grammars.compile(make_object(**properties))
    with pytest.raises(grammars.Violation) as exc_info:
        contract.validate('{"a/b": [1, 1], "c": "%s"}' % ("x" * 5000))
    actual = {(problem.pointer, problem.keyword, problem.preventable) for problem in exc_info.value.problems}
    assert actual == {("/a~1b", "uniqueItems", False), ("/c", "maxLength", True)}
    assert len(str(exc_info.value)) < 500
