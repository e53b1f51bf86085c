"""Matrix multiplication of quantized weights by a batch of activations.

Activations are first quantized to int8 in groups of 32 columns, and packed into panels of `isa.tile_tokens` tokens.
Each job then multiplies one tile of weight rows by the panels while it prefetches the next tile. The first panel
decodes the tile, and caches the result for the other panels. A token's summation order is independent of the batch.
"""

import math
import operator
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import product

from serving.engine.kernels import ir
from serving.engine.kernels.formats import GROUP_QUADS, GROUP_SIZE, TILE_ROWS, Block, Format
from serving.engine.kernels.ggml import Node
from serving.engine.kernels.ir import CACHE_LINE, F32, FLOATS, I32, INTS, LANES, Value, Variable, for_range, if_then
from serving.engine.kernels.isa import InstructionSet
from serving.engine.kernels.work_stealing import Kernel, Worker

# An activation record is a group's quants, its scale, and corrections for the weights' zero point or minimum.
_SCALE_OFFSET, _CORRECTION_OFFSET = GROUP_SIZE, GROUP_SIZE + 4
_L2_BLOCK_BYTES = 512 << 10  # of activation records per job, to fit in the L2 cache
_DECODED_WORDS = GROUP_QUADS + 2  # per group and row: the quants, and two scales or a scale and a minimum
_SLICE_GROUPS = 16  # groups per K-slice, so that its decoded weights fit in the L1 cache
_MIN_PANELS_TO_CACHE = 3
_PREFETCH_BYTES = 10 << 10  # the prefetch distance for weights
_SUMS_STRIDE = 4 * TILE_ROWS  # bytes of partial sums per token

_Decoder = Callable[[int], Value]  # returns one of the `_DECODED_WORDS` words of a group, for 16 rows


class _WeightMode(Enum):
    DECODE = auto()
    DECODE_AND_CACHE = auto()
    CACHED = auto()


def make_kernel(isa: InstructionSet, fmt: Format) -> Kernel:
    can_compute, compute = partial(_can_compute_matmul, fmt), partial(_compute_matmul, isa, fmt)
    return Kernel(f"{fmt.name}.matmul", "MUL_MAT", 2, can_compute, compute, _plan_matmul)


def _get_record_size(fmt: Format) -> int:
    return _CORRECTION_OFFSET + 4 * fmt.scale_count


def _can_compute_matmul(fmt: Format, node: Node, shared: ir.Struct) -> Value:
    weights, activations = node.get_source(0), node.get_source(1)
    return ir.all_of(
        weights.is_packed(fmt.type_id),
        activations.is_contiguous_f32(),
        node.is_contiguous_f32(),
        node.has_no_sources_from(2),
        node.has_no_params_from(1),  # hints and input precision; param 0 is the accumulator precision, always F32 here
        activations.nrows * activations.ne[0] // GROUP_SIZE * _get_record_size(fmt) <= shared["buffer_size"],
        activations.nrows * _SUMS_STRIDE <= shared["buffer_size"],
    )


def _plan_matmul(node: Node, shared: ir.Struct) -> None:
    with if_then(shared["last_matmul"].ne(0)):
        previous = Node(shared["last_matmul"])
        previous.metadata["next_weights"] = node["src", 0]
        can_reuse = previous["src", 1].eq(node["src", 1]) & previous.metadata["kernel"].eq(node.metadata["kernel"])
        node.metadata["reuse_cache"] = can_reuse.cast(ir.I64)
    shared["last_matmul"] = node.address


class _Panels:
    """The activation records of a batch, ordered by panel, then by group, then by token."""

    def __init__(self, isa: InstructionSet, fmt: Format, activations: Node, address: Value) -> None:
        self.token_count, self.group_count = activations.nrows, activations.ne[0] // GROUP_SIZE
        self.count = ir.ceil_div(self.token_count, isa.tile_tokens)
        self._address, self.record_size = address, _get_record_size(fmt)
        self.size = self.token_count * self.group_count * self.record_size

    def get_address(self, first_token: Value, token_count: Value, group: Value) -> Value:
        return self._address + (first_token * self.group_count + group * token_count) * self.record_size


def _compute_matmul(isa: InstructionSet, fmt: Format, node: Node, worker: Worker) -> None:
    weights, activations = node.get_source(0), node.get_source(1)
    panels = _Panels(isa, fmt, activations, worker.shared["activations"])
    panel_jobs = ir.ceil_div(panels.group_count, LANES)
    with if_then(node.metadata["reuse_cache"].eq(0)), worker.parallel_for(panels.count * panel_jobs) as job:
        start, stop = ir.split_range(panels.token_count, job // panel_jobs, panels.count)
        group = job % panel_jobs * LANES
        with for_range(start, stop) as token:
            src = activations.data + token * activations.nb[1] + group * (4 * GROUP_SIZE)
            dst = panels.get_address(start, stop - start, group) + (token - start) * panels.record_size
            arguments = src, ir.minimum(panels.group_count - group, LANES), dst, (stop - start) * panels.record_size
            ir.call_noinline(f"{fmt.name}.quantize", partial(_quantize_groups, fmt), *arguments)

    tile_count, tile_size = ir.ceil_div(node.ne[0], TILE_ROWS), weights.nb[1] * TILE_ROWS
    pass_count = ir.minimum(ir.ceil_div(panels.size, _L2_BLOCK_BYTES), panels.count)
    last_job = worker.get_partition(pass_count * tile_count)[1] - 1
    next_op_tile = _get_next_matmul_tile(node, worker)
    with worker.parallel_for(pass_count * tile_count) as job:
        next_tile = ir.select(job.eq(last_job), next_op_tile, weights["packed"] + (job + 1) % tile_count * tile_size)
        panel_range = ir.split_range(panels.count, job // tile_count, pass_count)
        _multiply_tile(isa, fmt, node, worker, panels, panel_range, job % tile_count, next_tile)


def _multiply_tile(
    isa: InstructionSet,
    fmt: Format,
    node: Node,
    worker: Worker,
    panels: _Panels,
    panel_range: tuple[Value, Value],
    tile: Value,
    next_tile: Value,
) -> None:
    """Multiply tile index `tile` by `panel_range`, one K-slice at a time, and prefetch the address `next_tile`."""
    (start, stop), weights, width = panel_range, node.get_source(0), LANES * isa.row_vectors
    group_bytes, use_cache = fmt.packed_dtype.itemsize // fmt.group_count, stop - start >= _MIN_PANELS_TO_CACHE
    size, calls_per_slice = panels.group_count * group_bytes, (stop - start) * (TILE_ROWS // width)
    address = weights["packed"] + tile * size
    slice_count = ir.select(calls_per_slice > 1, ir.ceil_div(panels.group_count, _SLICE_GROUPS), 1)
    prefetch_step = ir.ceil_div(ir.as_value(group_bytes), calls_per_slice)
    prefetch_address = Variable(address + ir.minimum(size, _PREFETCH_BYTES))
    with for_range(0, slice_count) as k, for_range(0, TILE_ROWS, width) as row, for_range(start, stop) as panel:
        block_range = ir.split_range(panels.group_count // fmt.group_count, k, slice_count)
        low, high = (bound * fmt.group_count for bound in block_range)
        first, last = ir.split_range(panels.token_count, panel, panels.count)
        sums, remaining_rows = worker["sums"] + (first * TILE_ROWS + row) * 4, node.ne[0] - tile * TILE_ROWS - row
        dst, is_last_slice = node.data + first * node.nb[1] + (tile * TILE_ROWS + row) * 4, high.eq(panels.group_count)
        writes_dst = is_last_slice & (remaining_rows >= width)
        arguments = (
            *(address + low * group_bytes, row, worker["decoded"], high - low),
            *(panels.get_address(first, last - first, low), ir.select(low.eq(0), worker.shared["zeros"], sums)),
            *(ir.select(writes_dst, dst, sums), ir.select(writes_dst, node.nb[1], _SUMS_STRIDE)),
            *(prefetch_address.get(), prefetch_step, address + size, next_tile),
        )
        for mode, condition, min_tokens in (
            (_WeightMode.DECODE, use_cache.eq(0), 1),
            (_WeightMode.DECODE_AND_CACHE, use_cache & panel.eq(start), (isa.tile_tokens + 1) // 2),
            (_WeightMode.CACHED, use_cache & (panel > start), (isa.tile_tokens + 1) // 2),
        ):
            for token_count in range(min_tokens, isa.tile_tokens + 1):
                with if_then(condition & (last - first).eq(token_count)):
                    body = partial(_emit_microkernel, isa, fmt, mode, token_count)
                    ir.call_noinline(f"{fmt.name}.{mode.name}.{token_count}", body, *arguments)
        prefetch_address.set(prefetch_address.get() + prefetch_step * (high - low))
        is_edge_tile = is_last_slice & (remaining_rows < width)
        with if_then(is_edge_tile), for_range(0, last - first) as token, for_range(0, remaining_rows * 4, 4) as offset:
            (dst + token * node.nb[1] + offset).store((sums + token * _SUMS_STRIDE + offset).load(F32))


def _get_next_matmul_tile(node: Node, worker: Worker) -> Value:
    """Return the address of the first tile of this thread's partition in the next matmul."""
    weights = Node(ir.select(node.metadata["next_weights"].ne(0), node.metadata["next_weights"], node["src", 0]))
    base, tile_count = weights["packed"], ir.ceil_div(weights.ne[1], TILE_ROWS)
    return base + worker.get_partition(tile_count)[0] * (weights.nb[1] * TILE_ROWS)


def _quantize_groups(fmt: Format, src: Value, group_count: Value, dst: Value, dst_stride: Value) -> None:
    """Quantize up to 16 groups of one token, computing their scales and corrections with one lane per group."""
    scratch = ir.alloca(FLOATS, (1 + fmt.scale_count) * LANES)  # entries past `group_count` affect only unused lanes

    def load_group(group: Value) -> list[Value]:
        return [(src + group * (4 * GROUP_SIZE) + CACHE_LINE * half).load(FLOATS) for half in range(2)]

    def reduce_groups(combine: ir.BinaryOp, region: int) -> Value:
        vectors = ((scratch + CACHE_LINE * (LANES * region + group)).load(INTS) for group in range(LANES))
        return ir.reduce_vectors(combine, vectors)

    with for_range(0, group_count) as group:
        (scratch + group * CACHE_LINE).store(ir.maximum(*(x.bitcast(INTS) & 0x7FFFFFFF for x in load_group(group))))
    scales = ir.maximum(reduce_groups(ir.maximum, 0).bitcast(FLOATS) * (1 / 127), 1e-30)
    scratch.store(ir.as_value(1.0, FLOATS) / scales)
    with for_range(0, group_count) as group:
        quants = [ir.round_to_int(x * (scratch + group * 4).load(F32)) for x in load_group(group)]
        for half, vector in enumerate(quants):
            (dst + group * dst_stride + LANES * half).store(vector.cast(ir.BYTES))
        for subgroup, vector in enumerate(quants if fmt.scale_count == 2 else [quants[0] + quants[1]]):
            (scratch + (group + LANES * (1 + subgroup)) * CACHE_LINE).store(vector)
    sums = [reduce_groups(operator.add, 1 + subgroup) for subgroup in range(fmt.scale_count)]
    fields = [scales, *(total * -fmt.zero_point if fmt.zero_point else total.cast(FLOATS) * scales for total in sums)]
    for index, vector in enumerate(fields):
        (scratch + CACHE_LINE * index).store(vector)
    with for_range(0, group_count) as group:
        for index in range(len(fields)):
            field_address = dst + group * dst_stride + (_SCALE_OFFSET + 4 * index)
            field_address.store((scratch + group * 4 + CACHE_LINE * index).load(I32))


def _emit_microkernel(isa: InstructionSet, fmt: Format, mode: _WeightMode, token_count: int, *arguments: Value) -> None:
    """Multiply rows of a K-slice by one panel. Prefetch `step` bytes per group, wrapping from `end` to `next_tile`."""
    weights, row, cache, group_count, panel, initial, dst, dst_stride, prefetch_start, step, end, next_tile = arguments
    sums = {
        (token, vector): Variable((initial + (_SUMS_STRIDE * token + CACHE_LINE * vector)).load(FLOATS))
        for token, vector in product(range(token_count), range(isa.row_vectors))
    }
    for token, vector in sums:
        ir.prefetch(dst + dst_stride * token + CACHE_LINE * vector, write=True)
    width = LANES * isa.row_vectors
    min_calls = TILE_ROWS // width * (1 if mode is _WeightMode.DECODE else _MIN_PANELS_TO_CACHE)
    prefetch_count = math.ceil(fmt.packed_dtype.itemsize / (fmt.group_count * min_calls * CACHE_LINE))
    prefetch_stride = ir.ceil_div(step, prefetch_count)
    first_rows = [(ir.as_value(0) if width == TILE_ROWS else row) + LANES * n for n in range(isa.row_vectors)]
    for group, decoders in _iterate_groups(fmt, mode, weights, first_rows, cache, group_count):
        address = prefetch_start + group * step
        address = ir.select(address < end, address, next_tile + address.subtract_pointer(end))
        for index in range(prefetch_count):
            ir.prefetch(address + prefetch_stride * index)
        records = [panel + (group * token_count + token) * _get_record_size(fmt) for token in range(token_count)]
        _accumulate_group(isa, fmt, decoders, records, sums)
    for (token, vector), total in sums.items():
        (dst + dst_stride * token + CACHE_LINE * vector).store(total.get())


def _iterate_groups(
    fmt: Format, mode: _WeightMode, weights: Value, first_rows: list[Value], cache: Value, group_count: Value
) -> Iterator[tuple[Value, list[_Decoder]]]:
    """Emit the loops over a K-slice. Yield the group index, and a decoder for the 16 rows at each of `first_rows`."""

    def get_cache_address(group: Value, vector: int, word: int) -> Value:
        return cache + (group * _DECODED_WORDS + word) * (CACHE_LINE * len(first_rows)) + CACHE_LINE * vector

    def load_cached_word(group: Value, vector: int, word: int) -> Value:
        return get_cache_address(group, vector, word).load(INTS if word < GROUP_QUADS else FLOATS)

    def decode_word(group: Value, vector: int, word: int) -> Value:
        if word < GROUP_QUADS:
            decoded = fmt.decode_quad(blocks[vector], group, word)
        else:
            decoded = (factors[vector] + (group * fmt.factor_count + (word - GROUP_QUADS)) * CACHE_LINE).load(FLOATS)
        if mode is _WeightMode.DECODE_AND_CACHE:
            get_cache_address(first_group + group, vector, word).store(decoded)
        return decoded

    if mode is _WeightMode.CACHED:
        with for_range(0, group_count) as group:
            yield group, [partial(load_cached_word, group, vector) for vector in range(len(first_rows))]
        return
    with for_range(0, group_count // fmt.group_count) as block_index:
        blocks = [Block(fmt, weights + block_index * fmt.packed_dtype.itemsize, row) for row in first_rows]
        factors = [ir.alloca(FLOATS, fmt.group_count * fmt.factor_count) for _ in blocks]
        first_group = block_index * fmt.group_count
        for block, buffer in zip(blocks, factors, strict=True):
            for index, factor in enumerate(fmt.decode_factors(block)):
                (buffer + CACHE_LINE * index).store(factor)
        with for_range(0, fmt.group_count // fmt.unroll) as iteration:
            for group in (iteration * fmt.unroll + index for index in range(fmt.unroll)):
                yield first_group + group, [partial(decode_word, group, vector) for vector in range(len(blocks))]


def _accumulate_group(
    isa: InstructionSet, fmt: Format, rows: list[_Decoder], records: list[Value], sums: dict[tuple[int, int], Variable]
) -> None:
    for subgroup in range(fmt.scale_count):
        offset = _CORRECTION_OFFSET + 4 * subgroup
        biases = [(record + offset).load(I32) if fmt.zero_point else 0 for record in records]
        dots = {(token, vector): isa.make_dot(ir.as_value(biases[token], INTS), fmt.bits) for token, vector in sums}
        for quad in range(GROUP_QUADS * subgroup // fmt.scale_count, GROUP_QUADS * (subgroup + 1) // fmt.scale_count):
            weights = [decode(quad) for decode in rows]
            for (token, vector), dot in dots.items():
                dot.add_products(weights[vector], ir.as_value((records[token] + 4 * quad).load(I32), INTS))
        scales = [decode(GROUP_QUADS + subgroup) for decode in rows]
        for (token, vector), total in sums.items():
            scale = scales[vector] * (records[token] + _SCALE_OFFSET).load(F32)
            total.set(ir.call_intrinsic("fma", dots[token, vector].get_sum().cast(FLOATS), scale, total.get()))
    if not fmt.zero_point:
        minimums = [decode(GROUP_QUADS + 1) for decode in rows]
        for (token, vector), total in sums.items():
            correction = (records[token] + _CORRECTION_OFFSET).load(F32)
            total.set(ir.call_intrinsic("fma", minimums[vector], correction, total.get()))
