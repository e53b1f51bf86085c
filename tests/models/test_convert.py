import json

import pytest
from gguf import GGMLQuantizationType, GGUFReader, TokenType
from llama_cpp import Llama

from serving.errors import ConfigError
from serving.models import prepare_model


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_directory_is_converted_and_quantized(model_directory, capfd):
    path = prepare_model(str(model_directory), "q4_0")

    output = capfd.readouterr()
    assert output.out == ""
    assert "Converting" in output.err
    assert "Quantizing" in output.err
    assert list(path.parent.iterdir()) == [path]
    formats = {tensor.name: tensor.tensor_type for tensor in GGUFReader(path).tensors}
    assert formats["blk.0.attn_q.weight"] == GGMLQuantizationType.Q4_0
    assert formats["output_norm.weight"] == GGMLQuantizationType.F32
    assert Llama(str(path), n_ctx=256, verbose=False).tokenize(b"abb") == [256, 65]


def test_chat_template_and_special_tokens_are_preserved(model_directory):
    fields = {
        key: field.contents() for key, field in GGUFReader(prepare_model(str(model_directory), "q8_0")).fields.items()
    }

    assert fields["tokenizer.chat_template"] == "{{ messages[0].content }}"
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (257, 260)
    control, user, unused = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNUSED
    assert fields["tokenizer.ggml.token_type"][257:262] == [control, control, user, control, unused]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "mistral"}, 64),
        ({"model_type": "smollm3"}, 512),
        ({"model_type": "smollm3", "use_sliding_window": True}, 64),
        ({"model_type": "smollm3", "layer_types": ["sliding_attention"]}, 64),
        ({"model_type": "smollm3", "use_sliding_window": True, "layer_types": ["full_attention"]}, 512),
    ],
)
def test_only_enabled_sliding_window_limits_context_length(model_directory, changes, expected):
    update_json(model_directory / "config.json", max_position_embeddings=512, sliding_window=64, **changes)
    fields = GGUFReader(prepare_model(str(model_directory), "q8_0")).fields
    assert fields[f"{fields['general.architecture'].contents()}.context_length"].contents() == expected


def test_converted_model_generates_correct_output(gguf):
    model = Llama(str(gguf), n_ctx=256, n_threads=1, n_threads_batch=1, verbose=False)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = model.create_chat_completion(messages, max_tokens=10, temperature=0)
    assert "Paris" in reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"model_type": "qwen3_moe"}, "`model_type` is qwen3_moe, not one of granite, llama"),
        ("config.json", {"model_type": "granite", "residual_multiplier": 0}, "residual_multiplier"),
        ("config.json", {"model_type": "smollm3", "no_rope_layers": [0]}, "`no_rope_layers` must"),
        ("config.json", {"model_type": "smollm3", "no_rope_layer_interval": 1}, "`no_rope_layer_interval` must"),
        ("config.json", {"model_type": "smollm3", "attention_bias": True}, "attention_bias"),
        ("config.json", {"model_type": "smollm3", "mlp_bias": True}, "mlp_bias"),
        ("config.json", {"model_type": "qwen2", "head_dim": 32}, "`head_dim` .32. must"),
        ("config.json", {"model_type": "qwen2", "rope_scaling": {"rope_type": "llama3"}}, "qwen2 .* llama3"),
        ("config.json", {"model_type": "qwen2"}, "blk.0.attn_q.bias is missing"),
        ("config.json", {"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        ("config.json", {"model_type": "qwen3", "layer_types": ["linear_attention"]}, "layer_types"),
        ("config.json", {"model_type": "qwen3"}, "blk.0.attn_q_norm.weight is missing"),
        ("config.json", {"quantization_config": {"bits": 4}}, "already quantized"),
        ("config.json", {"hidden_act": "gelu"}, "hidden_act"),
        ("config.json", {"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type"),
        ("config.json", {"vocab_size": 100}, "vocab_size"),
        ("config.json", {"tie_word_embeddings": False}, "output.weight"),
        ("config.json", {"num_hidden_layers": 2}, "blk.1"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer"),
    ],
)
def test_unsupported_model_raises_config_error(model_directory, file, changes, cause):
    update_json(model_directory / file, **changes)
    with pytest.raises(ConfigError, match=f"{cause}.*use a GGUF"):
        prepare_model(str(model_directory), "q4_0")


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("byte_range", [slice(0), slice(20), slice(-1)])
def test_truncated_file_raises_config_error(model_directory, file, byte_range):
    (model_directory / file).write_bytes((model_directory / file).read_bytes()[byte_range])
    with pytest.raises(ConfigError, match=r"download (it|them) again"):
        prepare_model(str(model_directory), "q4_0")


def test_index_with_path_traversal_is_rejected(model_directory):
    (model_directory / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../other.safetensors"}}')
    with pytest.raises(ConfigError, match="non-sibling"):
        prepare_model(str(model_directory), "q4_0")
