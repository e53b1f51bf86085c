"""Concurrent map that preserves input order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LOOKAHEAD_FACTOR = 32  # pending items are limited to this multiple of `max_concurrency`


async def map_ordered(
    function: Callable[[T], Coroutine[Any, Any, R]],
    items: Iterable[T],
    max_concurrency: int,
    max_lookahead: int = _LOOKAHEAD_FACTOR,
) -> AsyncGenerator[tuple[T, R], None]:
    """Yield `(item, result)` in input order, running at most `max_concurrency` calls. Closing early cancels them."""
    semaphore = asyncio.Semaphore(max_concurrency)
    pending: deque[tuple[T, asyncio.Task[R]]] = deque()
    try:
        for item in items:
            await semaphore.acquire()
            task = asyncio.create_task(function(item))
            task.add_done_callback(lambda _: semaphore.release())
            pending.append((item, task))
            while pending and (pending[0][1].done() or len(pending) > max_concurrency * max_lookahead):
                oldest_item, task = pending.popleft()
                yield oldest_item, await task
        while pending:
            oldest_item, task = pending.popleft()
            yield oldest_item, await task
    finally:
        for _, task in pending:
            task.cancel()
        await asyncio.gather(*(task for _, task in pending), return_exceptions=True)
