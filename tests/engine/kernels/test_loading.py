"""The object code and weight caches, first-load validation, and the fallback to llama.cpp's kernels."""

import errno
import logging
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFWriter

from serving.backends.llamacpp import load_model
from serving.config.llamacpp import LlamaCppConfig
from serving.engine import llama
from serving.engine.kernels import store
from serving.engine.kernels.formats import Format
from serving.engine.kernels.gguf_index import read_matrices
from serving.engine.kernels.isa import get_supported_isas
from serving.engine.model import SequenceInput
from serving.models import get_cache_directory

pytestmark = pytest.mark.skipif(not get_supported_isas(), reason="requires Linux on x86-64 with AVX2")


def open_model(path, cache):
    return closing(llama.open_model(path, context=256, slot_count=2, threads=1, reserve=None, kernels=cache))


def assert_predicts_next_token(model):
    tokens = list(model.vocabulary.encode(b"One, two, three, four,"))
    logits = model.forward([SequenceInput(0, 0, tokens, [len(tokens) - 1])])
    assert model.vocabulary.decode([int(logits.argmax())]) == b" five"


def get_rss_bytes(path):
    """Return the resident set size, in bytes, of this process's mappings of `path`."""
    total, in_mapping = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, *fields = line.split()
        in_mapping = line.endswith(str(path.resolve())) if "-" in key else in_mapping
        total += 1024 * int(fields[0]) if in_mapping and key == "Rss:" else 0
    return total


@pytest.mark.parametrize("enabled", [True, False])
def test_kernels_setting_toggles_custom_kernels(gguf, enabled):
    with closing(load_model(str(gguf), LlamaCppConfig(context=256, drafts=False, kernels=enabled)).model) as model:
        assert (model.kernels is not None) == enabled
        assert_predicts_next_token(model)


def test_warm_start_uses_cache_and_keeps_one_copy_of_weights(gguf, monkeypatch):
    with open_model(gguf, get_cache_directory()):
        pass
    for name in ("llama._measure_kl_divergence", "kernels.compiler._compile_object", "kernels.weights._pack_matrices"):
        monkeypatch.setattr(f"serving.engine.{name}", None)
    initial_rss = get_rss_bytes(gguf)
    with open_model(gguf, get_cache_directory()) as model:
        assert_predicts_next_token(model)
        assert get_rss_bytes(gguf) - initial_rss < gguf.stat().st_size / 2


@pytest.mark.slow
def test_first_load_validation_rejects_incorrect_kernels(gguf, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Format, "pack_rows", lambda _, rows: np.zeros(rows.size, np.uint8))
    with open_model(gguf, tmp_path) as model:
        assert model.kernels is None
        assert_predicts_next_token(model)
    assert "the KL divergence is" in caplog.text


def test_unsupported_cpu_falls_back_to_llama_cpp(gguf, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    with caplog.at_level(logging.INFO), open_model(gguf, tmp_path) as model:
        assert model.kernels is None
    assert "AVX2" in caplog.text


@pytest.mark.slow
def test_unwritable_cache_falls_back_to_memory(gguf, tmp_path, caplog):
    (tmp_path / "kernels").touch()  # a regular file makes mkdir fail, even for root
    with open_model(gguf, tmp_path) as model:
        assert model.kernels is not None
        assert_predicts_next_token(model)
    assert "rebuilt at every startup" in caplog.text


def test_read_matrices_returns_supported_matrices_from_all_shards(tmp_path):
    writer = GGUFWriter(tmp_path / "m.gguf", "llama", split_max_tensors=2)
    for name, shape, dtype in [
        ("token_embd.weight", (8, 34), GGMLQuantizationType.Q8_0),
        ("blk.0.attn_q.weight", (8, 36), GGMLQuantizationType.Q4_0),
        ("blk.0.attn_k.weight", (8, 36), GGMLQuantizationType.IQ4_NL),
        ("blk.0.ffn_up_exps.weight", (2, 8, 36), GGMLQuantizationType.Q4_0),
        ("output.weight", (8, 210), GGMLQuantizationType.Q6_K),
    ]:
        writer.add_tensor(name, np.full(shape, len(name), np.uint8), raw_dtype=dtype)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    matrices = read_matrices(tmp_path / "m-00001-of-00003.gguf")
    assert [(m.name, m.column_count) for m in matrices] == [("blk.0.attn_q.weight", 64), ("output.weight", 256)]
    assert all(set(m.path.read_bytes()[m.offset :][: m.size]) == {len(m.name)} for m in matrices)


def read_cached_file(path, content=b"valid"):
    return store.map_cached_file(path, lambda: [content], lambda file: len(file) == 5)[:]


def test_cache_file_is_built_once_and_replaces_other_versions(tmp_path):
    assert read_cached_file(tmp_path / "a.1", b"first") == read_cached_file(tmp_path / "a.1") == b"first"
    assert read_cached_file(tmp_path / "ab.1") == read_cached_file(tmp_path / "a.2") == b"valid"
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["a.2", "ab.1"]


@pytest.mark.parametrize("truncated", [b"", b"val"])
def test_truncated_cache_file_is_rebuilt(tmp_path, truncated):
    (tmp_path / "a.1").write_bytes(truncated)
    assert read_cached_file(tmp_path / "a.1") == (tmp_path / "a.1").read_bytes() == b"valid"


def test_enospc_leaves_no_partial_file(tmp_path, monkeypatch):
    def raise_enospc(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_enospc)
    assert read_cached_file(tmp_path / "a.1") == b"valid"
    assert not list(tmp_path.glob("a.*"))


def test_partial_file_of_killed_writer_is_deleted(tmp_path):
    script = f"""if True:
        import os, pathlib, runpy
        def generate_chunks():
            yield bytes(3 << 20)
            os.kill(os.getpid(), 9)
        store = runpy.run_path({store.__file__!r})
        store["map_cached_file"](pathlib.Path({str(tmp_path / "a.1")!r}), generate_chunks, len)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    assert not (tmp_path / "a.1").exists()
    assert read_cached_file(tmp_path / "a.1") == b"valid"
    assert [path.name for path in tmp_path.glob("a.*")] == ["a.1"]
