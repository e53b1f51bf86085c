"""Rotary position embedding (RoPE). Sines and cosines are cached across the layers that share them."""

from serving.engine.kernels import ir
from serving.engine.kernels.ggml import FLOAT32, INT32, Node
from serving.engine.kernels.ir import CACHE_LINE, F32, FLOATS, I32, I64, LANES, Struct, Value, for_range, if_then
from serving.engine.kernels.work_stealing import Kernel, Worker

# Indices into `op_params`. YaRN (`ext_factor`) and multimodal sections fall back to llama.cpp.
_N_DIMS, _MODE, _FREQ_BASE, _FREQ_SCALE, _EXT_FACTOR, _ATTN_FACTOR, _SECTIONS = 1, 2, 5, 6, 7, 8, 11
_MODE_NORMAL, _MODE_NEOX = 0, 2  # a pair is two adjacent elements, or one element from each half of the head
_CACHE_KEY_PARAMS = _N_DIMS, _FREQ_BASE, _FREQ_SCALE, _ATTN_FACTOR


def _can_compute_rope(node: Node, shared: Struct) -> Value:
    heads, positions, mode = node.get_source(0), node.get_source(1), node["op_params", _MODE]
    return ir.all_of(
        heads.has_type(FLOAT32),
        node.has_type(FLOAT32),
        positions.has_type(INT32),
        node.ne[3].eq(1),
        (node.ne[0] % (2 * LANES)).eq(0),
        node["op_params", _N_DIMS].cast(I64).eq(node.ne[0]),
        mode.eq(_MODE_NORMAL) | mode.eq(_MODE_NEOX),
        node["op_params", _EXT_FACTOR].eq(0),
        node.has_no_params_from(_SECTIONS),
        node.has_no_sources_from(3),
        node.ne[2] * node.ne[0] * 4 <= shared["buffer_size"],
    )


def _plan_rope(node: Node, shared: Struct) -> None:
    with if_then(shared["last_rope"].ne(0)):
        previous = Node(shared["last_rope"])
        same_sources = [previous["src", index].eq(node["src", index]) for index in (1, 2)]
        same_params = [previous.get_param(index).eq(node.get_param(index)) for index in _CACHE_KEY_PARAMS]
        node.metadata["reuse_cache"] = ir.all_of(*same_sources, *same_params).cast(I64)
    shared["last_rope"] = node.address


def _fill_rope_cache(node: Node, worker: Worker) -> None:
    """Write one row per token: the cosine of each pair's angle, followed by the sines."""
    positions, freq_factors, pair_count = node.get_source(1), node["src", 2], node.ne[0] // 2
    ratio = ir.call_intrinsic("pow", node.get_float_param(_FREQ_BASE), ir.as_value(-1.0, F32) / pair_count.cast(F32))
    with worker.parallel_for_rows(node.ne[2], pair_count * 32) as token:
        theta = ir.Variable((positions.data + token * 4).load(I32).cast(F32))
        with for_range(0, pair_count) as pair:
            angle = ir.Variable(theta.get())
            with if_then(freq_factors.ne(0)):
                angle.set(angle.get() / (Node(freq_factors).data + pair * 4).load(F32))
            for half, name in enumerate(("cos", "sin")):
                entry = ir.call_intrinsic(name, angle.get() * node.get_float_param(_FREQ_SCALE))
                entry *= node.get_float_param(_ATTN_FACTOR)
                (worker.shared["rope_cache"] + ((token * 2 + half) * pair_count + pair) * 4).store(entry)
            theta.set(theta.get() * ratio)


def _compute_rope(node: Node, worker: Worker) -> None:
    with if_then(node.metadata["reuse_cache"].eq(0)):
        _fill_rope_cache(node, worker)
    heads, half_size = node.get_source(0), node.ne[0] * 2
    mode, cache = node.get_param(_MODE), worker.shared["rope_cache"]
    with worker.parallel_for_rows(node.ne[2], node.ne[0] * node.ne[1]) as token, for_range(0, node.ne[1]) as head:
        src, dst = (tensor.data + token * tensor.nb[2] + head * tensor.nb[1] for tensor in (heads, node))
        with for_range(0, half_size, CACHE_LINE) as offset:
            cos, sin = ((cache + (token * 2 + n) * half_size + offset).load(FLOATS) for n in range(2))
            with if_then(mode.eq(_MODE_NEOX)):
                x, y = (src + offset).load(FLOATS), (src + half_size + offset).load(FLOATS)
                (dst + offset).store(x * cos - y * sin)
                (dst + half_size + offset).store(x * sin + y * cos)
            with if_then(mode.eq(_MODE_NORMAL)):
                pairs = (src + offset * 2).load(ir.Vector(F32, 2 * LANES))
                x, y = (pairs.shuffle(range(n, 2 * LANES, 2)) for n in range(2))
                indices = (lane // 2 + lane % 2 * LANES for lane in range(2 * LANES))
                (dst + offset * 2).store((x * cos - y * sin).shuffle(indices, x * sin + y * cos))


KERNEL = Kernel("rope", "ROPE", 2, _can_compute_rope, _compute_rope, _plan_rope)
