"""Small ggml graphs over NumPy arrays, passed through the hook and computed as in llama.cpp."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

from serving.engine.kernels.ggml import FLAG_INPUT, FLOAT16, FLOAT32, INT32, INT64, Tensor, bind_function

_TYPE_IDS = {"float32": FLOAT32, "float16": FLOAT16, "int32": INT32, "int64": INT64}


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class Graph:
    def __init__(self, runtime):
        self._runtime, self._arrays = runtime, []
        self._context = bind_function("ggml_init", c_void_p, _InitParams)(_InitParams(64 << 20))
        self.intercepted_count = 0  # nodes, in the last call to `compute`

    def close(self):
        bind_function("ggml_free", None, c_void_p)(self._context)

    def call_op(self, name, *arguments):
        """Call `ggml_<name>`. Integers are passed as int64, which the C calling convention narrows as needed."""
        types = [c_float if isinstance(x, float) else c_int64 if isinstance(x, int) else c_void_p for x in arguments]
        values = [ctypes.addressof(x) if isinstance(x, Tensor) else x for x in arguments]
        return Tensor.from_address(bind_function(f"ggml_{name}", c_void_p, c_void_p, *types)(self._context, *values))

    def make_tensor(self, array):
        """Return a tensor that shares the memory and strides of `array`."""
        self._arrays.append(array)
        tensor = self.call_op("new_tensor_4d", _TYPE_IDS[array.dtype.name], *(*array.shape[::-1], 1, 1, 1)[:4])
        tensor.data, tensor.flags = array.ctypes.data, FLAG_INPUT
        for axis, stride in enumerate(array.strides[::-1]):
            tensor.nb[axis] = stride
        return tensor

    def make_weights(self, fmt, rows, columns):
        tensor, packed = self.call_op("new_tensor_2d", fmt.type_id, columns, len(rows)), fmt.pack_rows(rows)
        self._arrays += [rows, packed]
        tensor.data, tensor.packed = rows.ctypes.data, packed.ctypes.data
        return tensor

    def compute(self, *results, threads=2):
        graph, initial_count = ctypes.addressof(self.call_op("new_graph")), self._runtime.shared.intercepted_count
        for result in results:
            bind_function("ggml_build_forward_expand", None, c_void_p, c_void_p)(graph, ctypes.addressof(result))
        for index in range(bind_function("ggml_graph_n_nodes", c_int32, c_void_p)(graph)):
            node = bind_function("ggml_graph_node", c_void_p, c_void_p, c_int32)(graph, index)
            assert not self._runtime.hook(node, True, self._runtime.address)
        self.intercepted_count = self._runtime.shared.intercepted_count - initial_count
        compute_graph = bind_function("ggml_graph_compute_with_ctx", c_int32, c_void_p, c_void_p, c_int32)
        assert compute_graph(self._context, graph, threads) == 0
        arrays = [_read_tensor(result) for result in results]
        return arrays if len(arrays) > 1 else arrays[0]


def _read_tensor(tensor):
    data = ctypes.string_at(tensor.data, tensor.nb[3] * tensor.ne[3])
    return np.frombuffer(data, np.float16 if tensor.type == FLOAT16 else np.float32).reshape(tensor.ne[::-1])


def make_random_rows(fmt, rows, columns, rng):
    """Return quantized rows of random bits, except that the F16 scales are finite."""
    blocks = rng.integers(0, 256, (rows, fmt.get_packed_size(32, columns) // 32), np.uint8).view(fmt.gguf_dtype)
    for name in sorted({"d", "dmin"} & set(fmt.gguf_dtype.names)):
        blocks[name] = rng.uniform(-0.01, 0.01, blocks[name].shape).astype(np.float16).view(np.uint16)
    return blocks.view(np.uint8)
