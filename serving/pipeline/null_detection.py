"""Relevance classification for nullable object schemas, which prevents hallucinated fields on unrelated input."""

import math
from typing import Any

from grammars import Contract, Violation
from grammars.schema.subschemas import get_subschemas
from serving.decoding.values.trees import get_schema_types
from serving.pipeline.attempt import PendingAttempt
from serving.pipeline.classifier import Classification, load_classifier, split_identifier
from serving.pipeline.request import Request, RequestRecord
from serving.pipeline.tool_calls import ToolCallValidator
from serving.types.generation import Delta, FinishEvent, Intervention, Token

RELEVANCE_CLASSIFIER = load_classifier("relevance")
_MAX_INSTRUCTION_LENGTH = 80  # characters; a longer system message may be a document
_MAX_FIELD_COUNT = 4  # listed after a title or description; more fields cause more false positives


def get_subject(contract: Contract | None) -> str:
    """Return the classifier's subject, or an empty string if the schema is not a nullable object."""
    return "" if contract is None or contract.schema is None else contract.get_or_compute(_build_subject)


def get_classifier_input(request: Request) -> str:
    """Return the text to classify. A chat may have its document in the system message."""
    turns = () if request.task or isinstance(request.input, str | dict) else request.prompt.turns
    system = "\n".join(turn.content.strip() for turn in turns if turn.role == "system")
    has_document = len(system) > max(len(request.input_text), _MAX_INSTRUCTION_LENGTH)
    return f"{system}\n{request.input_text}" if has_document else request.input_text


def build_null_attempt(record: RequestRecord, decision: Classification) -> PendingAttempt:
    """Convert a negative `decision` to a null output, which is lossy if its probability is over 0.5."""
    pending = PendingAttempt(record.request, ToolCallValidator(record.request), is_last=True)
    probability = decision.probability if record.request.settings.needs_confidence else None
    tokens = () if probability is None else (Token(b"null", math.log1p(-probability)),)
    interventions = (Intervention("nulled", ""),) if (decision.probability or 0) > 0.5 else ()
    pending.stream.add_event(Delta("null", tokens=tokens, interventions=interventions))
    pending.stream.add_event(FinishEvent("stop", record.usage, decision.finish_event.backend))
    record.attempts.append(pending.validate_output(record.model, ()))
    return pending


def _build_subject(contract: Contract) -> str:
    schemas = get_subschemas(contract.schema, ())
    if get_schema_types(schemas) != {"object", "null"}:  # with a third type, irrelevant text may have a value
        return ""
    try:
        contract.validate("null")
    except Violation:
        return ""
    return "; or ".join(_describe_object(schemas[0] | each) for each in schemas if each.get("properties"))


def _describe_object(schema: dict[str, Any]) -> str:
    """Return the first sentence of the description, since later sentences are often formatting instructions."""
    title = split_identifier(str(schema.get("title", "")))
    description = " ".join(str(schema.get("description", "")).split()).partition(". ")[0]
    name = f"{title} ({description})" if title and description else title or description
    fields = [*map(split_identifier, schema["properties"])]
    return f"{name}, with {', '.join(fields[:_MAX_FIELD_COUNT])}" if name else ", ".join(fields)
