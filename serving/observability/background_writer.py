"""Non-blocking writes: items are buffered in memory, and a thread writes them in batches."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")

_BATCH_DELAY_SECONDS = 0.05  # waking the thread per item would cost the event loop more than the write
_RETRY_DELAY_SECONDS = 1.0
_MAX_BATCH_ITEMS = 256


class BackgroundWriter(Generic[Item]):
    """Writes batches on a thread, and retries those for which `write` returns False. Drops items beyond `capacity`."""

    def __init__(self, name: str, write: Callable[[Sequence[Item]], bool], capacity: int) -> None:
        self.dropped_count = 0
        self._write = write
        self._free_capacity = capacity
        self._items: deque[tuple[Item, int]] = deque()
        self._condition = threading.Condition()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write_batches, name=name, daemon=True)
        self._thread.start()

    @property
    def pending_count(self) -> int:
        return len(self._items)

    def put(self, item: Item, size: int) -> None:
        with self._condition:
            if size > self._free_capacity:
                self.dropped_count += 1
                return
            self._free_capacity -= size
            self._items.append((item, size))
            self._condition.notify()

    def close(self, timeout_seconds: float) -> None:
        """Flush the pending items, waiting at most `timeout_seconds`."""
        with self._condition:
            self._closing.set()
            self._condition.notify()
        self._thread.join(timeout_seconds)

    def _write_batches(self) -> None:
        while batch := self._wait_for_batch():
            is_last_attempt = self._closing.is_set()
            if self._write(batch):
                with self._condition:
                    self._free_capacity += sum(self._items.popleft()[1] for _ in batch)
            elif is_last_attempt:
                return
            else:
                self._closing.wait(_RETRY_DELAY_SECONDS)
            del batch  # otherwise the idle thread would keep the items alive

    def _wait_for_batch(self) -> list[Item]:
        with self._condition:
            self._condition.wait_for(lambda: self._items or self._closing.is_set())
        if len(self._items) < _MAX_BATCH_ITEMS:
            self._closing.wait(_BATCH_DELAY_SECONDS)
        with self._condition:
            return [item for (item, _), _ in zip(self._items, range(_MAX_BATCH_ITEMS), strict=False)]
