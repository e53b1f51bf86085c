"""The server log on stderr: JSON Lines, or plain text if stderr is a terminal."""

import logging
import os
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from serving.errors import BackendUnavailable
from serving.observability.background_writer import BackgroundWriter
from serving.pipeline.request import RequestRecord

logger = logging.getLogger("serving.requests")

_MAX_QUEUED_BYTES = 8 * 2**20
_CLOSE_TIMEOUT_SECONDS = 2
_STDERR_FD = 2
_UNQUOTED_VALUE = re.compile(r"[\w./{}-]+")


def log_generation(record: RequestRecord, outcome: str) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    request, usage, result = record.request, record.usage, record.result
    fields = {
        "request_id": request.caller.request_id,
        "outcome": outcome,
        "model": record.model or None,
        "backend": record.backend or None,
        "task": request.task,
        "tenant": request.caller.tenant or None,
        "seconds": round(record.seconds, 4),
        "first_output_seconds": record.first_output_seconds and round(record.first_output_seconds, 4),
        "attempts": len(record.attempts),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "completion_tokens": usage.completion_tokens,
        # Only the kinds: a pointer may contain a model-generated key.
        "interventions": [item.kind for item in result.interventions] if result and result.interventions else None,
        "needs_review": result.needs_review if result else None,
    }
    _log_fields("generation", {name: value for name, value in fields.items() if value is not None})


def log_http_error(request_id: str, method: str, route: str, status: int) -> None:
    if logger.isEnabledFor(logging.INFO):
        _log_fields("http_error", {"request_id": request_id, "method": method, "route": route, "status": status})


def _log_fields(message: str, fields: dict[str, Any]) -> None:
    """Log at INFO level, skipping the stack inspection that `logger.info` does to find the caller's line number."""
    logger.handle(logger.makeRecord(logger.name, logging.INFO, "", 0, message, (), None, extra={"fields": fields}))


@contextmanager
def log_to_stderr(level: str) -> Iterator[None]:
    """Log to stderr within the context. `level` applies to the `serving` loggers; libraries log from WARNING up."""
    handler, package_logger = _NonBlockingHandler(plain=os.isatty(_STDERR_FD)), logging.getLogger("serving")
    package_logger.setLevel(level.upper())
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        package_logger.setLevel(logging.NOTSET)
        handler.spool.close(_CLOSE_TIMEOUT_SECONDS)


class _NonBlockingHandler(logging.Handler):
    """Writes from a background thread. If stderr blocks, log lines are dropped and requests are not delayed."""

    def __init__(self, *, plain: bool) -> None:
        super().__init__()
        self.spool = BackgroundWriter("log", self._write_lines, _MAX_QUEUED_BYTES)
        self._render = _format_as_text if plain else to_json
        self._reported_drops = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._render(_get_record_fields(record)) + b"\n"
        except Exception:
            self.handleError(record)
        else:
            self.spool.put(line, len(line))

    def _write_lines(self, lines: Sequence[bytes]) -> bool:
        # Not `sys.stderr`: a thread blocked on a full pipe would hold its lock, and the process would hang at exit.
        data = b"".join(lines)
        with suppress(OSError):
            while data:
                data = data[os.write(_STDERR_FD, data) :]
        if drop_count := self.spool.dropped_count - self._reported_drops:
            self._reported_drops += drop_count
            logger.warning("%d log lines were dropped: standard error is not being read quickly enough", drop_count)
        return True


def _get_record_fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {
        "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "message": _redact_message(record),
        **getattr(record, "fields", {}),
    }
    if record.exc_info and record.exc_info[1]:
        fields["traceback"] = "".join(_format_traceback(record.exc_info[1]))
    return fields


def _redact_message(record: logging.LogRecord) -> str:
    message = record.getMessage()
    for argument in record.args or ():
        if isinstance(argument, BackendUnavailable):  # the backend's text, after the colon, may quote the prompt
            message = message.replace(str(argument), str(argument).partition(": ")[0])
    # After their first line, asyncio's messages quote task results and exceptions.
    return message.partition("\n")[0] if record.name == "asyncio" else message


def _format_traceback(error: BaseException) -> Iterator[str]:
    """Yield the frames and types of `error` and its causes. Messages are omitted, since they may quote a prompt."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        cause = cause.exceptions[0] if isinstance(cause, BaseExceptionGroup) else cause.__cause__ or cause.__context__
    for exception in reversed(seen):
        yield from traceback.format_tb(exception.__traceback__)
        yield type(exception).__name__ + (f": {exception.strerror}\n" if isinstance(exception, OSError) else "\n")


def _format_as_text(fields: dict[str, Any]) -> bytes:
    time, level, _, message = (fields.pop(name) for name in ("time", "level", "logger", "message"))
    trace = fields.pop("traceback", "")
    details = (
        f"{name}={value if _UNQUOTED_VALUE.fullmatch(str(value)) else to_json(value).decode()}"
        for name, value in fields.items()
    )
    line = " ".join([time[11:19], level, message if message.isprintable() else repr(message), *details])
    return f"{line}\n{trace}".rstrip().encode()
