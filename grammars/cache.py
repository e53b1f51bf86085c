"""Caches for compiled contracts and for intermediate results that schemas share."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from typing import Any, Generic, ParamSpec, TypeVar

Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_MAX_ENTRIES = 256
_BYTES_PER_SECOND = 300 * 2**20  # slightly above the measured allocation rate of the validator's regex compiler

current_owner = ContextVar("owner", default="")
"""The tenant whose schema is being compiled. It is part of each cache key, to prevent a timing side channel."""


class LruCache(Generic[Value]):
    """A thread-safe LRU cache, bounded by `max_bytes` because a 1 KB schema can compile to 30 KB or to 100 MB.

    The most recent entry is never evicted, whatever its size.
    """

    def __init__(self, max_bytes: int = 256 * 2**20) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: Value, size_bytes: int) -> None:
        with self._lock:
            if key in self._entries:
                return
            self._entries[key] = value, size_bytes
            self._bytes += size_bytes
            while len(self._entries) > (_MAX_ENTRIES if self._bytes <= self._max_bytes else 1):
                _, (_, evicted_bytes) = self._entries.popitem(last=False)
                self._bytes -= evicted_bytes


def build_with_size_estimate(build: Callable[[], Value]) -> tuple[Value, int]:
    """Return `(build(), size_bytes)`. Native code does not report its allocations, so estimate them from CPU time."""
    start_time = time.thread_time()
    return build(), int((time.thread_time() - start_time) * _BYTES_PER_SECOND)


@contextmanager
def use_owner(name: str) -> Iterator[None]:
    token = current_owner.set(name)
    try:
        yield
    finally:
        current_owner.reset(token)


def cache_per_owner(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Memoize `function` per `current_owner`, so that cache hits are not a timing side channel between tenants."""
    cached: Callable[..., Any] = lru_cache(1024)(lambda _, /, *args, **kwargs: function(*args, **kwargs))
    return wraps(function)(lambda *args, **kwargs: cached(current_owner.get(), *args, **kwargs))
