"""A vLLM subprocess that this server launches, and restarts when it exits or hangs."""

import asyncio
import json
import logging
import os
import shutil
import sys
from collections.abc import AsyncGenerator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from serving.backends.gpu import find_vllm_command
from serving.backends.protocol import Health
from serving.backends.vllm.backend import VllmBackend
from serving.backoff import compute_backoff
from serving.config.remote import VllmConfig
from serving.errors import ConfigError
from serving.types.generation import BackendRequest, Delta, FinishEvent

logger = logging.getLogger(__name__)

_WATCHDOG_SCRIPT = Path(__file__).with_name("process_watchdog.py")
NGRAM_SPECULATIVE_CONFIG = {
    "method": "ngram",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 3,
    "prompt_lookup_max": 5,
}
_POLL_SECONDS = 0.25


class ManagedVllmBackend:
    def __init__(self, name: str, source: str, config: VllmConfig) -> None:
        self.name = name
        program = config.command or find_vllm_command()
        if not program:
            raise ConfigError(f"{name} has no `url`, and launching vLLM requires an NVIDIA GPU and the gpu extra")
        if not shutil.which(program[0]):
            raise ConfigError(f"{name}: command: executable {program[0]} not found")
        # The directory has mode 0700. A TCP port would be open to all users: vLLM's key does not cover `/invocations`.
        self._socket_directory = TemporaryDirectory(prefix="strictserve-")
        self._socket = Path(self._socket_directory.name, "socket")
        self._command = [*program, *_build_arguments(config.source or source, config, self._socket)]
        self._environment = build_vllm_environment(os.environ)
        self._server = VllmBackend(name, source, config, self._socket)
        self._hang_timeout_seconds = 2 * config.stall_seconds
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Wait until vLLM is ready. Raise `ConfigError` if the first launch fails, since a restart would fail too."""
        first_ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._supervisor = asyncio.create_task(self._supervise_process(first_ready))
        await asyncio.shield(first_ready)

    async def get_health(self) -> Health:
        return await self._server.get_health()

    def generate(self, request: BackendRequest) -> AsyncGenerator[Delta | FinishEvent, None]:
        return self._server.generate(request)

    async def aclose(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            await asyncio.wait([self._supervisor])
        await self._server.aclose()
        self._socket_directory.cleanup()

    async def _supervise_process(self, first_ready: asyncio.Future[None]) -> None:
        failed_start_count = 0
        while True:
            was_ready = await self._run_process(first_ready)
            if not first_ready.done():
                first_ready.set_exception(ConfigError(f"backend {self.name} exited during startup: see the log above"))
                return
            failed_start_count = 0 if was_ready else failed_start_count + 1
            logger.warning("%s exited and will be restarted", self.name)
            await asyncio.sleep(compute_backoff(1, failed_start_count))

    async def _run_process(self, first_ready: asyncio.Future[None]) -> bool:
        """Run vLLM until it exits or hangs, and return whether it became ready."""
        self._socket.unlink(missing_ok=True)  # vLLM cannot bind to a stale socket file
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-I", str(_WATCHDOG_SCRIPT), *self._command],
            env=self._environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=2,  # our stdout may carry a result
            start_new_session=True,
        )
        assert process.stdin is not None
        try:
            # Loading has no timeout, since it includes the download.
            while process.returncode is None:
                await self._server.get_health()
                if self._server.is_reachable:
                    break
                await asyncio.sleep(_POLL_SECONDS)
            return await self._monitor_health(process, first_ready)
        finally:
            process.stdin.close()
            await process.wait()

    async def _monitor_health(self, process: asyncio.subprocess.Process, first_ready: asyncio.Future[None]) -> bool:
        was_ready, last_ready_time = False, monotonic()
        while process.returncode is None:
            health = await self._server.get_health()
            if health.ready:
                was_ready, last_ready_time = True, monotonic()
                if not first_ready.done():
                    first_ready.set_result(None)
            elif monotonic() - last_ready_time > self._hang_timeout_seconds:
                logger.warning("%s is being stopped: %s", self.name, health.detail)
                break
            await asyncio.sleep(8 * _POLL_SECONDS if health.ready else _POLL_SECONDS)
        return was_ready


def _build_arguments(source: str, config: VllmConfig, socket: Path) -> list[str]:
    options = {
        "--uds": socket,
        "--served-model-name": config.model or source,
        "--max-model-len": config.context or "auto",  # auto: the model's maximum, limited by GPU memory
        "--tensor-parallel-size": config.tensor_parallel,
        "--pipeline-parallel-size": config.pipeline_parallel,
        "--structured-outputs-config": json.dumps({"backend": "xgrammar"}),
        "--generation-config": "vllm",  # otherwise the repository's file could limit the output length
        "--speculative-config": json.dumps(NGRAM_SPECULATIVE_CONFIG) if config.drafts else None,
    }
    flags = ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    return [source, *(f"{option}={value}" for option, value in options.items() if value), *flags, *config.args]


def build_vllm_environment(parent_environment: Mapping[str, str]) -> dict[str, str]:
    # Bind the workers' sockets to loopback. A multi-node deployment must override these.
    defaults = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    # STRICTSERVE_API_KEY must not leak to vLLM, and VLLM_API_KEY would make it reject our requests.
    excluded = ("STRICTSERVE_API_KEY", "VLLM_API_KEY")
    inherited = {name: value for name, value in parent_environment.items() if name not in excluded}
    return defaults | inherited | {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
