"""Estimates a GGUF model's memory usage from its header, before loading it."""

from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from serving.engine.kernels.ggml import bind_function
from serving.engine.kernels.gguf_index import GgufInitParams
from serving.models import gguf_files
from serving.models.memory import require_memory

_INTEGERS, _STRING, _ARRAY = (4, 5), 8, 9  # in `enum gguf_type`; the integers are those of 32 bits
_F16_BYTES = 2  # element size of the KV cache


def require_model_memory(path: Path, token_count: int) -> None:
    weights = sum(path.with_name(part).stat().st_size for part in gguf_files.list_shards(path.name))
    cache_bytes = token_count * compute_kv_bytes_per_token(path)
    require_memory(f"{path.name}, with a KV cache of {token_count} tokens,", weights + cache_bytes)


def compute_kv_bytes_per_token(path: Path) -> int:
    """Return the KV cache bytes per token, or 0 if `path` is invalid, which llama.cpp reports on load."""
    init_from_file = bind_function("gguf_init_from_file", c_void_p, c_char_p, GgufInitParams)
    if not (header := init_from_file(bytes(path), GgufInitParams(no_alloc=True))):
        return 0
    try:
        return _GgufMetadata(header).compute_bytes_per_token()
    finally:
        bind_function("gguf_free", None, c_void_p)(header)


class _GgufMetadata:
    def __init__(self, header: int) -> None:
        self._header = header
        key, value_type = self._find_key(b"general.architecture")
        self._architecture: bytes = self._get_field("val_str", c_char_p, key) if value_type == _STRING else b""

    def compute_bytes_per_token(self) -> int:
        heads = self._get_integer("attention.head_count")
        if not heads or self._get_integer("attention.kv_lora_rank"):
            return 0  # a recurrent model caches no tokens, and latent attention very little
        kv_heads = self._get_integers("attention.head_count_kv") or [heads]
        if len(kv_heads) == 1:
            kv_heads *= self._get_integer("block_count") // (self._get_integer("full_attention_interval") or 1)
        unshared = kv_heads[: len(kv_heads) - self._get_integer("attention.shared_kv_layers")]
        # If sliding-window layers have smaller heads, most layers are sliding-window layers.
        widths = (
            self._get_integer(f"attention.{part}_length_swa")
            or self._get_integer(f"attention.{part}_length")
            or self._get_integer("embedding_length") // heads
            for part in ("key", "value")
        )
        return sum(unshared) * sum(widths) * _F16_BYTES

    def _get_integer(self, name: str) -> int:
        return max(self._get_integers(name), default=0)

    def _get_integers(self, name: str) -> list[int]:
        """Return the metadata value `name`: one integer for the model, or one per layer."""
        key, value_type = self._find_key(b"%s.%s" % (self._architecture, name.encode()))
        if value_type in _INTEGERS:
            return [self._get_field("val_data", POINTER(c_uint32), key)[0]]
        if value_type == _ARRAY and self._get_field("arr_type", c_int32, key) in _INTEGERS:
            return list(self._get_field("arr_data", POINTER(c_uint32), key)[: self._get_field("arr_n", c_size_t, key)])
        return []

    def _find_key(self, name: bytes) -> tuple[int, int | None]:
        key = bind_function("gguf_find_key", c_int64, c_void_p, c_char_p)(self._header, name)
        return key, self._get_field("kv_type", c_int32, key) if key >= 0 else None

    def _get_field(self, name: str, result_type: type, key: int) -> Any:
        return bind_function(f"gguf_get_{name}", result_type, c_void_p, c_int64)(self._header, key)
