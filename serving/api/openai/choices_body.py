"""The body fields shared by chat and text completions, including vLLM's and llama.cpp's aliases."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field

import grammars
from serving.api.bodies import Schema
from serving.api.chat.exchange import Constraint
from serving.api.chat.fields import ANY_OBJECT, Effort, Stops
from serving.api.http import parse_strict_json
from serving.api.openai.common import OpenAIBody, ResponseFormat
from serving.errors import InvalidRequest
from serving.pipeline.contracts.schema_cache import Compiler


def _parse_schema_text(schema: Any) -> Any:
    """Parse `schema` if it is a JSON string, which vLLM also accepts."""
    return parse_strict_json(schema) if isinstance(schema, str) else schema


def _flatten_response_format(format: Any) -> Any:
    if isinstance(format, dict) and isinstance(nested := format.get("json_schema"), dict):
        if "schema" in format and "schema" in nested:
            raise ValueError("`schema` and `json_schema.schema` are mutually exclusive")
        return {key: value for key, value in format.items() if key != "json_schema"} | nested
    return format


SchemaOrText = Annotated[Schema, BeforeValidator(_parse_schema_text)]


class StructuredOutputs(BaseModel, extra="forbid"):
    json_: SchemaOrText | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class TemplateOptions(BaseModel, extra="forbid"):
    """The reasoning options of the Qwen, DeepSeek and gpt-oss chat templates."""

    enable_thinking: bool | None = None
    thinking: bool | None = None
    reasoning_effort: Effort | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoicesBody(OpenAIBody):
    field_aliases: ClassVar[Mapping[str, str]] = {
        "max_completion_tokens": "max_tokens",
        "n_predict": "max_tokens",
        "repeat_penalty": "repetition_penalty",
        "thinking_token_budget": "reasoning_tokens",
    }

    n: int = Field(default=1, ge=1, le=16)
    stop: Stops = Field(default=[])
    stream_options: StreamOptions = StreamOptions()
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    response_format: Annotated[ResponseFormat, BeforeValidator(_flatten_response_format)] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: SchemaOrText | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: SchemaOrText | None = None
    grammar: str | None = None

    # Accepted only with their no-op values.
    logit_bias: dict[str, float] = Field(default={}, max_length=0)
    cache_prompt: bool | None = None
    guided_decoding_backend: str | None = None

    @property
    def reasoning_token_budget(self) -> int | None:
        template = self.chat_template_kwargs
        flags = (self.enable_thinking, template.enable_thinking, template.thinking)
        return self.get_reasoning_budget(self.reasoning_effort, template.reasoning_effort, *flags)

    def get_constraint(self) -> Constraint:
        """Return the output constraint from whichever field sets it, or raise if several do."""
        format = self.response_format
        candidates: list[tuple[str, Any, Compiler]] = [
            ("response_format", format.get_schema() if format else None, grammars.json_schema),
            ("guided_json", self.guided_json, grammars.json_schema),
            ("json_schema", self.json_schema, grammars.json_schema),
            ("guided_regex", self.guided_regex, grammars.regex),
            ("guided_choice", self.guided_choice, grammars.choice),
            ("guided_grammar", self.guided_grammar, grammars.gbnf),
            ("grammar", self.grammar, grammars.gbnf),
        ]
        if outputs := self.structured_outputs:
            candidates += [
                ("structured_outputs.json", outputs.json_, grammars.json_schema),
                ("structured_outputs.json_object", ANY_OBJECT if outputs.json_object else None, grammars.json_schema),
                ("structured_outputs.regex", outputs.regex, grammars.regex),
                ("structured_outputs.choice", outputs.choice, grammars.choice),
                ("structured_outputs.grammar", outputs.grammar, grammars.gbnf),
            ]
        provided = [candidate for candidate in candidates if candidate[1] is not None]
        if len(provided) > 1:
            raise InvalidRequest(f"{provided[0][0]} and {provided[1][0]} are mutually exclusive", param=provided[1][0])
        return Constraint(*provided[0]) if provided else Constraint()
