"""Attention over an F16 KV cache.

A job covers a range of tokens and a range of KV heads. It gathers the cells visible to those tokens, and iterates over
them in chunks: once for the scores, and again after the softmax for the values. Both passes are small F32 GEMMs.

The result is independent of the cell order, which depends on the cache's history. Floating-point sums are normally
order-dependent, since each addition rounds at the magnitude of the partial sum. Here each accumulator starts from a
bias so large that its exponent never changes, so every term is rounded to the same ULP and the additions are exact.
"""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, product

from serving.engine.kernels import ir
from serving.engine.kernels.ggml import FLAG_INPUT, FLOAT16, FLOAT32, INT32, Node
from serving.engine.kernels.ir import CACHE_LINE, F32, FLOATS, I32, INTS, LANES, Value, Variable, for_range, if_then
from serving.engine.kernels.isa import InstructionSet
from serving.engine.kernels.work_stealing import Kernel, Worker

_CHUNK_CELLS = 64
_CHUNK_BYTES = 4 * _CHUNK_CELLS  # with one 32-bit element per cell
_MAX_TOKENS = 32  # per job: each token has one bit in a 32-bit mask
_MAX_QUERIES = 96  # per job
_MAX_HEAD_DIM = 256
_SPAN_DIM = 64  # head elements loaded at a time, and therefore the minimum head dimension
_F16_NEG_INF = -1024  # the bit pattern, as an int16
_FIXED_ONE = 2.0**28  # 1.0 in the fixed-point format in which softmax weights are summed
_MAX_TRUNCATION_ERROR = 2**20 / _FIXED_ONE  # of that format, over a million cells


def make_kernel(isa: InstructionSet) -> Kernel:
    return Kernel("attention", "FLASH_ATTN_EXT", 4, _can_compute_attention, partial(_compute_attention, isa))


def get_scratch_size(max_cells: int) -> int:
    """Return the scratch buffer size per thread in bytes. A job accesses only the pages that it uses."""
    fixed_floats = _CHUNK_CELLS * _MAX_HEAD_DIM + _MAX_QUERIES * (2 * _MAX_HEAD_DIM + 2)
    return 4 * (fixed_floats + (max_cells + 3 * _CHUNK_CELLS) * (3 + 2 * _MAX_QUERIES))


def _can_compute_attention(node: Node, shared: ir.Struct) -> Value:
    q, k, v, mask = map(node.get_source, range(4))
    has_valid_cells = Variable(node["src", 5].eq(0))
    with if_then(node["src", 5].ne(0)):
        cells = node.get_source(5)
        has_valid_cells.set(ir.all_of(cells.has_type(INT32), cells.ne[0].eq(mask.ne[0]), cells.ne[1].eq(q.ne[3])))
    return ir.all_of(
        has_valid_cells.get(),
        q.has_type(FLOAT32),
        node.has_type(FLOAT32),
        *(cache.has_type(FLOAT16) & cache.ne[3].eq(1) for cache in (k, v)),
        *((dim % LANES).eq(0) & (dim >= _SPAN_DIM) & (dim <= _MAX_HEAD_DIM) for dim in (k.ne[0], v.ne[0])),
        k.ne[2].eq(v.ne[2]),
        q.ne[2] <= k.ne[2] * _MAX_QUERIES,
        # Without ALiBi, an input mask from llama.cpp contains only 0 and -inf.
        mask.has_type(FLOAT16) & (mask["flags"] & FLAG_INPUT).ne(0),
        mask.ne[2].eq(1) & mask.ne[3].eq(q.ne[3]),
        (mask.ne[0] % LANES).eq(0) & (mask.ne[0] <= shared["max_cells"]),
        node["op_params", 1].eq(0),  # ALiBi
        node["op_params", 2].eq(0),  # logit softcap; param 3 is the accumulator precision, always F32 here
        node.has_no_params_from(4),
        node["src", 4].eq(0),  # attention sinks
        node.has_no_sources_from(6),
    )


def _compute_attention(isa: InstructionSet, node: Node, worker: Worker) -> None:
    q, k = node.get_source(0), node.get_source(1)
    token_count, stream_count, head_count = q.ne[1], q.ne[3], k.ne[2]
    gqa_ratio = q.ne[2] // head_count
    token_blocks = ir.ceil_div(token_count, ir.minimum(ir.as_value(_MAX_QUERIES) // gqa_ratio, _MAX_TOKENS))
    # With few queries, attention is memory-bound. A cell's heads are contiguous, so a job covers several of them.
    heads_per_job = ir.maximum(ir.as_value(_MAX_TOKENS) // (ir.ceil_div(token_count, token_blocks) * gqa_ratio), 1)
    head_blocks = ir.ceil_div(head_count, heads_per_job)
    head_blocks = ir.maximum(head_blocks, ir.ceil_div(worker["thread_count"] * 2, stream_count * token_blocks))
    head_blocks = ir.minimum(head_blocks, head_count)
    with worker.parallel_for(head_blocks * stream_count * token_blocks) as index:
        head_block, token_block = index // (stream_count * token_blocks), index % token_blocks
        stream, tokens = index // token_blocks % stream_count, ir.split_range(token_count, token_block, token_blocks)
        job = _AttentionJob(node, worker, stream, tokens, ir.split_range(head_count, head_block, head_blocks))
        job.compute_scores(isa)
        job.apply_softmax()
        job.accumulate_values(isa)


class _AttentionJob:
    """One attention job. Its queries are indexed by KV head, then token, then query head within the GQA group."""

    def __init__(
        self, node: Node, worker: Worker, stream: Value, tokens: tuple[Value, Value], heads: tuple[Value, Value]
    ) -> None:
        self._node, self._stream = node, stream
        self._q, self._k, self._v, self._mask = map(node.get_source, range(4))
        self._first_token, self._token_count = tokens[0], tokens[1] - tokens[0]
        self._first_head, self._head_count = heads[0], heads[1] - heads[0]
        self._gqa_ratio = self._q.ne[2] // self._k.ne[2]
        self._queries_per_head = self._token_count * self._gqa_ratio
        self._v_stride = ir.ceil_div(self._v.ne[0], _CHUNK_CELLS) * _CHUNK_BYTES  # bytes per row of values or sums
        self._list_size = (ir.ceil_div(self._mask.ne[0], _CHUNK_CELLS) + 2) * _CHUNK_BYTES
        sizes = [_CHUNK_BYTES * _MAX_HEAD_DIM, *[4 * _MAX_QUERIES * _MAX_HEAD_DIM] * 2, 8 * _MAX_QUERIES]
        (
            self._kv_f32,  # one head's keys or values for one chunk
            self._scaled_q,
            self._sums,
            self._query_stats,  # per query: the accumulator bias and the softmax denominator
            self._cells,
            self._cell_masks,  # per cell: a bitmask of the tokens that attend to it
            self._chunk_masks,
            self._absmax,  # per head and cell: the maximum absolute value in the V row
        ) = accumulate([*sizes, *[self._list_size] * 3], operator.add, initial=worker["scratch"])
        self._scores = self._absmax + self._head_count * self._list_size  # indexed by chunk, query and cell
        self._cell_count = self._gather_cells()
        self._chunk_count = ir.ceil_div(self._cell_count, _CHUNK_CELLS)

    def compute_scores(self, isa: InstructionSet) -> None:
        q, k, v = self._q, self._k, self._v
        stride, scale = k.ne[0] * 4, self._node.get_float_param(0) * math.log2(math.e)
        with self._iterate_queries() as (query, _, token, head), for_range(0, stride, CACHE_LINE) as offset:
            row = q.data + self._stream * q.nb[3] + head * q.nb[2] + token * q.nb[1]
            (self._scaled_q + query * stride + offset).store((row + offset).load(FLOATS) * scale)
        with for_range(0, _CHUNK_CELLS) as index, for_range(0, k.ne[0] * 2, CACHE_LINE) as offset:
            for cache in k, v:
                ir.prefetch(self._get_row(cache, ir.as_value(0), index) + offset, cache_level=2)
        with for_range(0, self._chunk_count) as chunk, for_range(0, self._head_count) as head:
            with for_range(0, self._get_chunk_length(chunk), LANES) as index:
                first = chunk * _CHUNK_CELLS + index
                _transpose_rows(self._get_rows(k, head, first), k.ne[0], self._kv_f32 + index * 4)
                self._get_absmax_address(head, first).store(_compute_absmax(self._get_rows(v, head, first), v.ne[0]))
            with self._iterate_tiles(isa, chunk, head, k, v) as (query, count, prefetch):
                operands = self._scaled_q + query * stride, stride, self._kv_f32, ir.as_value(_CHUNK_BYTES)
                _call_gemm(isa, count, False, *operands, self._get_scores_address(chunk, query), k.ne[0], *prefetch)

    def apply_softmax(self) -> None:
        """Convert the scores to unnormalized weights, and initialize the accumulators to their bias."""
        with self._iterate_queries() as (query, head, token, _):
            token_bit = (ir.as_value(1) << token - self._first_token).cast(I32)
            denominator, bound = self._compute_weights(query, head, token_bit)
            # The bias is 1.5 times a power of two, and no partial sum can move it to an adjacent power of two.
            bias = ((bound * 1.125).bitcast(I32) & 0x7F800000).bitcast(F32) * 6.0
            (self._query_stats + query * 8).store(bias)
            (self._query_stats + query * 8 + 4).store(denominator)
            with for_range(0, self._v_stride, CACHE_LINE) as offset:
                (self._sums + query * self._v_stride + offset).store(ir.as_value(bias, FLOATS))

    def _compute_weights(self, query: Value, head: Value, token_bit: Value) -> tuple[Value, Value]:
        """Return the sum of the weights and a bound on the weighted sums of values, both summed in fixed point."""
        maxima = Variable(ir.as_value(-math.inf, FLOATS)), Variable(ir.as_value(2.0**-24, FLOATS))
        with for_range(0, self._chunk_count) as chunk, if_then((self._get_chunk_mask(chunk) & token_bit).ne(0)):
            for visible, *vectors in self._load_chunk(query, head, chunk, token_bit):
                for maximum, vector in zip(maxima, vectors, strict=True):
                    maximum.set(ir.select(visible, ir.maximum(vector, maximum.get()), maximum.get()))
        max_score, max_value = (ir.all_reduce(ir.maximum, maximum.get()) for maximum in maxima)
        totals = [Variable(ir.as_value(0, ir.LONGS)) for _ in maxima]
        value_scale = ir.as_value(_FIXED_ONE, FLOATS) / max_value
        with for_range(0, self._chunk_count) as chunk:
            scores, is_visible = self._get_scores_address(chunk, query), (self._get_chunk_mask(chunk) & token_bit).ne(0)
            with if_then(is_visible):
                chunk_sums = [ir.as_value(0, INTS) for _ in totals]
                for index, (visible, score, absmax) in enumerate(self._load_chunk(query, head, chunk, token_bit)):
                    # Setting the weight's lowest mantissa bit prevents rounding ties when products are accumulated.
                    weight = (ir.exp2(score - max_score).bitcast(INTS) | 1).bitcast(FLOATS)
                    (scores + CACHE_LINE * index).store(ir.select(visible, weight, 0.0))
                    for n, term in enumerate((weight * _FIXED_ONE, weight * absmax * value_scale)):
                        chunk_sums[n] += ir.select(visible, term, 0.0).cast(INTS)
                for total, chunk_sum in zip(totals, chunk_sums, strict=True):
                    total.set(total.get() + chunk_sum.cast(ir.LONGS))
            with if_then(is_visible.eq(0)):
                scores.store(ir.as_value(0.0, ir.Vector(F32, _CHUNK_CELLS)))
        weight_sum, bound = (ir.reduce_lanes("add", total.get()).cast(F32) * (1 / _FIXED_ONE) for total in totals)
        weight_sum, bound = ir.maximum(weight_sum, 1.0), bound + _MAX_TRUNCATION_ERROR
        return weight_sum, bound * ir.reduce_lanes("umax", max_value.bitcast(INTS)).bitcast(F32)

    def accumulate_values(self, isa: InstructionSet) -> None:
        node, v, stride = self._node, self._v, self._v_stride
        with for_range(0, self._chunk_count) as chunk, for_range(0, self._head_count) as head:
            with _iterate_spans(v.ne[0], _SPAN_DIM) as start, for_range(0, self._get_chunk_length(chunk)) as index:
                row = self._get_row(v, head, chunk * _CHUNK_CELLS + index)
                halves = (row + start * 2).load(ir.Vector(ir.F16, _SPAN_DIM))
                (self._kv_f32 + index * stride + start * 4).store(halves.cast(ir.Vector(F32, _SPAN_DIM)))
            with self._iterate_tiles(isa, chunk, head, v) as (query, count, prefetch):
                operands = self._get_scores_address(chunk, query), ir.as_value(_CHUNK_BYTES), self._kv_f32, stride
                sums = self._sums + query * stride
                _call_gemm(isa, count, True, *operands, sums, self._get_chunk_length(chunk), *prefetch)
        with self._iterate_queries() as (query, _, token, head):
            bias, denominator = ((self._query_stats + query * 8 + offset).load(F32) for offset in (0, 4))
            scale = ir.as_value(1.0, F32) / denominator
            row = node.data + self._stream * node.nb[3] + token * node.nb[2] + head * node.nb[1]
            with for_range(0, v.ne[0] * 4, CACHE_LINE) as offset:
                (row + offset).store(((self._sums + query * stride + offset).load(FLOATS) - bias) * scale)

    def _gather_cells(self) -> Value:
        """List the cells visible to any token of the job, pad the list with masked cells, and return the count."""
        mask, count = self._mask, Variable(ir.as_value(0))
        rows = mask.data + self._stream * mask.nb[3] + self._first_token * mask.nb[1]
        scratch = ir.alloca(INTS, 2)
        with for_range(0, mask.ne[0], LANES) as first:
            masks, cells = Variable(ir.as_value(0, INTS)), Variable(ir.get_lane_indices() + first.cast(I32))
            with for_range(0, self._token_count) as token:
                visible = (rows + token * mask.nb[1] + first * 2).load(ir.SHORTS).ne(_F16_NEG_INF)
                masks.set(ir.select(visible, masks.get() | (ir.as_value(1) << token).cast(I32), masks.get()))
            with if_then(self._node["src", 5].ne(0)):
                indices = self._node.get_source(5)
                cells.set((indices.data + self._stream * indices.nb[1] + first * 4).load(INTS))
            masks.set(ir.select(cells.get() >= 0, masks.get(), 0))
            visible_lanes = masks.get().ne(0).bitcast(ir.I16)
            with if_then(visible_lanes.eq(-1)):
                self._store_cells(count.get(), cells.get(), masks.get())
                count.set(count.get() + LANES)
            with if_then(visible_lanes.ne(-1) & visible_lanes.ne(0)):
                scratch.store(cells.get().shuffle(range(2 * LANES), masks.get()))
                with for_range(0, CACHE_LINE, 4) as offset:
                    cell, cell_mask = (scratch + offset).load(I32), (scratch + CACHE_LINE + offset).load(I32)
                    self._store_cells(count.get(), cell, cell_mask)
                    count.set(count.get() + cell_mask.ne(0).cast(ir.I64))
        with for_range(0, _CHUNK_CELLS, LANES) as index:
            self._store_cells(count.get() + index, ir.as_value(0, INTS), ir.as_value(0, INTS))
        with for_range(0, ir.ceil_div(count.get(), _CHUNK_CELLS)) as chunk:
            cell_masks = (self._cell_masks + chunk * _CHUNK_BYTES).load(ir.Vector(I32, _CHUNK_CELLS))
            (self._chunk_masks + chunk * 4).store(ir.reduce_lanes("or", cell_masks))
        return count.get()

    def _store_cells(self, index: Value, cells: Value, masks: Value) -> None:
        (self._cells + index * 4).store(cells)
        (self._cell_masks + index * 4).store(masks)

    @contextmanager
    def _iterate_queries(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yield each query's index and KV head within the job, and its token and query head within the node."""
        ratio = self._gqa_ratio
        with for_range(0, self._head_count) as head, for_range(0, self._token_count) as token, for_range(0, ratio) as n:
            query = (head * self._token_count + token) * ratio + n
            yield query, head, self._first_token + token, (self._first_head + head) * ratio + n

    @contextmanager
    def _iterate_tiles(
        self, isa: InstructionSet, chunk: Value, head: Value, *caches: Node
    ) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Yield the first query, query count and prefetch arguments of each register tile that attends to `chunk`.

        Only the first such tile prefetches from `caches`: the next head, or after the last head the next chunk.
        """
        is_last, tile_count = (head + 1).eq(self._head_count), ir.ceil_div(self._queries_per_head, isa.tile_queries)
        next_chunk = ir.select(is_last, (chunk + 1) % self._chunk_count, chunk)
        next_head = ir.select(is_last, head * 0, head + 1)
        cells = Variable(self._cells + next_chunk * _CHUNK_BYTES)
        layouts = [value for cache in caches for value in (self._get_head_address(cache, next_head), cache.nb[1])]
        with for_range(0, tile_count) as tile:
            start, stop = ir.split_range(self._queries_per_head, tile, tile_count)
            mask = (ir.as_value(2) << (stop - 1) // self._gqa_ratio) - (ir.as_value(1) << start // self._gqa_ratio)
            with if_then((self._get_chunk_mask(chunk) & mask.cast(I32)).ne(0)):
                yield head * self._queries_per_head + start, stop - start, [cells.get(), *layouts]
                cells.set(0)

    def _load_chunk(self, query: Value, head: Value, chunk: Value, token_bit: Value) -> Iterator[tuple[Value, ...]]:
        """Yield the visibility, score and absmax vectors of each 16 cells of `chunk`."""
        for offset in range(0, _CHUNK_BYTES, CACHE_LINE):
            visible = ((self._cell_masks + chunk * _CHUNK_BYTES + offset).load(INTS) & token_bit).ne(0)
            scores = (self._get_scores_address(chunk, query) + offset).load(FLOATS)
            yield visible, scores, (self._get_absmax_address(head, chunk * _CHUNK_CELLS) + offset).load(FLOATS)

    def _get_head_address(self, cache: Node, head: Value) -> Value:
        return cache.data + (self._first_head + head) * cache.nb[2]

    def _get_row(self, cache: Node, head: Value, index: Value) -> Value:
        return self._get_head_address(cache, head) + (self._cells + index * 4).load(I32).cast(ir.I64) * cache.nb[1]

    def _get_rows(self, cache: Node, head: Value, first: Value) -> list[Value]:
        return [self._get_row(cache, head, first + index) for index in range(LANES)]

    def _get_chunk_length(self, chunk: Value) -> Value:
        return ir.minimum(self._cell_count - chunk * _CHUNK_CELLS, _CHUNK_CELLS)

    def _get_chunk_mask(self, chunk: Value) -> Value:
        return (self._chunk_masks + chunk * 4).load(I32)

    def _get_absmax_address(self, head: Value, index: Value) -> Value:
        return self._absmax + head * self._list_size + index * 4

    def _get_scores_address(self, chunk: Value, query: Value) -> Value:
        return self._scores + (chunk * self._head_count * self._queries_per_head + query) * _CHUNK_BYTES


@contextmanager
def _iterate_spans(length: Value, step: int) -> Iterator[Value]:
    """Yield the start of each span of `step` elements in `length`. The last span may overlap the previous one."""
    with for_range(0, length, step) as start:
        yield ir.minimum(start, length - step)


def _transpose_rows(rows: list[Value], length: Value, dst: Value) -> None:
    """Convert 16 F16 `rows` to F32, one row per lane. The shuffles move 32-bit words, so two columns at a time."""
    with _iterate_spans(length, 2 * LANES) as start:
        matrix = [(row + start * 2).load(INTS) for row in rows]
        for width, distance in (1, 2), (1, 1), (4, 8), (4, 4):  # 4x4 blocks of words, then the 4x4 matrix of blocks
            for low in (index for index in range(LANES) if not index & distance):
                pair = matrix[low], matrix[low + distance]
                matrix[low], matrix[low + distance] = (_interleave_lanes(*pair, width, half) for half in range(2))
        even_then_odd = [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
        for index, words in enumerate(matrix):
            columns = words.bitcast(ir.Vector(ir.F16, 2 * LANES)).shuffle(even_then_odd)
            for half in range(2):
                column = columns.shuffle(range(LANES * half, LANES * (half + 1))).cast(FLOATS)
                (dst + (start + (2 * index + half)) * _CHUNK_BYTES).store(column)


def _interleave_lanes(first: Value, second: Value, width: int, half: int) -> Value:
    """Interleave the low (`half` = 0) or high two of every four `width`-lane elements of `first` and `second`."""
    indices = product(range(0, LANES, 4 * width), (2 * half, 2 * half + 1), (0, LANES), range(width))
    return first.shuffle((start + element * width + base + lane for start, element, base, lane in indices), second)


def _compute_absmax(rows: list[Value], length: Value) -> Value:
    """Return the maximum absolute value of each of 16 F16 `rows`. Non-negative floats compare as integers."""
    absmax = Variable(ir.as_value(0, INTS))

    def compute_max_i16(*operands: Value) -> Value:
        return ir.maximum(*(operand.bitcast(ir.Vector(ir.I16, 2 * LANES)) for operand in operands)).bitcast(INTS)

    with _iterate_spans(length, _SPAN_DIM) as start:
        spans = (((row + start * 2 + offset).load(INTS) & 0x7FFF7FFF for offset in (0, CACHE_LINE)) for row in rows)
        spans_max = ir.reduce_vectors(compute_max_i16, (compute_max_i16(*span) for span in spans))
        absmax.set(compute_max_i16(spans_max, absmax.get()))
    return compute_max_i16(absmax.get(), absmax.get() >> 16).cast(ir.SHORTS).bitcast(ir.HALVES).cast(FLOATS)


def _call_gemm(isa: InstructionSet, row_count: Value, beta: bool, *arguments: Value) -> None:
    for count in range(1, isa.tile_queries + 1):
        with if_then(row_count.eq(count)):
            ir.call_noinline(f"attention.gemm.{count}.{beta}", partial(_emit_gemm, isa, count, beta), *arguments)


def _emit_gemm(isa: InstructionSet, row_count: int, beta: bool, *arguments: Value) -> None:
    """Emit `c = a @ b + beta * c`. `lda` and `ldb` are row strides in bytes, and `c` has stride `ldb`.

    Unless null, `cells` are prefetched from `caches` (address and stride pairs), gradually: the CPU drops bursts.
    """
    a, lda, b, ldb, c, depth, cells, *caches = arguments
    with for_range(0, ldb, 4 * isa.tile_columns) as first:
        tile = list(product(range(row_count), range(0, 4 * isa.tile_columns, CACHE_LINE)))
        targets = [c + ldb * row + first + offset for row, offset in tile]
        sums = [Variable(target.load(FLOATS) if beta else ir.as_value(0.0, FLOATS)) for target in targets]
        with for_range(0, depth) as k:
            # If a span takes several outer iterations, each iteration prefetches a subset of the cells.
            with if_then(cells.ne(0) & ((first + k * (4 * isa.tile_columns)) % (4 * _SPAN_DIM)).eq(0)):
                cell = (cells + k % _CHUNK_CELLS * 4).load(I32).cast(ir.I64)
                span = (k // _CHUNK_CELLS + first // (4 * _SPAN_DIM)) * (2 * _SPAN_DIM)
                for (base, stride), offset in product(zip(caches[::2], caches[1::2], strict=True), (0, CACHE_LINE)):
                    ir.prefetch(base + cell * stride + span + offset, cache_level=2)
            for (row, offset), total in zip(tile, sums, strict=True):
                factor = (a + lda * row + k * 4).load(F32)
                total.set(ir.call_intrinsic("fma", (b + k * ldb + first + offset).load(FLOATS), factor, total.get()))
        for target, total in zip(targets, sums, strict=True):
            target.store(total.get())
