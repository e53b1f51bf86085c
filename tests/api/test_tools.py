import json

import pytest

import grammars
from serving.api.chat.tools import Tool, ToolCallFormat
from serving.pipeline.contracts.schema_cache import SchemaCache, TenantSchemaCache

pytestmark = pytest.mark.anyio

DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
INTEGER = {"type": "integer"}


def build_parameters(x):
    return {"type": "object", "properties": {"x": x}, "required": ["x"]}


def build_parameters_with_id(x):
    return build_parameters({"$ref": "#/$defs/a"}) | {"$id": "http://example.com/example.json", "$defs": {"a": x}}


@pytest.mark.parametrize(
    ("parameters", "valid", "invalid"),
    [
        (
            build_parameters({"type": "number", "minimum": 0, "exclusiveMinimum": True}),
            1,
            0,
        ),  # as OpenAPI 3.0 writes it
        (DRAFT_4 | build_parameters({"$ref": "#/definitions/a"}) | {"definitions": {"a": INTEGER}}, 1, "1"),
        (DRAFT_7 | {"$ref": "#/definitions/a", "definitions": {"a": build_parameters(INTEGER)}}, 1, "1"),  # as Zod does
        (DRAFT_7 | build_parameters({"type": "array", "items": [INTEGER], "additionalItems": False}), [1], [1, 2]),
        (build_parameters_with_id(INTEGER), 1, "z"),
        (build_parameters({"$ref": "own.json#/$defs/a"}) | {"$id": "own.json", "$defs": {"a": INTEGER}}, 1, "1"),
    ],
)
async def test_tool_schemas_keep_semantics_when_combined(parameters, valid, invalid):
    contracts = TenantSchemaCache(SchemaCache(10_000), "")
    tools = [Tool("old", "", parameters), Tool("new", "", build_parameters_with_id({"const": "z"}))]
    contract = (await ToolCallFormat.from_tools(tools, "auto", None, grammars.compile(parameters), contracts)).contract
    contracts.cache.close()

    def build_call_json(name, x):
        return json.dumps({"calls": [{"name": name, "arguments": {"x": x}}]})

    for text in (build_call_json("old", valid), build_call_json("new", "z"), json.dumps({"answer": {"x": valid}})):
        assert contract.admits(text)
        contract.validate(text)
    for text in (
        build_call_json("old", invalid),
        build_call_json("new", "y"),
        build_call_json("unknown", valid),
        json.dumps({"answer": {"x": invalid}}),
    ):
        assert not contract.admits(text)
        with pytest.raises(grammars.Violation):
            contract.validate(text)
