"""Model loading: memory checks, KV cache slots and device selection."""

from contextlib import closing

import llama_cpp
import pytest

from serving.backends.llamacpp import load_model
from serving.config.llamacpp import LlamaCppConfig
from serving.engine.footprint import compute_kv_bytes_per_token
from serving.engine.model import SequenceInput
from serving.errors import ConfigError
from tests.engine.families import tiny


@pytest.fixture
def write_model(tmp_path):
    return lambda architecture: tiny.write_gguf(tmp_path / "model.gguf", architecture, tiny.create_byte_vocabulary())


def open_tiny_model(path, **settings):
    return closing(load_model(str(path), LlamaCppConfig(threads=1, kernels=False, drafts=False, **settings)).model)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_kv_bytes_per_token_matches_llama_cpp(write_model, architecture):
    path, sizes = write_model(architecture), []
    with open_tiny_model(path, context=256, slots=64) as model:
        for start in (0, 1):
            model.forward([SequenceInput(0, start, [9], [0])])
            sizes.append(llama_cpp.llama_state_seq_get_size(model._context, 0))
    assert 0 < sizes[1] - sizes[0] - compute_kv_bytes_per_token(path) < 40  # the state also has each cell's position


def test_model_is_rejected_if_kv_cache_exceeds_free_memory(write_model, monkeypatch):
    monkeypatch.setenv("STRICTSERVE_FREE_GB", "0.002")
    with pytest.raises(ConfigError, match=r"KV cache of 8192 tokens, needs 4\.\d MB"):
        open_tiny_model(write_model("llama"))
    with open_tiny_model(write_model("llama"), context=1024) as model:
        assert model.context == 1024


def test_hybrid_model_allocates_no_extra_slots(write_model):
    with open_tiny_model(write_model("qwen35"), slots=3) as model:
        assert llama_cpp.llama_n_seq_max(model._context) == 3


@pytest.mark.skipif(llama_cpp.llama_supports_gpu_offload(), reason="this machine has a GPU")
def test_requesting_missing_gpu_raises(write_model):
    with pytest.raises(ConfigError, match="finds no GPU"):
        open_tiny_model(write_model("llama"), gpu=True)
