"""Maps safetensors weights to GGUF tensor names and layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray
from pydantic import BaseModel

from serving.errors import ConfigError
from serving.models.architecture import Architecture, UnconvertibleModel, read_json

SAFETENSORS_INDEX = "model.safetensors.index.json"
_FORMATS = {"BF16": Format.BF16, "F16": Format.F16, "F32": Format.F32}


class _SafetensorsIndex(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Weight:
    """A lazily read tensor, so that a model larger than memory can be converted."""

    name: str
    stored: LocalTensor
    architecture: Architecture

    @property
    def format(self) -> Format:
        # Matrices are passed to the quantizer unchanged. llama.cpp requires norms and biases in F32.
        return _FORMATS[self.stored.dtype] if len(self.stored.shape) > 1 else Format.F32

    @property
    def size_bytes(self) -> int:
        return int(np.prod(self.stored.shape)) * gguf.GGML_QUANT_SIZES[self.format][1]

    def read_data(self) -> NDArray[Any]:
        data = self.stored.mmap_bytes()
        if len(self.stored.shape) == 1:
            data = gguf.dequantize(data, _FORMATS[self.stored.dtype])
        if self.architecture.has_interleaved_rope and (".attn_q." in self.name or ".attn_k." in self.name):
            # transformers rotates each head's first half against its second; llama.cpp rotates neighbouring rows.
            head_size = self.architecture.head_size
            heads = self.stored.shape[0] // head_size
            data = np.ascontiguousarray(data.reshape(heads, 2, head_size // 2, -1).swapaxes(1, 2))
        return data


def read_shard_names(source: str, directory: Path) -> list[str]:
    if not (directory / SAFETENSORS_INDEX).exists():
        return ["model.safetensors"]
    names = sorted(set(read_json(source, directory / SAFETENSORS_INDEX, _SafetensorsIndex).weight_map.values()))
    if invalid := [name for name in names if Path(name).name != name or not name.endswith(".safetensors")]:
        raise UnconvertibleModel(source, f"{SAFETENSORS_INDEX} lists non-sibling or non-safetensors files {invalid}")
    return names


def read_weights(source: str, directory: Path, architecture: Architecture) -> list[Weight]:
    names = gguf.get_tensor_name_map(architecture.gguf_architecture, architecture.num_hidden_layers)
    weights = {}
    for shard in read_shard_names(source, directory):
        for key, tensor in _read_shard(source, directory / shard).items():
            if key.endswith(".inv_freq") or (key == "lm_head.weight" and architecture.tie_word_embeddings):
                continue  # llama.cpp derives the first, and reuses the embeddings for the second
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None or tensor.dtype not in _FORMATS:
                reason = f"its tensor {key} ({tensor.dtype}) is not in the {architecture.gguf_name} architecture"
                raise UnconvertibleModel(source, reason)
            weights[name] = Weight(name, tensor, architecture)
    # llama.cpp would quietly use the embeddings in place of a missing output layer.
    required = ["token_embd.weight", *([] if architecture.tie_word_embeddings else ["output.weight"])]
    for layer in range(architecture.num_hidden_layers):
        required += [f"blk.{layer}.{name}" for name in architecture.required_layer_tensors]
    if missing := [name for name in required if name not in weights]:
        raise UnconvertibleModel(source, f"the tensor {missing[0]} is missing")
    return list(weights.values())


def _read_shard(source: str, path: Path) -> dict[str, LocalTensor]:
    if not path.exists():
        raise UnconvertibleModel(source, f"{path.name} is missing")
    corrupt_error = ConfigError(f"{path} is truncated or is not a safetensors file: download it again")
    try:
        tensors = SafetensorsLocal(path).tensors
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise corrupt_error from error
    size = path.stat().st_size
    if any(tensor.data_range.offset + tensor.data_range.size > size for tensor in tensors.values()):
        raise corrupt_error
    return tensors
