"""Attaches compiled kernels and packed weights to one llama.cpp model."""

import ctypes
import platform
import sys
from contextlib import suppress
from pathlib import Path

import llama_cpp

from serving.engine.kernels import store
from serving.engine.kernels.buffers import enable_huge_pages
from serving.engine.kernels.compiler import CompiledKernels
from serving.engine.kernels.ggml import Tensor, bind_function
from serving.engine.kernels.gguf_index import read_matrices
from serving.engine.kernels.isa import InstructionSet, get_supported_isas
from serving.engine.kernels.runtime import Runtime
from serving.engine.kernels.weights import PackedWeights

_TENSOR_OVERHEAD_BYTES = ctypes.sizeof(Tensor) + 32


class UnsupportedPlatformError(Exception):
    """The kernels do not support this OS, CPU or llama.cpp build."""


class Kernels:
    """Kernels for one model. Must outlive the llama.cpp model and context configured by `configure_params`."""

    def __init__(self, path: Path, cache: Path, *, threads: int, cells: int, isa: InstructionSet | None = None) -> None:
        if (isa := isa or next(iter(get_supported_isas()), None)) is None:
            host = f"{sys.platform} on {platform.machine()}"
            raise UnsupportedPlatformError(f"the host ({host}) is not Linux on x86-64 with AVX2")
        if (device_count := bind_function("ggml_backend_dev_count", ctypes.c_size_t)()) != 1:
            raise UnsupportedPlatformError(f"ggml_backend_dev_count() is {device_count}, expected 1 (CPU only)")
        if (overhead := bind_function("ggml_tensor_overhead", ctypes.c_size_t)()) != _TENSOR_OVERHEAD_BYTES:
            raise UnsupportedPlatformError(f"ggml_tensor_overhead() is {overhead}, expected {_TENSOR_OVERHEAD_BYTES}")
        enable_huge_pages()
        cache_directory, matrices = cache / "kernels", read_matrices(path)
        formats = sorted({matrix.format for matrix in matrices}, key=lambda fmt: fmt.type_id)
        code = CompiledKernels(isa, formats, cache_directory)
        self.name = code.name
        self._weights = PackedWeights(matrices, cache_directory) if matrices else None
        self._runtime = Runtime(code, thread_count=threads, max_cells=cells)
        model_key = self._weights.name if self._weights else store.compute_digest(path.resolve())
        self._validation_marker = cache_directory / f"{model_key}.{store.compute_digest(code.name)}"

    def configure_params(self, model: llama_cpp.llama_model_params, context: llama_cpp.llama_context_params) -> None:
        if self._weights:
            model.tensor_buft_overrides = self._weights.buffer_override.address  # type: ignore[assignment]
        context.cb_eval, context.cb_eval_user_data = self._runtime.hook, self._runtime.address  # type: ignore[assignment]

    def set_enabled(self, enabled: bool) -> None:
        """Toggle the hook. While it is disabled, llama.cpp computes each new graph from the original GGUF weights."""
        self._runtime.shared.enabled = enabled
        if self._weights:
            self._weights.release_gguf_pages()

    @property
    def is_validated(self) -> bool:
        """Whether this machine code has already matched llama.cpp's output on this model."""
        with suppress(OSError):
            return self._validation_marker.exists()
        return False

    def mark_validated(self) -> None:
        with suppress(OSError):
            self._validation_marker.touch()
