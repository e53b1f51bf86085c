"""A backend for one vLLM server, ready only after a probe has verified that it enforces grammars."""

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from serving.backends.connection import Connection
from serving.backends.protocol import Health
from serving.backends.vllm.guarded_stream import generate_with_guard
from serving.backends.vllm.probe import probe_server
from serving.backends.vllm.request_builder import VllmRequestBuilder, build_suffix_gbnf
from serving.backoff import retry_with_backoff
from serving.config.remote import VllmConfig
from serving.errors import BackendUnavailable, Overloaded, ServingError
from serving.types.generation import BackendRequest, Delta, FinishEvent

_QUEUE_DEPTH_METRIC = re.compile(rb"\nvllm:num_requests_waiting(?:\{.*\})? ([\d.]+)")
_START_TIME_METRIC = re.compile(rb"\nprocess_start_time_seconds (\S+)")
_START_TIMEOUT_SECONDS = 30


class VllmBackend:
    def __init__(self, name: str, source: str, config: VllmConfig, address: str | Path) -> None:
        self.name = name
        self._model = config.model or config.source or source
        self._queue_limit = config.queue
        self._connection = Connection(name, config, address)
        self._queue_depth = 0
        self._probed_start_times = deque[bytes](maxlen=256)  # a new process start time indicates a restart
        self._builder: VllmRequestBuilder | None = None  # set by a successful probe
        self._unready_reason = ""
        self._probe_task: asyncio.Task[None] | None = None
        self._probe_finished = asyncio.Event()

    async def start(self) -> None:
        """Wait for the first probe result. An unreachable server is not an error, since it may start later."""
        with suppress(TimeoutError, ServingError):
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await self.get_health()
                await self._probe_finished.wait()

    @property
    def is_reachable(self) -> bool:
        return self._probe_task is not None

    async def get_health(self) -> Health:
        try:
            await self._connection.request_bytes("/health")
        except ServingError as error:
            self._reset_probe()
            return Health(ready=False, detail=str(error))
        metrics = b""
        with suppress(ServingError):  # /metrics may be disabled or forbidden
            metrics = await self._connection.request_bytes("/metrics")
        self._queue_depth = sum(int(float(depth)) for depth in _QUEUE_DEPTH_METRIC.findall(metrics))
        start_time = b"".join(_START_TIME_METRIC.findall(metrics))
        if self._probe_task is None or (self._probe_task.done() and start_time not in self._probed_start_times):
            # A new start time without an outage is probably another replica behind a load balancer, so stay ready.
            self._probed_start_times.append(start_time)
            self._unready_reason = "probing grammar enforcement"
            self._probe_finished.clear()
            probe = retry_with_backoff(self._run_probe, lambda error: isinstance(error, ServingError), 1)
            self._probe_task = asyncio.create_task(probe)
        return Health(self._builder is not None, self._queue_depth, "" if self._builder else self._unready_reason)

    async def generate(self, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        if self._queue_depth >= self._queue_limit:
            raise Overloaded(f"backend {self.name} has reached its `queue` limit of {self._queue_limit} requests")
        is_json = request.contract is not None and request.contract.schema is not None
        stream_output = self._stream_output
        events = generate_with_guard(stream_output, request, self.name) if is_json else stream_output(request)
        # Hold the slot across resumed requests, so that a started generation is never rejected.
        with self._connection.acquire_slot():
            async with aclosing(events):
                async for event in events:
                    yield event

    async def _stream_output(self, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        grammar = await build_suffix_gbnf(request.contract, request.prefix) if request.contract else None
        if self._builder is None:
            raise BackendUnavailable(f"backend {self.name} has not passed the grammar enforcement probe")
        path, body = await self._builder.build_request(request, grammar)
        async with aclosing(self._connection.stream_completion(path, body, constrained=True, has_slot=True)) as events:
            async for event in events:
                yield event

    async def aclose(self) -> None:
        self._reset_probe()
        await self._connection.aclose()

    def _reset_probe(self) -> None:
        """Discard the probe result: the next response may come from a process with another version or options."""
        if self._probe_task:
            self._probe_task.cancel()
        self._builder = self._probe_task = None
        self._probe_finished.set()

    async def _run_probe(self) -> None:
        try:
            self._builder = await probe_server(self._connection, self._model)
        except ServingError as error:
            self._builder, self._unready_reason = None, str(error)
            raise
        finally:
            self._probe_finished.set()
