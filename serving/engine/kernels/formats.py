"""Quantization formats: the packed layout of their blocks, and the generated code that decodes it.

Packing is a transpose that preserves the size. A tile interleaves the blocks of 32 rows word by word, so one vector
contains the same four columns of 16 rows, and matmul needs no horizontal sums.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from serving.engine.kernels.ir import FLOATS, HALVES, INTS, LANES, Operand, Value, as_value

TILE_ROWS = 32
GROUP_SIZE = 32  # columns whose activations share a scale
GROUP_QUADS = GROUP_SIZE // 4  # a quad is four columns, whose quants fill a 32-bit word

_WORD, _HALF = "<u4", "<u2"
_BYTE_LSBS = 0x01010101


class Block:
    """One quantization block of 16 rows of a tile."""

    def __init__(self, fmt: "Format", address: Value, first_row: Value) -> None:
        self._offsets: dict[str, int] = {name: field[1] for name, field in (fmt.packed_dtype.fields or {}).items()}
        self._address, self._first_row = address, first_row

    def load_word(self, field: str, index: Operand = 0) -> Value:
        address = self._address + self._first_row * 4 + as_value(index) * (4 * TILE_ROWS)
        return (address + self._offsets[field]).load(INTS)

    def load_half(self, field: str) -> Value:
        return (self._address + self._first_row * 2 + self._offsets[field]).load(HALVES).cast(FLOATS)


@dataclass(frozen=True, slots=True)
class Format:
    """A weight is `scale * (quant - zero_point)`, or `scale * quant + minimum` if `zero_point` is 0."""

    name: str
    type_id: int  # enum ggml_type
    fields: tuple[tuple[str, str, int], ...]  # name, dtype and count of each field of a GGUF block
    bits: int
    zero_point: int
    decode_quad: Callable[[Block, Value, int], Value]  # takes the group index and the quad index in the group
    decode_factors: Callable[[Block], list[Value]]  # for each group: its scales, then its minimum if any
    group_count: int = 1  # per block
    scale_count: int = 1  # per group
    unroll: int = 1  # groups that share words, and are therefore decoded in one loop iteration
    repack: Callable[[NDArray[Any]], None] | None = None  # rearranges the bits of transposed tiles in place

    @property
    def factor_count(self) -> int:
        """The number of scales and minimums per group."""
        return self.scale_count + (not self.zero_point)

    @property
    def gguf_dtype(self) -> np.dtype[Any]:
        return np.dtype([(name, dtype, (count,)) for name, dtype, count in self.fields])

    @property
    def packed_dtype(self) -> np.dtype[Any]:
        return np.dtype([(name, dtype, (count, TILE_ROWS)) for name, dtype, count in self.fields])

    def get_packed_size(self, rows: int, columns: int) -> int:
        return -(-rows // TILE_ROWS) * columns // (GROUP_SIZE * self.group_count) * self.packed_dtype.itemsize

    def pack_rows(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Convert `rows` from the GGUF layout to tiles, zero-padding the last tile."""
        if len(rows) % TILE_ROWS:
            rows = np.pad(rows, [(0, -len(rows) % TILE_ROWS), (0, 0)])
        blocks = rows.view(self.gguf_dtype).reshape(len(rows) // TILE_ROWS, TILE_ROWS, -1)
        tiles = np.empty((len(blocks), blocks.shape[2]), self.packed_dtype)
        for name, *_ in self.fields:
            tiles[name] = blocks[name].transpose(0, 2, 3, 1)
        if self.repack:
            self.repack(tiles)
        return tiles.reshape(-1).view(np.uint8)


def _extract_bits(words: Value, start: Operand, count: int, shift: int = 0) -> Value:
    """Extract `count` bits at bit `start` of each byte of `words`, and shift them left by `shift`."""
    return words >> as_value(start).cast(INTS.element) << shift & ((1 << count) - 1 << shift) * _BYTE_LSBS


def _unpack_bytes(words: Value) -> list[Value]:
    return [(words >> 8 * index & 0xFF).cast(FLOATS) for index in range(4)]


def _decode_scale(block: Block) -> list[Value]:
    return [block.load_half("d")]


def _decode_q4_0(block: Block, group: Value, quad: int) -> Value:
    return _extract_bits(block.load_word("qs", quad % 4), quad // 4 * 4, 4)


def _decode_q5_0(block: Block, group: Value, quad: int) -> Value:
    return _decode_q4_0(block, group, quad) | _extract_bits(block.load_word("qh"), quad, 1, shift=4)


def _repack_q5_0(tiles: NDArray[Any]) -> None:
    """Move bit `4 * quad + n` of each `qh` word to bit `quad` of byte `n`, as in Q5_K."""
    words = tiles["qh"].copy()
    tiles["qh"] = sum((words >> column & 1) << column % 4 * 8 + column // 4 for column in range(GROUP_SIZE))


def _decode_q8_0(block: Block, group: Value, quad: int) -> Value:
    return block.load_word("qs", quad) ^ -0x7F7F7F80  # adds 128 to each signed byte


def _decode_q4_k(block: Block, group: Value, quad: int) -> Value:
    return _extract_bits(block.load_word("qs", group // 2 * 8 + quad), group % 2 * 4, 4)


def _decode_q5_k(block: Block, group: Value, quad: int) -> Value:
    return _decode_q4_k(block, group, quad) | _extract_bits(block.load_word("qh", quad), group, 1, shift=4)


def _decode_6bit_factors(block: Block, index: int, block_scale: Value) -> list[Value]:
    """Decode four factors from the low bits of word `index`, and four from its high bits and the nibbles of word 2."""
    packed, nibbles = block.load_word("scales", index), block.load_word("scales", 2)
    words = _extract_bits(packed, 0, 6), _extract_bits(nibbles, 4 * index, 4) | _extract_bits(packed, 6, 2, shift=4)
    return [factor * block_scale for word in words for factor in _unpack_bytes(word)]


def _decode_k_factors(block: Block) -> list[Value]:
    scales = _decode_6bit_factors(block, 0, block.load_half("d"))
    minimums = _decode_6bit_factors(block, 1, block.load_half("dmin") * -1.0)
    return [factor for pair in zip(scales, minimums, strict=True) for factor in pair]


def _decode_q6_k(block: Block, group: Value, quad: int) -> Value:
    words = [block.load_word("qs", group * 6 + (quad // 4 * 3 + index)) for index in range(3)]
    if quad % 4 < 3:
        return _extract_bits(words[quad % 4], 0, 6)
    return _extract_bits(words[0], 6, 2) | _extract_bits(words[1], 6, 2, 2) | _extract_bits(words[2], 6, 2, 4)


def _repack_q6_k(tiles: NDArray[Any]) -> None:
    """Join each quant's low and high bits. Three words then contain one quad each, and a fourth in their top bits."""
    low = tiles["qs"][:, :, :32].reshape(-1, 1, 16, TILE_ROWS)
    high = tiles["qs"][:, :, 32:].reshape(-1, 1, 8, TILE_ROWS)
    shifts = np.arange(0, 8, 2, dtype=np.uint32)[:, None, None]
    quads = (low >> shifts[::2] & 15 * _BYTE_LSBS).reshape(-1, 4, TILE_ROWS)
    quads |= (high >> shifts & 3 * _BYTE_LSBS).reshape(-1, 4, TILE_ROWS) << 4
    tiles["qs"] = (quads[:, :3] | (quads[:, 3:] >> shifts[:3, 0] & 3 * _BYTE_LSBS) << 6).reshape(tiles["qs"].shape)


def _decode_q6_k_scales(block: Block) -> list[Value]:
    block_scale = block.load_half("d")
    words = [block.load_word("scales", index) ^ -0x7F7F7F80 for index in range(LANES // 4)]
    return [(factor - 128.0) * block_scale for word in words for factor in _unpack_bytes(word)]


_D = ("d", _HALF, 1)
_K_HEADER = (_D, ("dmin", _HALF, 1), ("scales", _WORD, 3))
_Q4_0, _Q8_0 = (_D, ("qs", _WORD, 4)), (_D, ("qs", _WORD, 8))
_Q5_0 = (_D, ("qh", _WORD, 1), ("qs", _WORD, 4))
_Q4_K, _Q5_K = (*_K_HEADER, ("qs", _WORD, 32)), (*_K_HEADER, ("qh", _WORD, 8), ("qs", _WORD, 32))
_Q6_K = (("qs", _WORD, 48), ("scales", _WORD, 4), _D)

FORMATS = {
    fmt.type_id: fmt
    for fmt in (
        Format("q4_0", 2, _Q4_0, 4, 8, _decode_q4_0, _decode_scale),
        Format("q5_0", 6, _Q5_0, 5, 16, _decode_q5_0, _decode_scale, repack=_repack_q5_0),
        Format("q8_0", 8, _Q8_0, 8, 128, _decode_q8_0, _decode_scale),
        Format("q4_k", 12, _Q4_K, 4, 0, _decode_q4_k, _decode_k_factors, group_count=8, unroll=2),
        Format("q5_k", 13, _Q5_K, 5, 0, _decode_q5_k, _decode_k_factors, group_count=8, unroll=2),
        Format("q6_k", 14, _Q6_K, 6, 32, _decode_q6_k, _decode_q6_k_scales, 8, scale_count=2, repack=_repack_q6_k),
    )
}
