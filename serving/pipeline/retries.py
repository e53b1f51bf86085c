"""The validation retry loop, shared by the pipeline and by clients that run their own validators."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TypeVar

from serving.errors import Attempt, ContextLengthExceeded, ServingError, ValidationFailed, ValueConflict

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class AttemptFailure:
    """The last event of an attempt that produced no valid value."""

    attempt: Attempt
    error: ServingError | None = None  # raised instead of `ValidationFailed`, if set
    is_final: bool = False  # the failure is not retryable
    is_repetition_loop: bool = False


async def retry_until_valid(
    attempt: Callable[[int, Sequence[AttemptFailure]], AsyncGenerator[T | AttemptFailure, None]],
    max_attempts: int,
    previous_failures: Sequence[AttemptFailure] = (),
) -> AsyncGenerator[T, None]:
    """Yield the events of `attempt(attempt_index, failures)` for each attempt until one succeeds."""
    failures = list(previous_failures)
    error: ServingError | None = None
    for attempt_index in range(len(failures), max_attempts):
        failure = None
        try:
            async with aclosing(attempt(attempt_index, failures)) as events:
                async for event in events:
                    if isinstance(event, AttemptFailure):
                        failure = event
                    else:
                        yield event
        except ContextLengthExceeded:
            if not failures:
                raise
            continue  # the retry feedback overflowed the context, not the user's input
        if failure is None:
            return
        failures.append(failure)
        error = failure.error or (error if isinstance(error, ValueConflict) else None)
        if failure.is_final:
            break
    attempt_count, problems = len(failures), "; ".join(failures[-1].attempt.problems)
    message = f"no valid value after {attempt_count} attempt{'s' * (attempt_count > 1)}: {problems}"
    raise error or ValidationFailed(message, attempts=[failure.attempt for failure in failures])
