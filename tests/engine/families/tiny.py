"""Two-layer GGUF models of real architectures, with random weights."""

import gguf
import numpy as np

EMBED_DIM, HEAD_COUNT, HEAD_DIM, FFN_DIM, EXPERT_COUNT, WINDOW_SIZE = 128, 2, 64, 128, 4, 16
TOLERANCE = 0.1  # logits have a spread of 1, and a corrupt window or state shifts them by about that

_NORM = (EMBED_DIM,)
_ATTENTION = {
    "attn_norm.weight": _NORM,
    "attn_q.weight": (HEAD_COUNT * HEAD_DIM, EMBED_DIM),
    "attn_k.weight": (HEAD_DIM, EMBED_DIM),
    "attn_v.weight": (HEAD_DIM, EMBED_DIM),
    "attn_output.weight": (EMBED_DIM, HEAD_COUNT * HEAD_DIM),
}
_HEAD_NORMS = {"attn_q_norm.weight": (HEAD_DIM,), "attn_k_norm.weight": (HEAD_DIM,)}
_FFN = {
    "ffn_gate.weight": (FFN_DIM, EMBED_DIM),
    "ffn_up.weight": (FFN_DIM, EMBED_DIM),
    "ffn_down.weight": (EMBED_DIM, FFN_DIM),
}
_POST_NORM = {"post_attention_norm.weight": _NORM}
_LLAMA = _ATTENTION | _FFN | {"ffn_norm.weight": _NORM}
_GEMMA = _LLAMA | _HEAD_NORMS | _POST_NORM | {"post_ffw_norm.weight": _NORM}
_EXPERTS = {
    "attn_output.bias": _NORM,
    "attn_sinks.weight": (HEAD_COUNT,),
    "ffn_gate_inp.weight": (EXPERT_COUNT, EMBED_DIM),
    "ffn_gate_inp.bias": (EXPERT_COUNT,),
    **{name.replace(".", "_exps."): (EXPERT_COUNT, *shape) for name, shape in _FFN.items()},
    **{name.replace(".weight", "_exps.bias"): (EXPERT_COUNT, shape[0]) for name, shape in _FFN.items()},
}
_DELTA_NET = {
    "attn_norm.weight": _NORM,
    "attn_qkv.weight": (4 * 32, EMBED_DIM),
    "attn_gate.weight": (2 * 32, EMBED_DIM),
    "ssm_conv1d.weight": (4 * 32, 4),
    "ssm_dt.bias": (2,),
    "ssm_a": (2,),
    "ssm_beta.weight": (2, EMBED_DIM),
    "ssm_alpha.weight": (2, EMBED_DIM),
    "ssm_norm.weight": (32,),
    "ssm_out.weight": (EMBED_DIM, 2 * 32),
}
_GATED_ATTENTION = _ATTENTION | _HEAD_NORMS | {"attn_q.weight": (2 * HEAD_COUNT * HEAD_DIM, EMBED_DIM)}
_CONVOLUTION = {
    "attn_norm.weight": _NORM,
    "shortconv.conv.weight": (EMBED_DIM, 3),
    "shortconv.in_proj.weight": (3 * EMBED_DIM, EMBED_DIM),
    "shortconv.out_proj.weight": (EMBED_DIM, EMBED_DIM),
}

_SETTINGS = {
    "context_length": 4096,
    "embedding_length": EMBED_DIM,
    "feed_forward_length": FFN_DIM,
    "block_count": 2,
    "attention.head_count": HEAD_COUNT,
    "attention.head_count_kv": 1,
    "attention.key_length": HEAD_DIM,
    "attention.value_length": HEAD_DIM,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.dimension_count": HEAD_DIM,
}
_WINDOWED = {"attention.sliding_window": WINDOW_SIZE, "attention.sliding_window_pattern": 2}
_MOE = {"expert_count": EXPERT_COUNT, "expert_used_count": EXPERT_COUNT, "expert_feed_forward_length": FFN_DIM}
_RECURRENT = {
    "rope.dimension_sections": [11, 11, 10, 0],
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 2 * 32,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 2,
    "ssm.group_count": 1,
    "full_attention_interval": 2,
}
# Each architecture's own settings, and the tensors of each layer.
ARCHITECTURES = {
    "llama": ({}, [_LLAMA] * 2),
    "qwen3": ({}, [_LLAMA | _HEAD_NORMS] * 2),
    "gemma3": (_WINDOWED, [_GEMMA] * 2),
    "gpt-oss": (_WINDOWED | _MOE, [_ATTENTION | _POST_NORM | _EXPERTS] * 2),
    "qwen35": (_RECURRENT, [layer | _POST_NORM | _FFN for layer in (_DELTA_NET, _GATED_ATTENTION)]),
    "lfm2": (
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 1]},
        [_CONVOLUTION | _FFN | {"ffn_norm.weight": _NORM}, _LLAMA | _HEAD_NORMS],
    ),
}


def create_byte_vocabulary():
    """Return tokenizer metadata with one token per byte and a chat template."""
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))],
        "tokenizer.ggml.token_type": [2, 3, 3, 1] + [6] * 256,
        "tokenizer.chat_template": "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:",
    }


def write_gguf(path, architecture, vocabulary):
    """`vocabulary` holds the file's `tokenizer.` keys."""
    settings, layers = ARCHITECTURES[architecture]
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({f"{architecture}.{k}": v for k, v in (_SETTINGS | settings).items()} | vocabulary).items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    embedding = (len(vocabulary["tokenizer.ggml.tokens"]), EMBED_DIM)
    last_norm = "token_embd_norm.weight" if architecture == "lfm2" else "output_norm.weight"
    shapes = {"token_embd.weight": embedding, "output.weight": embedding, last_norm: _NORM}
    shapes |= {f"blk.{index}.{name}": shape for index, layer in enumerate(layers) for name, shape in layer.items()}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, np.float32) / np.float32(np.sqrt(shape[-1]))
        if name.endswith("norm.weight"):
            weights += 1
        elif name.endswith("ssm_a"):
            weights[:] = -0.01  # slow decay, so that the state depends on distant tokens
        if len(shape) > 1 and shape[-1] % 32 == 0 and shape[-2] >= 32:
            value_type = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(weights, value_type), raw_dtype=value_type)
        else:
            writer.add_tensor(name, weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
