"""Selects records for the journal, and converts them to entries."""

from datetime import UTC, datetime
from functools import partial
from typing import Any

from serving import errors
from serving.config import Settings
from serving.observability.journal import Entry, Journal, StoredAttempt
from serving.pipeline.prompts.tasks import TaskRegistry
from serving.pipeline.request import Request, RequestRecord
from serving.types.error_codes import get_status_and_code
from serving.types.generation import Message
from serving.types.inputs import Input
from serving.types.reply import format_disagreement

# Not server failures: a disconnect, an unknown model, or a request to retry later.
_IGNORED_ERRORS = (errors.Cancelled, errors.NotFound, errors.Overloaded)
_OVERHEAD_BYTES = 4096


def write_record(journal: Journal, tasks: TaskRegistry, record: RequestRecord) -> None:
    """Write `record` to the journal. This is a `Recorder` once `journal` and `tasks` are bound."""
    request = record.request
    if not request.is_chunk and not (record.error and request.should_split(record.error)):  # chunking follows
        write_merged_record(journal, tasks, record)


def write_merged_record(journal: Journal, tasks: TaskRegistry, record: RequestRecord) -> None:
    if (reason := _get_journal_reason(record)) is None:
        return
    texts = [message.content for message in record.request.prompt.render_messages()]
    texts += [attempt.text for attempt in record.attempts]
    message = str(record.error) if record.error else _format_review_reasons(record)
    # An error's traceback holds every frame of its request, which would stay in memory while the entry waits.
    record_without_error = RequestRecord(record.request, record.model, record.result, attempts=record.attempts)
    build = partial(_build_entry, record_without_error, tasks, datetime.now(UTC), reason, message)
    journal.enqueue_entry(build, _OVERHEAD_BYTES + 3 * sum(map(len, texts)))


def _get_journal_reason(record: RequestRecord) -> str | None:
    if record.error:
        return None if isinstance(record.error, _IGNORED_ERRORS) else get_status_and_code(record.error)[1]
    if not (record.result and record.result.needs_review):
        return None
    default_reason = "disagreement" if record.result.disagreements else "low_confidence"
    return next((each.kind for each in record.result.interventions if each.needs_review), default_reason)


def _format_review_reasons(record: RequestRecord) -> str:
    """List each intervention and disagreement that needs review, and each leaf below `min_confidence`."""
    assert record.result
    min_confidence, confidence = record.request.settings.min_confidence, record.result.confidence
    reasons = [str(each) for each in record.result.interventions if each.needs_review]
    reasons += [format_disagreement(*each) for each in (record.result.disagreements or {}).items()]
    low_pointers = [key or "the value" for key, score in (confidence or {}).items() if score < (min_confidence or 0)]
    if min_confidence is not None and confidence is None:
        reasons.append("the backend gave no probabilities")
    elif low_pointers:
        reasons.append(f"below min_confidence ({min_confidence:g}): {', '.join(low_pointers)}")
    return "; ".join(reasons)


def _build_entry(record: RequestRecord, tasks: TaskRegistry, time: datetime, reason: str, message: str) -> Entry:
    request, result, contract = record.request, record.result, record.request.contract
    return Entry(
        time=time,
        request_id=request.caller.request_id,
        tenant=request.caller.tenant,
        reason=reason,
        message=message,
        task=request.task,
        model=record.model,
        input=_get_original_input(request),
        prompt=request.prompt.render_messages(),
        source=request.input_text,
        json_schema=contract.schema if contract else None,
        grammar=contract.gbnf if contract and not request.is_json else None,
        settings=_get_request_settings(request, tasks),
        stop=request.stop,
        attempts=tuple(_build_stored_attempt(attempt, request) for attempt in record.attempts),
        value=result.text if result else None,
        confidence=result.confidence if result else None,
        interventions=result.interventions if result else (),
    )


def _get_request_settings(request: Request, tasks: TaskRegistry) -> dict[str, Any]:
    """Return the settings not inherited from the task, so that a replay uses the task's current settings."""
    explicit = request.settings.with_defaults(Settings()).model_dump(exclude_unset=True)
    inherited = tasks[request.task].config.model_dump(exclude_unset=True) if request.task else {}
    return {name: value for name, value in explicit.items() if inherited.get(name) != value}


def _build_stored_attempt(attempt: errors.Attempt, request: Request) -> StoredAttempt:
    from serving.decoding.values.repair import repair_json  # most servers never need it

    cleaned = repair_json(attempt.text) if request.is_json else None
    return StoredAttempt(
        model=attempt.model,
        backend=attempt.backend,
        raw=attempt.text,
        cleaned=None if cleaned == attempt.text else cleaned,
        problems=attempt.problems,
    )


def _get_original_input(request: Request) -> Input | tuple[Message, ...]:
    """Return the input without the server's instructions, so that a replay or an evaluation can use a newer prompt."""
    if request.input is not None:
        return request.input
    # A tool call cannot be reproduced without the tool descriptions.
    turns = request.prompt.render_messages() if request.tool_mode else request.prompt.turns
    return request.input_text if turns == (Message("user", request.input_text),) else turns
