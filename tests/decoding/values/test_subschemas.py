import pytest

import grammars
from grammars.schema.subschemas import get_subschemas, resolve_reference
from serving.decoding.values.trees import get_schema_types, has_nullable_field

PRICE = {"type": ["number", "null"]}


@pytest.fixture(params=[lambda schema: schema, lambda schema: grammars.compile(schema).schema], ids=["raw", "compiled"])
def prepare_schema(request):
    return request.param


def test_reference_to_anchor_is_resolved(prepare_schema):
    definition = {"$anchor": "price", **PRICE}
    schema = prepare_schema({"properties": {"total": {"$ref": "#price"}}, "$defs": {"Price": definition}})
    assert get_subschemas(schema, ("total",)) == [{"$ref": "#price"}, definition]
    assert resolve_reference(schema, "#price") == definition
    assert has_nullable_field(schema)


def test_pattern_properties_take_precedence_over_additional_properties(prepare_schema):
    string = {"type": "string"}
    schema = prepare_schema({"type": "object", "patternProperties": {"^net_": PRICE}, "additionalProperties": string})
    assert (get_subschemas(schema, ("net_total",)), get_subschemas(schema, ("note",))) == ([PRICE], [string])


def test_embedded_tool_schema_resolves_against_its_own_definitions(prepare_schema):
    tool = grammars.compile({"properties": {"total": {"$ref": "#/$defs/Price"}}, "$defs": {"Price": PRICE}})
    calls = {"type": "array", "items": {"properties": {"arguments": tool.embedded("pay")}}}
    schema = prepare_schema({"properties": {"calls": calls}, "$defs": {"Price": {"type": "string"}}})
    assert get_schema_types(get_subschemas(schema, ("calls", 0, "arguments", "total"))) == {"number", "null"}


def test_invalid_reference_or_pattern_is_skipped():
    schema = {"properties": {"a": {"$ref": "#/missing"}}, "patternProperties": {"(": PRICE}}
    assert get_subschemas(schema, ("a", "b")) == []
