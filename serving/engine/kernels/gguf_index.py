"""Lists the weight matrices of a GGUF model that the kernels support, with their file offsets."""

import ctypes
import re
from collections.abc import Iterator
from ctypes import POINTER, c_bool, c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import NamedTuple

from serving.engine.kernels.formats import FORMATS, Format
from serving.engine.kernels.ggml import bind_function

_SHARD_PATTERN = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)")


class Matrix(NamedTuple):
    name: str
    format: Format
    row_count: int
    column_count: int
    path: Path
    offset: int
    size: int


class GgufInitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("context", c_void_p))


def read_matrices(path: Path) -> list[Matrix]:
    shard_count = int(path.stem[-5:]) if _SHARD_PATTERN.search(path.name) else 1
    shards = [path.with_name(_SHARD_PATTERN.sub(f"-{index + 1:05}", path.name)) for index in range(shard_count)]
    tensors = dict(tensor for shard in shards for tensor in _read_shard(shard))
    # Token embeddings are a matmul operand only if they are tied to the output head.
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    return [matrix for name, matrix in tensors.items() if matrix and (name.startswith("blk.") or name == head)]


def _read_shard(path: Path) -> Iterator[tuple[str, Matrix | None]]:
    """Parse `path` with ggml, 100 times faster than the `gguf` package. Skip an invalid file: llama.cpp reports it."""
    init_from_file = bind_function("gguf_init_from_file", c_void_p, c_char_p, GgufInitParams)
    if not (context := init_from_file(bytes(path), GgufInitParams(no_alloc=True))):
        return
    fields = {"name": c_char_p, "type": c_int32, "ne": POINTER(c_int64), "offset": c_int64, "size": c_int64}
    getters = [bind_function(f"gguf_get_tensor_{field}", ctype, c_void_p, c_int64) for field, ctype in fields.items()]
    start, end = bind_function("gguf_get_data_offset", c_int64, c_void_p)(context), path.stat().st_size
    for index in range(bind_function("gguf_get_n_tensors", c_int64, c_void_p)(context)):
        raw_name, type_id, shape, offset, size = (getter(context, index) for getter in getters)
        name, (columns, rows, *batch_dims) = raw_name.decode(), shape[:4]
        is_supported = type_id in FORMATS and batch_dims == [1, 1] and 0 < size <= end - start - offset
        yield name, Matrix(name, FORMATS[type_id], rows, columns, path, start + offset, size) if is_supported else None
    bind_function("gguf_free", None, c_void_p)(context)
