"""Bindings to the structures and functions of ggml, llama.cpp's tensor library."""

import ctypes
from ctypes import c_char, c_char_p, c_int32, c_int64, c_void_p
from functools import cache
from itertools import count
from typing import Any

import llama_cpp

from serving.engine.kernels.ir import F32, Struct, Value, all_of

FLOAT32, FLOAT16, INT32, INT64 = 0, 1, 26, 27  # enum ggml_type
FLAG_INPUT, FLAG_COMPUTE = 1, 16  # enum ggml_tensor_flag
MAX_SOURCES = 10
SAVED_PARAM_COUNT = 6  # the `op_params` entries that a custom op overwrites


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),  # dimensions, innermost first
        ("nb", c_int64 * 4),  # strides in bytes
        ("op", c_int32),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * MAX_SOURCES),
        ("view_src", c_void_p),
        ("view_offs", c_int64),
        ("data", c_void_p),
        ("name", c_char * 64),
        ("extra", c_void_p),
        ("packed", c_void_p),  # ggml's padding, reused for the address of the packed weights
    )


class NodeMetadata(ctypes.Structure):
    """Overwrites the `name` field of a node that the hook intercepts."""

    _fields_ = (
        ("op_params", c_int32 * SAVED_PARAM_COUNT),
        ("kernel", c_void_p),
        ("next", c_void_p),  # the next node of the subgraph
        ("next_weights", c_void_p),  # for a matmul, the weights of the next matmul
        ("reuse_cache", c_int64),  # whether an earlier node computed the same quantized activations or RoPE cache
    )


def bind_function(name: str, return_type: Any, *parameter_types: Any) -> Any:
    return ctypes.CFUNCTYPE(return_type, *parameter_types)((name, llama_cpp.llama_cpp._lib))


@cache
def get_op_id(name: str) -> int:
    """Return the `enum ggml_op` value of the op `name`."""
    get_op_name = bind_function("ggml_op_name", c_char_p, c_int32)
    return next(op_id for op_id in count() if get_op_name(op_id) == name.encode())


class Node(Struct):
    """Emits accesses to the `Tensor` at `address`."""

    def __init__(self, address: Value) -> None:
        super().__init__(Tensor, address)
        self.data = self["data"]
        self.ne, self.nb = ([self[name, axis] for axis in range(4)] for name in ("ne", "nb"))
        self.nrows = self.ne[1] * self.ne[2] * self.ne[3]
        self.metadata = Struct(NodeMetadata, self.get_address("name"))

    def get_source(self, index: int) -> "Node":
        return Node(self["src", index])

    def has_no_sources_from(self, start: int) -> Value:
        return all_of(*(self["src", index].eq(0) for index in range(start, MAX_SOURCES)))

    def has_no_params_from(self, start: int) -> Value:
        return all_of(*(self["op_params", index].eq(0) for index in range(start, 16)))

    def get_param(self, index: int) -> Value:
        """Return the original `op_params[index]` of an intercepted node."""
        return (self.metadata if index < SAVED_PARAM_COUNT else self)["op_params", index]

    def get_float_param(self, index: int) -> Value:
        return self.get_param(index).bitcast(F32)

    def has_type(self, type_id: int) -> Value:
        """Return whether the tensor has type `type_id` and contiguous rows."""
        return self["type"].eq(type_id) & self.nb[0].eq({FLOAT16: 2, INT64: 8}.get(type_id, 4))

    def is_packed(self, type_id: int) -> Value:
        return self["type"].eq(type_id) & self["packed"].ne(0)

    def is_contiguous_f32(self) -> Value:
        return all_of(self.has_type(FLOAT32), *(self.nb[n + 1].eq(self.nb[n] * self.ne[n]) for n in range(3)))
