"""The request fields shared by all of OpenAI's protocols."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from serving.api.bodies import Schema
from serving.api.chat.fields import ANY_OBJECT, ClientBody


class OpenAIBody(ClientBody):
    # Accepted and ignored, since they cannot affect the output.
    metadata: dict[str, Any] | None = None
    user: str | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] | None = None


class ResponseFormat(BaseModel, extra="forbid"):
    type: Literal["text", "json_object", "json_schema"]
    schema_: Schema | None = Field(default=None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _validate_schema_for_type(self) -> Self:
        if self.type == "json_schema" and self.schema_ is None:
            raise ValueError("`schema` is required when `type` is json_schema")
        if self.type == "text" and self.schema_ is not None:
            raise ValueError("`schema` is not allowed when `type` is text: set `type` to json_schema")
        return self

    def get_schema(self) -> Schema | None:
        if self.schema_ is None:
            return ANY_OBJECT if self.type == "json_object" else None
        if self.description and isinstance(self.schema_, dict):
            return {"description": self.description} | self.schema_
        return self.schema_
