"""The exception hierarchy. HTTP status codes are in `serving.types.error_codes`."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Attempt:
    """The raw output of one generation attempt, and its validation errors."""

    text: str
    problems: tuple[str, ...] = ()
    model: str = ""
    backend: str = ""


class ServingError(Exception):
    """Base class of user-facing errors. `param` names the request field that caused the error, if any."""

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ConfigError(ServingError):
    """`models.yaml`, or a model that it references, is invalid."""


class InvalidRequest(ServingError):
    """The request is invalid for every backend."""


class UnsupportedSchema(InvalidRequest):
    """The schema or grammar cannot be compiled."""


class ContextLengthExceeded(InvalidRequest):
    """The prompt exceeds the model's context length."""


class NotFound(ServingError):
    """The requested model or task does not exist."""


class Overloaded(ServingError):
    """The queue is full. Another backend or a later retry may succeed."""


class BackendUnavailable(ServingError):
    """The backend is down or violated its protocol. Another backend may succeed."""


class DeadlineExceeded(ServingError):
    """The request exceeded its deadline."""


class InvalidSchema(UnsupportedSchema):
    """A schema error at `keyword`, in the subschema at the JSON Pointer `pointer`."""

    def __init__(self, message: str, *, keyword: str, pointer: str, param: str | None = None) -> None:
        super().__init__(message, param=param)
        self.keyword = keyword
        self.pointer = pointer


class Unauthorized(ServingError):
    """The API key is missing or invalid."""


class Forbidden(ServingError):
    """The request's `Origin` or `Host` header is not allowed."""


class UnsupportedMediaType(ServingError):
    """The request's `Content-Type` is not JSON."""


class TooLarge(ServingError):
    """The request exceeds a configured size limit."""


class OutputLimit(ServingError):
    """The output reached the token limit. `text` is the truncated output."""

    def __init__(self, message: str, *, text: str, param: str | None = None) -> None:
        super().__init__(message, param=param)
        self.text = text


class ValidationFailed(ServingError):
    """Every attempt failed validation. `text` is the output of the last attempt."""

    def __init__(self, message: str, *, attempts: Sequence[Attempt], param: str | None = None) -> None:
        super().__init__(message, param=param)
        self.attempts = tuple(attempts)
        self.text = attempts[-1].text


class ValueConflict(ServingError):
    """The input has `text` for the value at `pointer`, which violates the schema's `keyword`."""

    def __init__(self, message: str, *, pointer: str, keyword: str, text: str, param: str | None = None) -> None:
        super().__init__(message, param=param)
        self.pointer = pointer
        self.keyword = keyword
        self.text = text


class Cancelled(ServingError):
    """The client disconnected before generation finished. Only recorders receive this error."""
