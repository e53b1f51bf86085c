"""The input fields shared by requests, labelled cases and task examples."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from grammars.schema.diagnostics import describe_non_schema
from serving.types.generation import Message
from serving.types.inputs import Input


def _validate_schema_type(schema: Any) -> Any:
    if not isinstance(schema, dict | bool):
        raise ValueError(describe_non_schema(schema))
    return schema


Schema = Annotated[dict[str, Any] | bool, BeforeValidator(_validate_schema_type)]


def _join_text_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("only text parts are supported: each part of `content` requires a string `text`")
    return "\n".join(map(str, texts))


Content = Annotated[str, BeforeValidator(_join_text_parts, json_schema_input_type=str | list[dict[str, Any]] | None)]


class TextMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content

    def to_message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, self.content)


class Question(BaseModel):
    input: Input | None = Field(default=None, description="A text, or named fields for a task's prompt")
    messages: list[TextMessage] | None = Field(default=None, min_length=1, description="In place of `input`")

    @model_validator(mode="after")
    def _check_input_or_messages(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise ValueError("exactly one of `input` or `messages` is required")
        return self

    @property
    def input_or_messages(self) -> Input | list[Message]:
        return [message.to_message() for message in self.messages or ()] if self.input is None else self.input
