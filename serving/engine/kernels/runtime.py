"""The work buffers and thread state of the generated code."""

import ctypes
import mmap

import llama_cpp

from serving.engine.kernels import attention, store
from serving.engine.kernels.compiler import CompiledKernels
from serving.engine.kernels.work_stealing import SharedState, ThreadState

_BUFFER_BYTES = 32 << 20  # fits the quantized activations of 256 tokens by 65,536 columns


class Runtime:
    """Work buffers for one graph at a time, sized for `thread_count` threads and `max_cells` KV cache cells."""

    def __init__(self, code: CompiledKernels, *, thread_count: int, max_cells: int) -> None:
        self._code, self._mappings = code, list[mmap.mmap]()
        self.address = self._allocate_buffer(ctypes.sizeof(SharedState))
        self.shared = shared = SharedState.from_address(self.address)
        shared.activations, shared.rope_cache, shared.zeros = (self._allocate_buffer(_BUFFER_BYTES) for _ in range(3))
        shared.buffer_size, shared.max_cells, shared.enabled = _BUFFER_BYTES, max_cells, True
        shared.workers = self._allocate_buffer(thread_count * ctypes.sizeof(ThreadState))
        for worker in (ThreadState * thread_count).from_address(shared.workers):
            worker.shared, worker.scratch = self.address, self._allocate_buffer(attention.get_scratch_size(max_cells))
            worker.decoded, worker.sums = self._allocate_buffer(_BUFFER_BYTES), self._allocate_buffer(_BUFFER_BYTES)
        self.hook = llama_cpp.ggml_backend_sched_eval_callback(code.hook_address)

    def _allocate_buffer(self, size: int) -> int:
        """Return the address of `size` zeroed bytes, whose pages are committed on first access."""
        self._mappings.append(store.advise_huge_pages(mmap.mmap(-1, size, mmap.MAP_PRIVATE)))
        return store.get_address(self._mappings[-1])
