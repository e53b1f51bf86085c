"""A model's packed weight matrices, which replace llama.cpp's copy.

llama.cpp still loads, and may repack, all other tensors. The GGUF data of a packed matrix stays mapped, but is read
only if a node that uses it falls back to llama.cpp.
"""

import mmap
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np

from serving.engine.kernels.buffers import TensorBufferOverride
from serving.engine.kernels.formats import TILE_ROWS
from serving.engine.kernels.ggml import Tensor
from serving.engine.kernels.gguf_index import Matrix
from serving.engine.kernels.store import compute_digest, get_address, map_cached_file

_LAYOUT_VERSION = 2  # part of the cache key: increment it when the output of `Format.pack_rows` changes
_CHUNK_ROWS = 8 * TILE_ROWS  # packed at a time


class PackedWeights:
    def __init__(self, matrices: list[Matrix], cache_directory: Path) -> None:
        stats = {matrix.path: matrix.path.stat() for matrix in matrices}
        sizes = (matrix.format.get_packed_size(matrix.row_count, matrix.column_count) for matrix in matrices)
        *starts, size = accumulate(sizes, initial=0)
        version = compute_digest(_LAYOUT_VERSION, [(stat.st_size, stat.st_mtime_ns) for stat in stats.values()], starts)
        self.name = f"{compute_digest(matrices[0].path.resolve())}.{version}"
        packed_path = cache_directory / self.name
        self._packed = map_cached_file(packed_path, lambda: _pack_matrices(matrices), lambda data: len(data) == size)
        self._gguf_mappings = {path: _map_read_only(path) for path in stats}
        self._locations = {
            matrix.name.encode(): (get_address(self._gguf_mappings[matrix.path]) + matrix.offset, start)
            for matrix, start in zip(matrices, starts, strict=True)
        }
        self.buffer_override = TensorBufferOverride(_build_name_patterns(matrices), self._set_tensor_pointers)

    def release_gguf_pages(self) -> None:
        for mapping in self._gguf_mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)

    def _set_tensor_pointers(self, tensor: Tensor) -> None:
        tensor.data, packed_offset = self._locations[tensor.name]
        tensor.packed = get_address(self._packed) + packed_offset


def _map_read_only(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _pack_matrices(matrices: list[Matrix]) -> Iterator[memoryview]:
    for matrix in matrices:
        row_size = matrix.size // matrix.row_count
        with matrix.path.open("rb") as file:
            file.seek(matrix.offset)
            for first_row in range(0, matrix.row_count, _CHUNK_ROWS):
                rows = np.frombuffer(file.read(min(_CHUNK_ROWS, matrix.row_count - first_row) * row_size), np.uint8)
                yield matrix.format.pack_rows(rows.reshape(-1, row_size)).data


def _build_name_patterns(matrices: list[Matrix]) -> list[str]:
    """Match the names of `matrices` with a few short regexes, since llama.cpp recompiles each for every tensor."""
    prefixes_by_suffix, suffixes_by_prefix = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for matrix in matrices:
        prefix, suffix = re.findall(r"(?s)^(blk\.\d+\.|)(.*)", matrix.name)[0]
        prefixes_by_suffix[suffix].append(re.escape(prefix))
    for suffix, prefixes in prefixes_by_suffix.items():
        suffixes_by_prefix["|".join(sorted(prefixes))].append(re.escape(suffix))
    return [f"^({prefix})({'|'.join(suffixes)})$" for prefix, suffixes in suffixes_by_prefix.items()]
