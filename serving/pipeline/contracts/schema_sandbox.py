"""Enforces CPU and memory limits on schema compilation. A schema of a few kilobytes can require gigabytes."""

import re
import threading
import time
from typing import Any

from pydantic_core import to_json

import grammars
from grammars import Contract
from grammars.schema import specs
from serving.config import Limits
from serving.errors import BackendUnavailable, TooLarge, UnsupportedSchema
from serving.pipeline.contracts.schema_cache import Compiler, SchemaCache
from serving.worker_process import WorkerExited, WorkerProcess

_IDLE_TIMEOUT_SECONDS = 10  # for workers other than the most recently used

# A small schema with only these keywords and short numbers cannot expand combinatorially, so it skips the sandbox.
_MAX_UNCHECKED_BYTES = 4096
_STRUCTURAL_KEYWORDS = {"type", "properties", "required", "items"}
_CHEAP_KEYWORDS = _STRUCTURAL_KEYWORDS | {"enum", "const", "format", "minimum", "maximum", specs.VERBATIM}
_EXPENSIVE_KEYWORDS = "|".join(map(re.escape, sorted(specs.ANY_CONSTRAINT - _CHEAP_KEYWORDS)))
_EXPENSIVE_PATTERN = re.compile(
    rf'(?!"additionalProperties":(?:false|true))"(?:{_EXPENSIVE_KEYWORDS})":|"(?:min|max)imum":(?![-.\d]{{1,8}}[,}}])'.encode()
)


class SandboxedSchemaCache(SchemaCache):
    """Compiles a new schema only after a worker process has compiled it within the limits."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.schema_bytes)
        self._limits = limits
        self._workers = _CompileWorkerPool(limits)

    async def bind_input(self, contract: Contract, input_text: str) -> Contract:
        """Limit the size of `input_text`. The cost is proportional to it, so no sandbox is needed."""
        if (size_bytes := len(input_text.encode())) > (max_bytes := self._limits.verbatim_bytes):
            message = f"the input is {size_bytes} bytes, and limits.verbatim_bytes is {max_bytes} for x-verbatim"
            raise TooLarge(message, param="input")
        return await super().bind_input(contract, input_text)

    def close(self) -> None:
        super().close()
        self._workers.close()

    def _build_contract(self, definition: Any, param: str, compiler: Compiler) -> Contract:
        text = to_json(definition)
        if compiler is not grammars.json_schema or len(text) > _MAX_UNCHECKED_BYTES or _EXPENSIVE_PATTERN.search(text):
            self._workers.check_limits(compiler, definition, param)
        return super()._build_contract(definition, param, compiler)


class _CompileWorkerPool:
    """A pool of `compile_worker` processes that grows to the number of concurrent callers."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._idle_workers: list[tuple[WorkerProcess, float]] = []  # with the time of last use
        self._lock = threading.Lock()
        self._closed = False

    def check_limits(self, compiler: Compiler, definition: Any, param: str) -> None:
        # Retry once, since an idle worker may have been killed.
        status = self._compile_in_worker(compiler, definition) or self._compile_in_worker(compiler, definition)
        if not status:
            raise BackendUnavailable(f"the schema compilation worker exited twice while compiling {param}")
        if status != "ok":
            limit = f"limits.{status}, which is {getattr(self._limits, status):g}"
            hint = "simplify its patterns, ranges and references"
            raise UnsupportedSchema(f"{param} cannot be compiled within {limit}: {hint}", param=param)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._stop_idle_workers(time.monotonic())

    def _compile_in_worker(self, compiler: Compiler, definition: Any) -> str:
        """Return the worker's status, or an empty string if it has exited."""
        with self._lock:
            worker = self._idle_workers.pop()[0] if self._idle_workers else self._start_worker()
        try:
            status: str = worker.call_handler(compiler, definition)
        except WorkerExited:
            status = ""
        with self._lock:
            self._stop_idle_workers(time.monotonic() - _IDLE_TIMEOUT_SECONDS)
            if status:
                self._idle_workers.append((worker, time.monotonic()))
            if self._closed:
                self._stop_idle_workers(time.monotonic())
        return status

    def _stop_idle_workers(self, idle_since: float) -> None:
        while self._idle_workers and self._idle_workers[0][1] <= idle_since:
            self._idle_workers.pop(0)[0].communicate()

    def _start_worker(self) -> WorkerProcess:
        limits = map(str, (self._limits.compile_seconds, self._limits.compile_megabytes))
        # A new session shields the worker from Ctrl-C while requests drain. It exits when its stdin closes.
        return WorkerProcess("serving.pipeline.contracts.compile_worker", *limits, start_new_session=True)
