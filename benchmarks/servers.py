"""Start and stop the servers under benchmark, each with the same model and settings."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx2
import psutil

from benchmarks.pass_timer import ForwardPass, get_timed_command, read_passes
from serving.backends.vllm.launcher import build_vllm_environment

MODEL = "bench"
_START_TIMEOUT_SECONDS = 600
_STOP_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class ServerSettings:
    gguf: Path
    threads: int
    context: int
    clients: int


@dataclass
class Server:
    url: str
    peak_bytes: int = 0  # peak resident memory, set when the server stops
    passes: list[ForwardPass] = field(default_factory=list)  # set when the server stops; strictserve only


class ServerFailed(Exception):
    """A server failed to start, or exited during the benchmark."""


def run_cpu_server(settings: ServerSettings, *, drafts: bool = True) -> AbstractContextManager[Server]:
    backend = {"kind": "llamacpp", "context": settings.context, "threads": settings.threads, "drafts": drafts}
    return run_strictserve(str(settings.gguf), backend)


@contextmanager
def run_strictserve(source: str, backend: Mapping[str, object]) -> Iterator[Server]:
    config = {"version": 1, "default": MODEL, "models": {MODEL: {"source": source, "backends": [backend]}}}
    with tempfile.TemporaryDirectory() as directory:
        path, passes = Path(directory, "models.yaml"), Path(directory, "passes.json")
        path.write_text(json.dumps(config))
        with _run_server([*get_timed_command(passes), "serve", "--config", str(path)], "/readyz") as server:
            yield server
        server.passes = read_passes(passes)


def run_stock_vllm(command: Sequence[str], source: str, options: Sequence[str]) -> AbstractContextManager[Server]:
    return _run_server([*command, source, f"--served-model-name={MODEL}", *options], "/health")


@dataclass(frozen=True)
class BaselineServer:
    """llama-server or a fork of it, with its fastest CPU options."""

    name: str
    program: Path
    options: str
    drafts: str

    @classmethod
    def from_program(cls, program: Path) -> Self:
        usage = subprocess.run([program, "--help"], capture_output=True, text=True)
        if "--run-time-repack" in usage.stdout + usage.stderr:
            return cls("ik_llama.cpp", program, "-rtr --jinja", "--spec-type ngram-mod:n_max=7,n_min=2,ngram_size_n=8")
        # The default draft lengths (48 to 64 tokens after a match of 24) suit a GPU. These were the fastest settings
        # tried on a CPU: seven draft tokens plus the sampled token make a batch of eight, which is an efficient size.
        drafts = "--spec-type ngram-mod --spec-ngram-mod-n-match 8 --spec-ngram-mod-n-min 7 --spec-ngram-mod-n-max 7"
        return cls("llama-server", program, "--no-ui --kv-unified", drafts)

    def start_server(
        self, settings: ServerSettings, *, drafts: bool = False, ram_cache: bool = True
    ) -> AbstractContextManager[Server]:
        """Start the server with one slot per client. The slots share the context, as in strictserve."""
        command = [str(self.program), "--model", str(settings.gguf.absolute()), "--alias", MODEL, "--flash-attn", "on"]
        command += ["--threads", str(settings.threads), "--threads-batch", str(settings.threads)]
        command += ["--ctx-size", str(settings.context), "--parallel", str(settings.clients), *self.options.split()]
        command += (self.drafts.split() if drafts else []) + ([] if ram_cache else ["--cache-ram", "0"])
        return _run_server(command, "/health", cwd=tempfile.gettempdir())  # ik_llama.cpp logs to its cwd


@contextmanager
def _run_server(command: list[str], ready_path: str, cwd: str | None = None) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen([*command, *address], stdout=log, stderr=log, env=_build_environment(), cwd=cwd)
        try:
            if ready := _wait_until_ready(process, server.url + ready_path):
                yield server
        finally:
            exited = process.poll() is not None
            if not exited:
                server.peak_bytes = _stop_process(process)
        if exited or not ready:
            log.seek(0)
            raise ServerFailed(f"{command[0]} {'exited' if ready else 'failed to start'}:\n{log.read()[-2000:]}")


def _build_environment() -> dict[str, str]:
    """Copy `os.environ` without the user's server settings, which would skew results or require an API key."""
    excluded_prefixes = ("STRICTSERVE_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return build_vllm_environment(inherited)


def _wait_until_ready(process: subprocess.Popen[bytes], url: str) -> bool:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    with httpx2.Client(trust_env=False) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if client.get(url).is_success:
                    return True
            time.sleep(0.1)
    return False


def _stop_process(process: subprocess.Popen[bytes]) -> int:
    """Terminate `process`, and return its peak resident bytes from `wait4` plus its children's resident bytes."""
    children_bytes = sum(child.memory_info().rss for child in psutil.Process(process.pid).children(recursive=True))
    process.terminate()
    kill_timer = threading.Timer(_STOP_TIMEOUT_SECONDS, process.kill)
    kill_timer.start()
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        kill_timer.cancel()
    process.returncode = os.waitstatus_to_exitcode(status)
    return children_bytes + usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
