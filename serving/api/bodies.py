"""Native and base request bodies, and each protocol's error body, which includes our `code`, `param` and details."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from serving.config import Settings
from serving.errors import Attempt, ServingError
from serving.types.error_codes import build_error_body, get_status_and_code
from serving.types.inputs import Input
from serving.types.question import Content as Content
from serving.types.question import Question
from serving.types.question import Schema as Schema
from serving.types.question import TextMessage as TextMessage

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
}


class Body(Settings):
    """Base request body. Unknown fields are rejected, since ignoring one could change the result."""

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _validate_split(self) -> Self:
        if self.chunking_enabled and not isinstance(self, FormattedBody):
            raise ValueError("`split` and `part_size` are not supported on this route: send `input` to /v1/generate")
        return self


class FormattedBody(Body):
    format: Literal["json", "yaml", "xml"] = Field(default="json", description="Also serialize the value to `text`")


class SchemaOrTask(BaseModel, extra="forbid"):
    schema_: Schema | None = Field(default=None, alias="schema", description="A JSON Schema")
    task: str | None = Field(default=None, description="A task name from models.yaml, instead of `schema`")

    @model_validator(mode="after")
    def _validate_schema_or_task(self) -> Self:
        if (self.schema_ is None) == (self.task is None):
            raise ValueError("exactly one of `schema` or `task` is required")
        return self


class JobBody(SchemaOrTask, FormattedBody):
    """The fields that define a `Job`: the schema or the task, and the settings."""


class TaskBody(Question, FormattedBody):
    rejected: list[Attempt] = Field(default=[], max_length=8, description="Outputs that failed client-side validation")
    stream: bool = False


class GenerateBody(TaskBody, JobBody):
    pass


class BatchBody(JobBody):
    inputs: list[Input]


class ErrorDetail(BaseModel, extra="allow"):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: ErrorDetail


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: ErrorDetail


class OllamaError(BaseModel, extra="allow"):
    error: str
    param: str | None
    code: str


def format_error_for_path(path: str, error: ServingError) -> dict[str, Any]:
    if path.startswith("/v1/messages"):
        return format_anthropic_error(error)
    return format_ollama_error(error) if path.startswith("/api/") else build_error_body(error)


def format_anthropic_error(error: ServingError) -> dict[str, Any]:
    status, _ = get_status_and_code(error)
    error_type = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": build_error_body(error)["error"] | {"type": error_type}}


def format_ollama_error(error: ServingError) -> dict[str, Any]:
    detail: dict[str, Any] = build_error_body(error)["error"]
    return {"error": detail.pop("message"), **detail}


def build_error_responses(model: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` entries that declare `model` as the body of every 4XX and 5XX."""
    return {"4XX": {"model": model}, "5XX": {"model": model}}
