"""Response fields shared by the chat protocols."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from serving.pipeline.request import Result
from serving.types.generation import Intervention, Token

Json = dict[str, Any]
_INTERVENTIONS_ADAPTER = TypeAdapter(tuple[Intervention, ...])  # omits empty fields
_MIN_LOGPROB = -9999.0  # OpenAI's sentinel for negative infinity, which JSON lacks


def serialize_logprobs(tokens: Sequence[Token]) -> list[Json]:
    """Serialize `tokens`. A forced token has the log-probability 0."""
    return [
        _serialize_logprob(token.piece, token.logprob or 0.0)
        | {"top_logprobs": [_serialize_logprob(*pair) for pair in token.alternatives]}
        for token in tokens
    ]


def _serialize_logprob(piece: bytes, logprob: float) -> Json:
    return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": max(logprob, _MIN_LOGPROB)}


def serialize_extensions(result: Result) -> Json:
    """Return the extra fields of `/v1/generate`. Most clients preserve unknown fields."""
    optional = {
        "confidence": result.confidence,
        "needs_review": result.needs_review,
        "spans": result.spans,
        "warnings": result.warnings or None,
    }
    interventions = _INTERVENTIONS_ADAPTER.dump_python(result.interventions, mode="json")
    required = {"backend": result.backend, "attempts": result.attempts, "interventions": interventions}
    return required | {name: value for name, value in optional.items() if value is not None}
