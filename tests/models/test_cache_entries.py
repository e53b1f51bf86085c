"""Tests of the `strictserve models` command."""

import json
from importlib.metadata import version

import pytest
from filelock import FileLock
from typer.testing import CliRunner

from serving.cli import app
from serving.engine.kernels.gguf_index import read_matrices
from serving.engine.kernels.weights import PackedWeights
from serving.errors import ConfigError, NotFound
from serving.models import cache_entries, get_cache_directory, prepare_model
from tests.models.hub import REPOSITORY


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_version_is_printed():
    assert run_command("--version") == f"strictserve {version('strictserve')}\n"


def test_models_are_listed_and_removed(hub, tmp_path):
    (hub.remote / "m-Q4_K_M.gguf").write_bytes(b"GGUF" * 500_000)
    (config := tmp_path / "models.yaml").write_text(json.dumps({"models": {"mine": {"source": REPOSITORY}}}))
    assert run_command("models").split()[:4] == ["0.0", "MB", "in", "all,"]
    named, same_file = prepare_model(REPOSITORY, "q4_k_m"), prepare_model(f"{REPOSITORY}:m-Q4_K_M.gguf", "q4_0")
    download = named.resolve()
    listing = run_command("models", "--config", config)
    assert f" MB  {named.parent.name}  (mine)\n" in listing
    assert "2.0 MB  in all" in listing

    with FileLock(f"{named.parent}.lock"), pytest.raises(ConfigError, match="another process"):
        run_command("models", "remove", REPOSITORY)
    assert run_command("models", "remove", "mine", "--config", config) == f"Removed {named.parent.name}\n"
    assert (named.parent.exists(), same_file.exists()) == (False, True)
    run_command("models", "remove", same_file.parent.name)
    assert not download.exists()
    with pytest.raises(NotFound, match="not in the cache"):
        run_command("models", "--config", config, "remove", "mine")
    assert prepare_model(REPOSITORY, "q4_k_m").stat().st_size == 2_000_000


def test_files_outside_cache_are_never_removed(model_directory):
    converted = prepare_model(str(model_directory), "q8_0")
    (user_file := model_directory.parent / "own.gguf").write_bytes(b"GGUF")
    for name in (user_file, model_directory.parent / "cache", "..", "models"):
        with pytest.raises((NotFound, ConfigError)):
            run_command("models", "remove", name)
    run_command("models", "remove", converted.parent.name)
    assert (user_file.exists(), (model_directory / "model.safetensors").exists(), converted.exists()) == (
        True,
        True,
        False,
    )


def test_packed_weights_are_counted_and_removed_with_their_model(model_directory):
    gguf, kernels = prepare_model(str(model_directory), "q8_0"), get_cache_directory() / "kernels"
    packed = kernels / PackedWeights(read_matrices(gguf), kernels).name
    (code := kernels / "avx2-q8_0.1").write_bytes(b"code")
    assert list(cache_entries.compute_entry_sizes().values()) == [gguf.stat().st_size + packed.stat().st_size, 4]
    run_command("models", "remove", gguf.parent.name)
    assert list(kernels.iterdir()) == [code]
