"""The synchronous client. Calls run on a background event loop, so they also work inside a notebook's loop."""

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Coroutine, Generator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack, overload

from serving.client.session import DEFAULT_URL, GenerateOptions, InputOrPath, Session, unwrap_reply
from serving.config import load_config
from serving.errors import ServingError
from serving.types.reply import Partial, Reply

T = TypeVar("T")


class BlockingClient:
    """A synchronous wrapper of `Session`. It is thread-safe, and concurrent requests are batched together."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._finalizer = weakref.finalize(self, _close_session, session, os.getpid())

    @overload
    def generate(self, schema: type[T], input: InputOrPath, **options: Unpack[GenerateOptions]) -> T: ...
    @overload
    def generate(self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]) -> Any: ...
    def generate(self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]) -> Any:
        return unwrap_reply(self.reply(schema, input, **options))

    def reply(self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]) -> Reply[Any]:
        return _run_blocking(self._get_open_session().reply(schema, input, **options))

    def stream(
        self, schema: object, input: InputOrPath, **options: Unpack[GenerateOptions]
    ) -> Generator[Partial | Reply[Any], None, None]:
        updates = self._get_open_session().stream(schema, input, **options)
        lock = asyncio.Lock()  # after Ctrl-C, the cancelled step must finish before the generator can close

        async def await_with_lock(step: Awaitable[T]) -> T:
            async with lock:
                return await step

        try:
            while (update := _run_blocking(await_with_lock(anext(updates, None)))) is not None:
                yield update
        finally:
            _run_cleanup(await_with_lock(updates.aclose()))

    def batch(
        self, schema: object, inputs: Sequence[InputOrPath], **options: Unpack[GenerateOptions]
    ) -> list[Reply[Any] | ServingError]:
        return _run_blocking(self._get_open_session().batch(schema, inputs, **options))

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get_open_session(self) -> Session:
        if not self._finalizer.alive:
            raise RuntimeError("this client is closed")
        return self._session


class Client(BlockingClient):
    def __init__(self, url: str = DEFAULT_URL, *, api_key: str | None = None, timeout: float | None = None) -> None:
        from serving.client.remote import AsyncClient

        super().__init__(AsyncClient(url, api_key=api_key, timeout=timeout))


def load(model: str | Path | None = None, *, config: str | Path | None = None) -> BlockingClient:
    """Load a model in this process: a name from `models.yaml`, a hub repository or a path."""
    from serving.client.local import LocalSession
    from serving.pipeline.pipeline import Pipeline

    settings = load_config(config)
    pipeline = Pipeline(settings if model is None else settings.with_single_model(str(model)))
    client = BlockingClient(LocalSession(pipeline))
    try:
        _run_blocking(pipeline.start())
    except BaseException:
        client.close()
        raise
    return client


_LOOP_START_LOCK = threading.Lock()


@cache
def _get_background_loop(pid: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Return the event loop and thread of process `pid`. A thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="strictserve", daemon=True)
    thread.start()
    return loop, thread


def _run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    with _LOOP_START_LOCK:
        loop, _ = _get_background_loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C


def _run_cleanup(coroutine: Coroutine[Any, Any, None]) -> None:
    """Run `coroutine` and wait for it, except on the loop's own thread (during GC), where waiting would deadlock."""
    loop, thread = _get_background_loop(os.getpid())
    if sys.is_finalizing():  # the loop has stopped permanently
        coroutine.close()
    elif threading.current_thread() is thread:
        asyncio.run_coroutine_threadsafe(coroutine, loop)
    else:
        asyncio.run_coroutine_threadsafe(coroutine, loop).result()


def _close_session(session: Session, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        _run_cleanup(session.aclose())
