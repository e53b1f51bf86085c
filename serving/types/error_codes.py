"""Maps errors to HTTP statuses and OpenAI error bodies, and back for the Python clients."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Final

from serving import errors
from serving.errors import Attempt, InvalidSchema, OutputLimit, ServingError, ValidationFailed, ValueConflict

_CODES: Final[Mapping[type[ServingError], tuple[int, str]]] = {
    errors.InvalidRequest: (400, "invalid_request"),
    errors.UnsupportedSchema: (400, "unsupported_schema"),
    errors.ContextLengthExceeded: (400, "context_length_exceeded"),
    errors.Unauthorized: (401, "invalid_api_key"),
    errors.Forbidden: (403, "forbidden"),
    errors.NotFound: (404, "not_found"),
    errors.TooLarge: (413, "too_large"),
    errors.UnsupportedMediaType: (415, "unsupported_media_type"),
    OutputLimit: (422, "output_limit"),
    ValidationFailed: (422, "validation_failed"),
    ValueConflict: (422, "value_conflict"),
    errors.Overloaded: (429, "overloaded"),
    errors.Cancelled: (499, "cancelled"),
    errors.BackendUnavailable: (503, "backend_unavailable"),
    errors.ConfigError: (503, "model_unusable"),
    errors.DeadlineExceeded: (504, "deadline_exceeded"),
    ServingError: (500, "internal_error"),
}
_CLASSES: Final = {code: cls for cls, (_, code) in _CODES.items()}


def get_status_and_code(error: ServingError) -> tuple[int, str]:
    """Return the HTTP status and error code of the nearest base class that has a mapping."""
    return next(_CODES[cls] for cls in type(error).__mro__ if cls in _CODES)


def build_error_body(error: ServingError) -> dict[str, Any]:
    status, code = get_status_and_code(error)
    error_type = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    body: dict[str, Any] = {"message": str(error), "type": error_type, "param": error.param, "code": code}
    if isinstance(error, InvalidSchema | ValueConflict):
        body |= {"keyword": error.keyword, "pointer": error.pointer}
    if isinstance(error, OutputLimit | ValidationFailed | ValueConflict):
        body["text"] = error.text
    if isinstance(error, ValidationFailed):
        body["attempts"] = [asdict(attempt) for attempt in error.attempts]
    return {"error": body}


def parse_error_body(body: Mapping[str, Any]) -> ServingError:
    """Reconstruct the server's exception from the response's `error` object."""
    message, param, cls = body["message"], body.get("param"), _CLASSES.get(body.get("code", ""), ServingError)
    if cls is ValueConflict:
        return ValueConflict(message, pointer=body["pointer"], keyword=body["keyword"], text=body["text"], param=param)
    if "keyword" in body:
        return InvalidSchema(message, keyword=body["keyword"], pointer=body["pointer"], param=param)
    if cls is OutputLimit:
        return OutputLimit(message, text=body["text"], param=param)
    if cls is ValidationFailed:
        attempts = [Attempt(**{**attempt, "problems": tuple(attempt["problems"])}) for attempt in body["attempts"]]
        return ValidationFailed(message, attempts=attempts, param=param)
    return cls(message, param=param)
