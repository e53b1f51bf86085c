import json
import threading

import numpy as np
import pytest

from tests.models.hub import FakeHub

CONFIG = {
    "model_type": "llama",
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "eos_token_id": 257,
}
SHAPES = {
    "model.embed_tokens.weight": (272, 64),
    "model.norm.weight": (64,),
    "model.layers.0.input_layernorm.weight": (64,),
    "model.layers.0.post_attention_layernorm.weight": (64,),
    "model.layers.0.self_attn.q_proj.weight": (64, 64),
    "model.layers.0.self_attn.k_proj.weight": (32, 64),
    "model.layers.0.self_attn.v_proj.weight": (32, 64),
    "model.layers.0.self_attn.o_proj.weight": (64, 64),
    "model.layers.0.mlp.gate_proj.weight": (96, 64),
    "model.layers.0.mlp.up_proj.weight": (96, 64),
    "model.layers.0.mlp.down_proj.weight": (64, 96),
}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty model cache for this test and its subprocesses."""
    monkeypatch.setenv("STRICTSERVE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "models"


@pytest.fixture
def model_directory(tmp_path, cache):
    """A one-layer Llama with random weights, as transformers would save it."""
    model_directory = tmp_path / "tiny 模型"
    model_directory.mkdir()
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces = [*map(chr, printable), *map(chr, range(256, 256 + 68)), "ab"]
    added_tokens = [
        {"id": 257, "content": "<|im_end|>", "special": True},
        {"id": 258, "content": "<|im_start|>", "special": False},
        {"id": 259, "content": "<think>", "special": False},
        {"id": 260, "content": "<done>", "special": True},
    ]
    files = {
        "config.json": CONFIG,
        "generation_config.json": {"eos_token_id": [257, 260]},
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": "{{ messages[0].content }}"},
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": {text: id for id, text in enumerate(pieces)}, "merges": [["a", "b"]]},
            "added_tokens": added_tokens,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        },
    }
    for name, content in files.items():
        (model_directory / name).write_text(json.dumps(content))

    random, header, data = np.random.default_rng(0), {}, b""
    for name, shape in SHAPES.items():
        values = random.normal(size=shape).astype(np.float16).tobytes()
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    encoded = json.dumps(header).encode()
    (model_directory / "model.safetensors").write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)
    return model_directory


@pytest.fixture
def hub(model_directory, tmp_path, monkeypatch):
    """`model_directory` served as a hub repository to this test's subprocesses."""
    with FakeHub(model_directory) as hub:
        for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            monkeypatch.delenv(name, raising=False)
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path / "hub", "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
