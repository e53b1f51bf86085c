"""GET_ROWS on packed weights, so that token embeddings tied to the output head are in memory only once."""

from functools import partial

from serving.engine.kernels import ir
from serving.engine.kernels.formats import GROUP_QUADS, GROUP_SIZE, TILE_ROWS, Block, Format
from serving.engine.kernels.ggml import Node
from serving.engine.kernels.ir import CACHE_LINE, F32, FLOATS, I8, I32, I64, INTS, LANES, Struct, Value, for_range
from serving.engine.kernels.rowwise import is_2d_gather
from serving.engine.kernels.work_stealing import Kernel, Worker


def make_kernel(fmt: Format) -> Kernel:
    return Kernel(f"{fmt.name}.get_rows", "GET_ROWS", 2, partial(_can_get_rows, fmt), partial(_dequantize_rows, fmt))


def _can_get_rows(fmt: Format, node: Node, _: Struct) -> Value:
    return node.get_source(0).is_packed(fmt.type_id) & is_2d_gather(node)


def _dequantize_rows(fmt: Format, node: Node, worker: Worker) -> None:
    """Decode 16 rows at a time, as matmul does, and extract the lane of the requested row."""
    table, indices, block_length = node.get_source(0), node.get_source(1), GROUP_SIZE * fmt.group_count
    scratch, quants = ir.alloca(FLOATS, fmt.group_count * fmt.factor_count), ir.alloca(INTS)
    with worker.parallel_for_rows(node.nrows, node.ne[0] * LANES) as i, for_range(0, node.ne[0] // block_length) as j:
        row = (indices.data + i * 4).load(I32).cast(I64)
        address = table["packed"] + row // TILE_ROWS * (table.nb[1] * TILE_ROWS) + j * fmt.packed_dtype.itemsize
        block, lane_offset = Block(fmt, address, row % TILE_ROWS // LANES * LANES), row % LANES * 4
        for index, factor in enumerate(fmt.decode_factors(block)):
            (scratch + CACHE_LINE * index).store(factor)
        with for_range(0, fmt.group_count) as group:
            offsets = ((group * fmt.factor_count + index) * CACHE_LINE for index in range(fmt.factor_count))
            factors = [(scratch + offset + lane_offset).load(F32) for offset in offsets]
            dst = node.data + i * node.nb[1] + (j * fmt.group_count + group) * (4 * GROUP_SIZE)
            for quad in range(GROUP_QUADS):
                quants.store(fmt.decode_quad(block, group, quad))
                values = (quants + lane_offset).load(ir.Vector(I8, 4)).cast(ir.Vector(I32, 4), signed=False)
                scale = factors[quad * fmt.scale_count // GROUP_QUADS]
                scaled = (values - fmt.zero_point).cast(ir.Vector(F32, 4)) * scale
                (dst + 16 * quad).store(scaled if fmt.zero_point else scaled + factors[-1])
