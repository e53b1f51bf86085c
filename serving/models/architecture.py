"""The `config.json` of each supported `model_type`, and its mapping to GGUF metadata."""

import json
import math
from pathlib import Path
from typing import ClassVar, Literal, Self, TypeVar

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from serving.errors import ConfigError

_Model = TypeVar("_Model", bound=BaseModel)


class _ModelHeader(BaseModel):
    model_type: str = "unknown"
    quantization_config: object = None


class Rope(BaseModel):
    # Dynamic scaling has no effect within the trained context length, which is never exceeded.
    kind: Literal["default", "dynamic", "linear", "llama3", "yarn"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    original_max_position_embeddings: PositiveInt | None = None
    # Only YaRN's default constants are supported.
    beta_fast: Literal[32] | None = None
    beta_slow: Literal[1] | None = None
    attention_factor: None = None
    mscale: None = None


class Architecture(BaseModel):
    """Llama. A subclass declares what differs, including transformers' defaults for keys that a file omits."""

    gguf_architecture: ClassVar[gguf.MODEL_ARCH] = gguf.MODEL_ARCH.LLAMA
    # Whether llama.cpp's RoPE rotates adjacent rows of Q and K. transformers rotates the two halves of each head.
    has_interleaved_rope: ClassVar[bool] = True
    supports_rope_factors: ClassVar[bool] = True
    required_layer_tensors: ClassVar[tuple[str, ...]] = ("attn_q.weight",)
    # Maps a field to the GGUF key that stores it as a float.
    scale_keys: ClassVar[dict[str, str]] = {}

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: PositiveInt = 2048
    sliding_window: PositiveInt | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10_000
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None  # where transformers 5 writes the two keys above

    @model_validator(mode="after")
    def _check_rope_scaling(self) -> Self:
        if self._rope_config.kind == "llama3" and not self.supports_rope_factors:
            raise ValueError(f"llama.cpp's {self.gguf_name} does not support `rope_type` llama3")
        return self

    @property
    def gguf_name(self) -> str:
        return gguf.MODEL_ARCH_NAMES[self.gguf_architecture]

    @property
    def _attention_window(self) -> int | None:
        return self.sliding_window

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def _rope_config(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def _rope_base(self) -> float:
        return self._rope_config.rope_theta or self.rope_theta

    @property
    def _original_context_length(self) -> int:
        return self._rope_config.original_max_position_embeddings or self.max_position_embeddings

    def write_metadata(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        # llama.cpp runs these architectures with full attention, which is correct only within the sliding window.
        writer.add_context_length(min(self.max_position_embeddings, self._attention_window or 2**32))
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.num_key_value_heads or self.num_attention_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self._rope_base)
        for field, key in self.scale_keys.items():
            writer.add_float32(key.format(arch=self.gguf_name), getattr(self, field))
        if self._rope_config.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self._rope_config.kind))
            writer.add_rope_scaling_factor(self._rope_config.factor)
            writer.add_rope_scaling_orig_ctx_len(self._original_context_length)

    def compute_rope_factors(self) -> NDArray[np.float32] | None:
        """Return Llama 3's RoPE scaling tensor, which divides low frequencies and leaves high ones unchanged."""
        rope = self._rope_config
        if rope.kind != "llama3":
            return None
        frequencies = self._rope_base ** (-np.arange(0, self.head_size, 2) / self.head_size)
        rotations = self._original_context_length * frequencies / (2 * math.pi)
        smoothing = np.interp(rotations, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return np.asarray(1 / (smoothing + (1 - smoothing) / rope.factor), dtype=np.float32)


class _Granite(Architecture):
    gguf_architecture = gguf.MODEL_ARCH.GRANITE
    scale_keys: ClassVar[dict[str, str]] = {
        "attention_multiplier": gguf.Keys.Attention.SCALE,
        "embedding_multiplier": gguf.Keys.LLM.EMBEDDING_SCALE,
        "residual_multiplier": gguf.Keys.LLM.RESIDUAL_SCALE,
        "logits_scaling": gguf.Keys.LLM.LOGIT_SCALE,
    }

    # llama.cpp treats a scale of 0 as unset.
    attention_multiplier: PositiveFloat = 1
    embedding_multiplier: PositiveFloat = 1
    residual_multiplier: PositiveFloat = 1
    logits_scaling: PositiveFloat = 1


class _OptionalWindowArchitecture(Architecture):
    """The base of Qwen and SmolLM3, whose files may contain a `sliding_window` that no layer uses."""

    supports_rope_factors = False

    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    @property
    def _attention_window(self) -> int | None:
        is_enabled = "sliding_attention" in self.layer_types if self.layer_types else self.use_sliding_window
        return self.sliding_window if is_enabled else None


class _SmolLM3(_OptionalWindowArchitecture):
    gguf_architecture = gguf.MODEL_ARCH.SMOLLM3

    num_key_value_heads: PositiveInt | None = 4
    tie_word_embeddings: bool = True
    rope_theta: PositiveFloat = 2_000_000
    no_rope_layers: list[bool] | None = None  # despite its name, true for each layer that has RoPE
    no_rope_layer_interval: PositiveInt = 4
    # llama.cpp loads neither the bias of the attention output nor those of the MLP.
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        """Require RoPE to be disabled in every fourth layer, an interval that llama.cpp hard-codes."""
        layer_numbers = range(1, self.num_hidden_layers + 1)
        has_rope = self.no_rope_layers or [number % self.no_rope_layer_interval != 0 for number in layer_numbers]
        if has_rope[: self.num_hidden_layers] != [number % 4 != 0 for number in layer_numbers]:
            key = "no_rope_layers" if self.no_rope_layers else "no_rope_layer_interval"
            raise ValueError(f"`{key}` must disable RoPE in exactly every fourth layer, got {getattr(self, key)}")
        return self


class _Qwen(_OptionalWindowArchitecture):
    has_interleaved_rope = False

    num_key_value_heads: PositiveInt | None = 32
    sliding_window: PositiveInt | None = 4096


class _Qwen2(_Qwen):
    gguf_architecture = gguf.MODEL_ARCH.QWEN2
    required_layer_tensors = ("attn_q.weight", "attn_q.bias", "attn_k.bias", "attn_v.bias")

    @model_validator(mode="after")
    def _check_head_size(self) -> Self:
        if self.head_size * self.num_attention_heads != self.hidden_size:
            raise ValueError(f"`head_dim` ({self.head_size}) must equal `hidden_size` / `num_attention_heads`")
        return self


class _Qwen3(_Qwen):
    gguf_architecture = gguf.MODEL_ARCH.QWEN3
    required_layer_tensors = ("attn_q.weight", "attn_q_norm.weight", "attn_k_norm.weight")

    head_dim: PositiveInt | None = 128
    attention_bias: Literal[False] = False  # llama.cpp does not load the bias of the attention output


_ARCHITECTURES: dict[str, type[Architecture]] = {
    "granite": _Granite,
    "llama": Architecture,
    "mistral": Architecture,
    "qwen2": _Qwen2,
    "qwen3": _Qwen3,
    "smollm3": _SmolLM3,
}


def read_architecture(source: str, directory: Path) -> Architecture:
    path = directory / "config.json"
    header = read_json(source, path, _ModelHeader)
    if header.model_type not in _ARCHITECTURES:
        raise UnconvertibleModel(source, f"`model_type` is {header.model_type}, not one of {', '.join(_ARCHITECTURES)}")
    if header.quantization_config:
        raise UnconvertibleModel(source, "`quantization_config` shows that its weights are already quantized")
    return read_json(source, path, _ARCHITECTURES[header.model_type])


class UnconvertibleModel(ConfigError):
    """The model is valid, but the converter does not support it."""

    def __init__(self, source: str, reason: str) -> None:
        super().__init__(f"cannot convert {source} because {reason}: use a GGUF build of this model")


def read_json(source: str, path: Path, model_class: type[_Model]) -> _Model:
    try:
        return model_class.model_validate(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UnconvertibleModel(source, f"{path.name} is missing") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["type"] == "value_error":  # raised by a model validator, whose message names the keys
            reason = f"its {path.name} is not supported ({first_error['ctx']['error']})"
            raise UnconvertibleModel(source, reason) from error
        key = ".".join(map(str, first_error["loc"])) or "content"
        raise UnconvertibleModel(source, f"{key} in its {path.name} is not supported ({first_error['msg']})") from error
    except ValueError as error:
        raise ConfigError(f"{path} is not valid JSON ({error}): download it again") from error
