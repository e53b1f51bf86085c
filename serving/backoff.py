"""Retries with exponential backoff."""

import asyncio
import random
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

from serving.errors import Overloaded

T = TypeVar("T")


def compute_backoff(initial_delay_seconds: float, retry_count: int, max_delay_seconds: float = 30) -> float:
    """Return an exponential backoff delay, with jitter to desynchronize routers after a shared failure."""
    delay = min(initial_delay_seconds * 2.0 ** min(retry_count, 16), max(initial_delay_seconds, max_delay_seconds))
    return delay * random.uniform(0.5, 1)


async def retry_with_backoff(
    operation: Callable[[], Awaitable[T]],
    is_retryable: Callable[[Exception], bool],
    initial_delay_seconds: float,
    max_delay_seconds: float = 30,
    max_retries: int = sys.maxsize,
    deadline: float | None = None,
) -> T:
    """Retry `operation` on retryable errors. Raise `TimeoutError` if a delay reaches `deadline` (event loop time)."""
    for retry_count in range(max_retries):
        try:
            return await operation()
        except Exception as error:
            if not is_retryable(error):
                raise
        async with asyncio.timeout_at(deadline):
            await asyncio.sleep(compute_backoff(initial_delay_seconds, retry_count, max_delay_seconds))
    return await operation()


async def retry_on_overload(
    operation: Callable[[], Awaitable[T]],
    max_retries: int,
    initial_delay_seconds: float = 0.05,
    max_delay_seconds: float = 30,
) -> T:
    return await retry_with_backoff(
        operation, lambda error: isinstance(error, Overloaded), initial_delay_seconds, max_delay_seconds, max_retries
    )
