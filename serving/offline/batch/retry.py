"""Retry a batch row with backoff while the backend is unavailable or overloaded."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from serving import errors
from serving.backoff import retry_on_overload
from serving.errors import ServingError

T = TypeVar("T")
R = TypeVar("R")

_RETRY_DELAYS_SECONDS = (1.0, 2.0, 4.0, 8.0, 15.0)  # 30 seconds in total, enough for a server restart

_FATAL_ERRORS = (errors.UnsupportedSchema, errors.NotFound, errors.Unauthorized, errors.Forbidden, errors.ConfigError)
_INPUT_ERRORS = (
    errors.InvalidRequest,
    errors.TooLarge,
    errors.OutputLimit,
    errors.ValidationFailed,
    errors.ValueConflict,
    errors.DeadlineExceeded,
)


class OutageRetrier(Generic[T, R]):
    """Returns input-specific errors, and raises errors that would affect every input.

    An outage must abort the run, which is resumable, instead of marking all remaining rows as failed.
    """

    def __init__(self, operation: Callable[[T], Awaitable[R]]) -> None:
        self._operation = operation
        self._last_successful_input: T | None = None

    async def run_with_retries(self, input: T) -> R | ServingError:
        for delay in _RETRY_DELAYS_SECONDS:
            if not _is_outage(outcome := await self._run_attempt(input)):
                return outcome
            await asyncio.sleep(delay)
        # Probe with a known-good input, so that an input that always crashes the backend cannot block the run.
        probe_input = self._last_successful_input
        is_healthy = probe_input is not None and not _is_outage(await self._run_attempt(probe_input))
        outcome = await self._run_attempt(input)
        if isinstance(outcome, ServingError) and _is_outage(outcome) and not is_healthy:
            raise outcome
        return outcome

    async def _run_attempt(self, input: T) -> R | ServingError:
        try:
            result = await retry_on_overload(lambda: self._operation(input), max_retries=sys.maxsize)
        except _FATAL_ERRORS:
            raise
        except ServingError as error:
            return error
        self._last_successful_input = input
        return result


def _is_outage(outcome: object) -> bool:
    return isinstance(outcome, ServingError) and not isinstance(outcome, _INPUT_ERRORS)
