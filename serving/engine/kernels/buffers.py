"""Overrides of ggml's buffer allocation, for packed weights and for huge pages."""

import ctypes
import mmap
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

from serving.engine.kernels.ggml import Tensor, bind_function

_GetName = CFUNCTYPE(c_void_p, c_void_p)
_AllocBuffer = CFUNCTYPE(c_void_p, c_void_p, c_size_t)
_SetTensor = CFUNCTYPE(None, c_void_p, POINTER(Tensor), c_void_p, c_size_t, c_size_t)
_BUFFER_TYPE_NAME = ctypes.create_string_buffer(b"Packed")


class _BufferType(ctypes.Structure):
    _fields_ = (("get_name", _GetName), ("alloc_buffer", _AllocBuffer), ("other_fields", c_void_p * 8))


class _Buffer(ctypes.Structure):
    """The leading fields of `ggml_backend_buffer`."""

    _fields_ = (("other_fields", c_void_p * 4), ("set_tensor", _SetTensor))


class _Override(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("buffer_type", POINTER(_BufferType)))


class TensorBufferOverride:
    """Makes llama.cpp pass tensors whose names match `patterns` to `on_load`, instead of copying or repacking them."""

    def __init__(self, patterns: list[str], on_load: Callable[[Tensor], None]) -> None:
        def load_tensor(_: int, tensor: Any, data: int, __: int, size: int) -> None:
            on_load(tensor.contents)
            _call_madvise(data, size, mmap.MADV_DONTNEED)  # llama.cpp has faulted in every page of its file mapping

        def allocate_buffer(_: int, size: int) -> int | None:
            """Allocate a regular CPU buffer, whose pages are never accessed."""
            buffer: int | None = cpu_type.alloc_buffer(ctypes.addressof(cpu_type), size)
            if buffer:
                _Buffer.from_address(buffer).set_tensor = set_tensor
            return buffer

        cpu_type, set_tensor = _get_cpu_buffer_type(), _SetTensor(load_tensor)
        get_name = _GetName(lambda _: ctypes.addressof(_BUFFER_TYPE_NAME))
        buffer_type = ctypes.pointer(_BufferType(get_name, _AllocBuffer(allocate_buffer), cpu_type.other_fields))
        overrides = [_Override(pattern.encode(), buffer_type) for pattern in patterns]
        self._overrides = (_Override * (len(overrides) + 1))(*overrides)
        self.address = ctypes.addressof(self._overrides)


@cache
def enable_huge_pages() -> object:
    """Request huge pages for all later ggml CPU buffers. Otherwise each KV cache cell is on a separate page."""

    def allocate_buffer(buffer_type: int, size: int) -> int | None:
        buffer: int | None = original.alloc_buffer(buffer_type, size)
        if buffer:
            _call_madvise(get_base(buffer), size, mmap.MADV_HUGEPAGE)
        return buffer

    original = _BufferType.from_buffer_copy(_get_cpu_buffer_type())
    get_base = bind_function("ggml_backend_buffer_get_base", c_void_p, c_void_p)
    _get_cpu_buffer_type().alloc_buffer = callback = _AllocBuffer(allocate_buffer)
    return callback  # `@cache` keeps it alive


def _get_cpu_buffer_type() -> _BufferType:
    return _BufferType.from_address(bind_function("ggml_backend_cpu_buffer_type", c_void_p)())


def _call_madvise(address: int, size: int, advice: int) -> None:
    madvise = CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("madvise", ctypes.CDLL(None)))
    madvise(address - address % mmap.PAGESIZE, size, advice)
