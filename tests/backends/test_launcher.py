"""Process supervision, with a fake vLLM that starts quickly. The contract suite launches the real one."""

import asyncio
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from benchmarks.fake_vllm import MODEL, OUTPUT_TEXT
from serving.backends.vllm.launcher import ManagedVllmBackend, _build_arguments
from serving.config.remote import VllmConfig
from serving.errors import ConfigError
from tests.outcome import collect_events
from tests.router.support import make_request, wait_until

pytestmark = pytest.mark.anyio

# Like vLLM, the command has a worker process that would outlive it.
COMMAND = ("sh", "-c", '(trap "" TERM; exec sleep 600) & exec "$0" -m benchmarks.fake_vllm "$@"', sys.executable)


def find_processes(pid=None):
    """Return the server process, and the watchdog with all its descendants."""
    (watchdog,) = [
        child for child in psutil.Process(pid).children() if "process_watchdog.py" in " ".join(child.cmdline())
    ]
    return watchdog.children()[0], [watchdog, *watchdog.children(recursive=True)]


def wait_for_exit(processes):
    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(has_exited, processes)))


@pytest.fixture
async def managed_backend(monkeypatch):
    monkeypatch.setenv("STRICTSERVE_API_KEY", "ours")
    monkeypatch.setenv("VLLM_API_KEY", "for some other vLLM")
    config = VllmConfig(
        command=COMMAND, tensor_parallel=4, pipeline_parallel=2, context=2048, args=("--seed=1",), stall_seconds=1
    )
    backend = ManagedVllmBackend("vllm", MODEL, config)
    await backend.start()
    yield backend
    await backend.aclose()


def test_max_model_len_defaults_to_auto():
    assert "--max-model-len=auto" in _build_arguments(MODEL, VllmConfig(), Path("socket"))


async def test_launch_uses_private_socket_disables_telemetry_and_cleans_up(managed_backend):
    server, processes = find_processes()
    expected = {"--tensor-parallel-size=4", "--pipeline-parallel-size=2", "--max-model-len=2048"}
    assert expected | {'--structured-outputs-config={"backend": "xgrammar"}', "--seed=1"} <= set(server.cmdline())
    environment = server.environ()
    assert environment["VLLM_NO_USAGE_STATS"] == environment["DO_NOT_TRACK"] == "1"
    assert not environment.keys() & {"STRICTSERVE_API_KEY", "VLLM_API_KEY"}
    (socket,) = [Path(option[6:]) for option in server.cmdline() if option.startswith("--uds=")]
    assert socket.parent.stat().st_mode & 0o777 == 0o700
    assert not any("speculative" in option for option in server.cmdline())
    assert len(processes) == 3
    await managed_backend.aclose()
    await wait_for_exit(processes)
    assert not socket.parent.exists()


@pytest.mark.parametrize("fault", ["kill", "suspend"])
@pytest.mark.slow
async def test_server_is_restarted_after_crash_or_hang(managed_backend, fault):
    server, processes = find_processes()
    getattr(server, fault)()
    await wait_for_exit(processes)
    assert not (await managed_backend.get_health()).ready

    async def is_ready():
        return (await managed_backend.get_health()).ready

    await wait_until(is_ready)
    assert (await collect_events(managed_backend.generate(make_request()))).text == OUTPUT_TEXT


async def test_server_exits_when_parent_is_killed(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("killed")))  # the socket directory is not cleaned up
    program = f"""
import asyncio
from serving.backends.vllm.launcher import ManagedVllmBackend, VllmConfig
async def main():
    await ManagedVllmBackend("vllm", {MODEL!r}, VllmConfig(command={COMMAND!r})).start()
    print("ready", flush=True)
    await asyncio.sleep(600)
asyncio.run(main())
"""
    parent = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=subprocess.PIPE)
    try:
        assert await parent.stdout.readline() == b"ready\n"
        _, processes = find_processes(parent.pid)
    finally:
        parent.kill()
        await parent.wait()
    await wait_for_exit(processes)


async def test_failed_launch_raises_config_error():
    backend = ManagedVllmBackend("vllm", MODEL, VllmConfig(command=("false",)))
    with pytest.raises(ConfigError, match="exited during startup"):
        await backend.start()
    await backend.aclose()
