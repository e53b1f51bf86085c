"""Inexpensive row-wise ops between matmuls. Intercepting them keeps a whole layer in one subgraph."""

import math
import operator
from functools import partial

from serving.engine.kernels import ir
from serving.engine.kernels.ggml import FLOAT16, FLOAT32, INT32, INT64, Node
from serving.engine.kernels.ir import CACHE_LINE, F32, FLOATS, HALVES, I32, I64, LANES, Struct, Value, for_range
from serving.engine.kernels.work_stealing import Kernel, Worker

_SWIGLU = 2  # enum ggml_glu_op


def _is_vectorizable(node: Node) -> Value:
    return node.is_contiguous_f32() & (node.ne[0] % LANES).eq(0)


def _can_compute_binary(node: Node, _: Struct, *, first_param: int = 0) -> Value:
    """Return whether the right operand has the left operand's shape, or is a single row to broadcast."""
    left, right = node.get_source(0), node.get_source(1)
    return ir.all_of(
        *(_is_vectorizable(tensor) & tensor.ne[0].eq(node.ne[0]) for tensor in (node, left, right)),
        right.nrows.eq(node.nrows) | right.nrows.eq(1),
        node["op_params", 0].eq(first_param),
        node.has_no_params_from(1),
        node.has_no_sources_from(2),
    )


def _compute_binary(combine: ir.BinaryOp, node: Node, worker: Worker) -> None:
    left, right, stride = node.get_source(0), node.get_source(1), node.nb[1]
    right_stride = ir.select(right.nrows > 1, stride, 0)
    with worker.parallel_for_rows(node.nrows, node.ne[0]) as row, for_range(0, stride, CACHE_LINE) as offset:
        x, y = (left.data + row * stride + offset).load(FLOATS), (right.data + row * right_stride + offset).load(FLOATS)
        (node.data + row * stride + offset).store(combine(x, y))


def _apply_swiglu(gate: Value, up: Value) -> Value:
    return gate * up / (ir.exp2(gate * -math.log2(math.e)) + 1.0)


def _can_compute_rms_norm(node: Node, _: Struct) -> Value:
    are_vectorizable = _is_vectorizable(node), _is_vectorizable(node.get_source(0))
    return ir.all_of(*are_vectorizable, node.has_no_params_from(1), node.has_no_sources_from(1))


def _compute_rms_norm(node: Node, worker: Worker) -> None:
    source, stride, epsilon = node.get_source(0), node.nb[1], node.get_float_param(0)
    with worker.parallel_for_rows(node.nrows, node.ne[0]) as row:
        squares = ir.Variable(ir.as_value(0.0, FLOATS))
        with for_range(0, stride, CACHE_LINE) as offset:
            x = (source.data + row * stride + offset).load(FLOATS)
            squares.set(squares.get() + x * x)
        mean = ir.all_reduce(operator.add, squares.get()) / node.ne[0].cast(F32)
        scale = ir.as_value(1.0, FLOATS) / ir.call_intrinsic("sqrt", mean + epsilon)
        with for_range(0, stride, CACHE_LINE) as offset:
            (node.data + row * stride + offset).store((source.data + row * stride + offset).load(FLOATS) * scale)


def _can_set_rows(node: Node, _: Struct) -> Value:
    """Return whether the node scatters F32 rows to the cells of an F16 KV cache."""
    source, cells = node.get_source(0), node.get_source(1)
    return ir.all_of(
        node.has_type(FLOAT16),
        node.nrows.eq(node.ne[1]),
        _is_vectorizable(source),
        cells.has_type(INT64),
        cells.ne[0].eq(source.nrows),
        node.has_no_params_from(0),
        node.has_no_sources_from(3),
    )


def _set_rows(node: Node, worker: Worker) -> None:
    source, cells = node.get_source(0), node.get_source(1)
    with worker.parallel_for_rows(source.nrows, source.ne[0]) as row:
        cell = node.data + (cells.data + row * 8).load(I64) * node.nb[1]
        with for_range(0, source.ne[0], LANES) as column:
            (cell + column * 2).store((source.data + row * source.nb[1] + column * 4).load(FLOATS).cast(HALVES))


def is_2d_gather(node: Node) -> Value:
    """Return whether `node` gathers rows of a 2D table by a 1D index tensor."""
    table, indices = node.get_source(0), node.get_source(1)
    checks = node.has_no_params_from(0) & node.has_no_sources_from(2), _is_vectorizable(node)
    return ir.all_of(*checks, table.nrows.eq(table.ne[1]), indices.has_type(INT32), indices.nrows.eq(1))


def _can_get_rows(node: Node, _: Struct) -> Value:
    return is_2d_gather(node) & node.get_source(0).has_type(FLOAT32)


def _get_rows(node: Node, worker: Worker) -> None:
    table, indices = node.get_source(0), node.get_source(1)
    with worker.parallel_for_rows(node.nrows, node.ne[0]) as row, for_range(0, node.nb[1], CACHE_LINE) as offset:
        source = table.data + (indices.data + row * 4).load(I32).cast(I64) * table.nb[1]
        (node.data + row * node.nb[1] + offset).store((source + offset).load(FLOATS))


_can_compute_swiglu = partial(_can_compute_binary, first_param=_SWIGLU)

KERNELS = (
    Kernel("get_rows", "GET_ROWS", 2, _can_get_rows, _get_rows),
    Kernel("add", "ADD", 2, _can_compute_binary, partial(_compute_binary, operator.add)),
    Kernel("mul", "MUL", 2, _can_compute_binary, partial(_compute_binary, operator.mul)),
    Kernel("swiglu", "GLU", 2, _can_compute_swiglu, partial(_compute_binary, _apply_swiglu)),
    Kernel("rms_norm", "RMS_NORM", 1, _can_compute_rms_norm, _compute_rms_norm),
    Kernel("set_rows", "SET_ROWS", 2, _can_set_rows, _set_rows),
)
