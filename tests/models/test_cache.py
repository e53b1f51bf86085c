import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import gguf
import pytest

from serving.errors import ConfigError
from serving.models import prepare_model


def start_prepare_process(source, after="", quantization="q4_0"):
    lines = ["import sys", "from serving.models import prepare_model", "print(prepare_model(*sys.argv[1:]))", after]
    command = [sys.executable, "-c", "\n".join(lines), str(source), quantization]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def list_entry_directories(cache):
    return [entry for entry in cache.iterdir() if entry.is_dir()]


def test_cache_hit_imports_no_network_or_conversion_modules(gguf):
    loaded = "print({'socket', 'huggingface_hub', 'numpy', 'gguf', 'llama_cpp', 'rich'} & set(sys.modules))"
    process = start_prepare_process("HuggingFaceTB/SmolLM2-135M-Instruct", after=loaded, quantization="q8_0")
    assert process.communicate() == (f"{gguf}\nset()\n", "")


def test_directory_is_reconverted_only_after_modification(model_directory, capfd):
    first = prepare_model(str(model_directory), "q4_0")
    capfd.readouterr()
    assert prepare_model(str(model_directory), "q4_0") == first
    assert capfd.readouterr().err == ""

    (model_directory / "model.safetensors").touch()
    assert prepare_model(str(model_directory), "q4_0") != first


def test_concurrent_processes_convert_once(model_directory):
    first, second = [
        process.communicate()
        for process in [start_prepare_process(model_directory), start_prepare_process(model_directory)]
    ]
    assert first[0] == second[0] != ""
    assert (first[1] + second[1]).count("Converting") == 1


@pytest.fixture
def inject_fault(tmp_path, monkeypatch):
    """Makes the converter process execute `statement` instead of writing its first tensor."""

    @contextmanager
    def inject_fault(statement):
        code = f"import errno, os, gguf\ndef write(*_): {statement}\ngguf.GGUFWriter.write_tensor_data = write"
        (tmp_path / "sitecustomize.py").write_text(code)
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
            yield

    return inject_fault


def test_conversion_recovers_after_sigkill(model_directory, cache, inject_fault):
    with inject_fault("os.kill(os.getppid(), 9); os.kill(os.getpid(), 9)"):
        killed = start_prepare_process(model_directory)
        killed.communicate()
    assert killed.returncode == -signal.SIGKILL
    assert len(list_entry_directories(cache)) == 1

    path = prepare_model(str(model_directory), "q4_0")
    assert len(gguf.GGUFReader(path).tensors) == 11
    assert list_entry_directories(cache) == [path.parent]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("raise OSError(errno.ENOSPC, 'No space left on device')", "too full.*STRICTSERVE_CACHE"),
        ("os.kill(os.getpid(), 2)", "was interrupted"),
    ],
    ids=["a full disk", "Ctrl-C"],
)
def test_failed_conversion_removes_temporary_directory(model_directory, cache, inject_fault, statement, message):
    with inject_fault(statement), pytest.raises(ConfigError, match=message):
        prepare_model(str(model_directory), "q4_0")
    assert list_entry_directories(cache) == []
    assert prepare_model(str(model_directory), "q4_0").exists()
