"""Conversion of Python types to JSON Schemas with Pydantic."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from grammars import lossless_json
from grammars.errors import Problem, SchemaError, Violation, format_pointer
from grammars.lexemes import formats
from grammars.schema.repairs import repair_schema
from grammars.schema.specs import VERBATIM

Verbatim = Annotated[str, Field(json_schema_extra={VERBATIM: True})]
"""A string that a grounded contract restricts to spans of the input."""

_EXPONENT = "([eE][+-]?[0-9]+)?"
_FLAGS = {"i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL}
_KEY_PATTERNS = {
    "int": "^(0|-?[1-9][0-9]*)$",
    "float": rf"^-?(0|[1-9][0-9]*)(\.[0-9]+)?{_EXPONENT}$",
    "bool": "^(true|false)$",
}


class PythonType:
    def __init__(self, annotation: Any) -> None:
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            schema = self._adapter.json_schema(schema_generator=_StrictSchemaGenerator)
            self.schema = lossless_json.loads(lossless_json.dumps(schema))  # a deep copy: the type owns parts of it
        except (PydanticUserError, PydanticUndefinedAnnotation, TypeError) as error:
            reason = str(error).partition("\n")[0]
            raise SchemaError(f"{annotation!r} has no JSON Schema: {reason}", "type") from None
        repair_schema(self.schema)
        self._has_decimals = "'type': 'decimal'" in repr(self._adapter.core_schema)

    def parse_instance(self, text: str) -> Any:
        """Parse the JSON `text` into an instance of the type. Raise Pydantic's `ValidationError` if invalid."""
        if self._has_decimals:  # Pydantic parses a JSON number as a float even for a Decimal; strings stay exact
            text = lossless_json.quote_long_numbers(text)
        return self._adapter.validate_json(text)

    def validate(self, text: str, value: Any) -> Any:
        try:
            return self.parse_instance(text)
        except ValidationError as error:
            details = ((format_pointer(_iter_value_path(item["loc"], value)), item["msg"]) for item in error.errors())
            problems = (Problem(pointer, "validator", message, preventable=False) for pointer, message in details)
            raise Violation(problems) from None


def _iter_value_path(location: tuple[int | str, ...], value: Any) -> Iterator[int | str]:
    """Yield the components of Pydantic's error `location` that index into `value`, skipping union tags."""
    for step in location:
        if step in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            yield step
            value = value[step]


class _StrictSchemaGenerator(GenerateJsonSchema):
    """Adds the constraints that Pydantic validates but omits from its schema, so that the grammar enforces them."""

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        result = super().decimal_schema(schema)
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        width = None if digits is None else digits - (places or 0)
        integer = "0" if width == 0 else f"(0|[1-9][0-9]{'*' if width is None else f'{{0,{width - 1}}}'})"
        scale = digits if places is None else places
        fraction = rf"(\.[0-9]+)?{_EXPONENT}" if scale is None else rf"(\.[0-9]{{1,{scale}}})?" if scale else ""
        for branch in result.get("anyOf", ()):
            if branch["type"] == "string":
                branch.setdefault("pattern", f"^-?{integer}{fraction}$")
                continue
            if places is not None:
                branch.setdefault("multipleOf", float(f"1e-{places}"))
            if width is not None:
                branch.setdefault("exclusiveMinimum", -(10**width))
                branch.setdefault("exclusiveMaximum", 10**width)
        return result

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        result = super().dict_schema(schema)
        if "keys_schema" in schema and (pattern := _KEY_PATTERNS.get(schema["keys_schema"]["type"])):
            result.setdefault("propertyNames", {"pattern": pattern})
        if "patternProperties" in result:
            result.setdefault("additionalProperties", False)
        return result

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        if (timezone := schema.get("tz_constraint")) == "naive":  # the format allows the offset that this type forbids
            return {"type": "string", "pattern": formats.LOCAL_DATE_TIME}
        return super().datetime_schema(schema) | ({} if timezone is None else {"pattern": formats.WITH_OFFSET})

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        result = super().str_schema(schema)
        if isinstance(pattern := schema.get("pattern"), re.Pattern):  # `pattern.pattern` omits the flags
            flags = "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)
            result["pattern"] = f"(?{flags}){pattern.pattern}" if flags else pattern.pattern
        return result

    def uuid_schema(self, schema: core_schema.UuidSchema) -> JsonSchemaValue:
        if version := schema.get("version"):
            pattern = f"^X{{8}}-X{{4}}-{version}X{{3}}-[89abAB]X{{3}}-X{{12}}$".replace("X", "[0-9a-fA-F]")
            return {"type": "string", "pattern": pattern}
        return super().uuid_schema(schema)
