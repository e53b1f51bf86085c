"""Download failures, through the real command and the real hub client."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import gguf
import pytest

from serving.config.llamacpp import LlamaCppConfig
from serving.errors import ConfigError
from serving.models import prepare_model
from tests.models.hub import REPOSITORY

PULL = ["pull", REPOSITORY]
EXTRACT = ["extract", "--model", REPOSITORY, "--task", "product", "A mug"]
SERVE = ["serve", "--model", REPOSITORY, "--port", "0"]


@contextmanager
def start_stalled_download(hub, args):
    """Yield the command's process, stalled in the weight download. Like a shell job, it is a process group leader."""
    hub.stalls = True
    command, environment = [sys.executable, "-m", "serving", *args], os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, process_group=0) as process:
        try:
            assert hub.stalled.wait(60)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            hub.stalls = False


def read_stderr(process):
    """Read stderr to EOF, which comes only after all of the command's processes have exited."""
    return process.communicate(timeout=20)[1].lower()


def can_recover_download(tmp_path):
    path = prepare_model(REPOSITORY, LlamaCppConfig().quantization)
    temporary_files = [*tmp_path.rglob("*.incomplete"), *tmp_path.rglob("*.partial-*")]
    return len(gguf.GGUFReader(path).tensors) == 11 and not temporary_files


@pytest.mark.parametrize("args", [PULL, EXTRACT, SERVE], ids=lambda args: args[0])
def test_sigint_stops_download(hub, args):
    with start_stalled_download(hub, args) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert "traceback" not in read_stderr(process)


def test_sigterm_stops_server_during_download(hub):
    with start_stalled_download(hub, SERVE) as process:
        process.terminate()
        assert "traceback" not in read_stderr(process)
        assert process.returncode == 0


def test_download_recovers_after_sigkill_and_removes_partial_files(hub, tmp_path):
    with start_stalled_download(hub, PULL) as process:
        process.kill()
        assert "traceback" not in read_stderr(process)
    assert list(tmp_path.rglob("*.incomplete"))
    assert can_recover_download(tmp_path)


def test_download_recovers_after_disk_full_error(hub, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    result = subprocess.run(
        [sys.executable, "-m", "serving", *PULL], preexec_fn=limit_file_size, capture_output=True, text=True
    )
    assert "model.safetensors" in hub.downloaded
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith(f"error: the disk is too full to prepare {REPOSITORY}")
    assert can_recover_download(tmp_path)


@pytest.mark.parametrize(
    ("error_response", "hint"),
    [
        ((401, {"X-Error-Message": "Invalid username or password."}), "check the name"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "HF_TOKEN.*renew"),
        ((403, {"X-Error-Code": "GatedRepo"}), "accept its licence"),
    ],
)
def test_hub_error_maps_to_specific_hint(hub, error_response, hint):
    hub.error_response = error_response
    with pytest.raises(ConfigError, match=hint):
        prepare_model(REPOSITORY, "q4_0")


def test_cached_safetensors_are_requantized_offline(hub, monkeypatch):
    prepare_model(REPOSITORY, "q4_0")
    assert all(REPOSITORY in path for path in hub.paths)  # no telemetry request
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert prepare_model(REPOSITORY, "q8_0").name == "tiny-q8_0.gguf"
    with pytest.raises(ConfigError, match=r"^cannot download lab/other: check the network[^\n]*$"):
        prepare_model("lab/other", "q4_0")
