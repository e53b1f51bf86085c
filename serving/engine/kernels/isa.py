"""Instruction sets, which differ only in their int8 dot product and their register tile sizes."""

import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import llvmlite.binding as llvm

from serving.engine.kernels import ir
from serving.engine.kernels.ir import I8, I16, I32, INTS, LANES, SHORTS, Type, Value, as_value


class DotAccumulator(Protocol):
    """Accumulates, in each lane, dot products of four uint8 weights and four int8 activations."""

    def add_products(self, weights: Value, activations: Value) -> None: ...

    def get_sum(self) -> Value: ...


def _map_registers(emit: Callable[..., Value], lanes: int, *operands: Value) -> Value:
    """Split `operands` into registers of `lanes` lanes, apply `emit` to each, and concatenate the results."""
    results = [emit(*(x.shuffle(range(start, start + lanes)) for x in operands)) for start in range(0, LANES, lanes)]
    return results[0].shuffle(range(LANES), results[-1])


def _call_x86_intrinsic(name: str, input_type: Type, output_type: Type, *operands: Value) -> Value:
    """Bitcast the i32 vectors `operands` to `input_type` elements, and the `output_type` result back to i32."""
    i32_vector = operands[0].type
    input_type, output_type = (ir.Vector(t, i32_vector.count * 32 // t.width) for t in (input_type, output_type))
    arguments = (operand.bitcast(input_type) for operand in operands)
    return ir.call_function(f"llvm.x86.{name}", output_type, *arguments).bitcast(i32_vector)


class _VnniDot:
    def __init__(self, lanes: int, initial: Value, weight_bits: int) -> None:
        self._lanes, self._sum = lanes, initial

    def add_products(self, weights: Value, activations: Value) -> None:
        instruction = partial(_call_x86_intrinsic, f"avx512.vpdpbusd.{32 * self._lanes}", I32, I32)
        self._sum = _map_registers(instruction, self._lanes, self._sum, weights, activations)

    def get_sum(self) -> Value:
        return self._sum


class _Avx2Dot:
    """Accumulates pairs of products in int16, and widens them to int32 only before they could overflow."""

    def __init__(self, initial: Value, weight_bits: int) -> None:
        self._sum = initial
        self._shifts = (0, 4) if weight_bits == 8 else (0,)  # one pair of 8-bit weights could overflow: use nibbles
        self._max_count = (2**15 - 1) // (2 * 127 * (2 ** (weight_bits // len(self._shifts)) - 1))
        self._pairs, self._count = [as_value(0, INTS) for _ in self._shifts], 0

    def add_products(self, weights: Value, activations: Value) -> None:
        if self._count == self._max_count:
            self.get_sum()
        for index, shift in enumerate(self._shifts):
            quants = weights >> shift & 0x0F0F0F0F if len(self._shifts) > 1 else weights
            self._pairs[index] = _map_registers(self._add_pairs, 8, self._pairs[index], quants, activations)
        self._count += 1

    def get_sum(self) -> Value:
        widen = partial(_call_x86_intrinsic, "avx2.pmadd.wd", I16, I32)
        for pairs, shift in zip(self._pairs, self._shifts, strict=True):
            self._sum += _map_registers(widen, 8, pairs, as_value(0x10001 << shift, INTS))
        self._pairs, self._count = [as_value(0, INTS) for _ in self._shifts], 0
        return self._sum

    @staticmethod
    def _add_pairs(pairs: Value, weights: Value, activations: Value) -> Value:
        products = _call_x86_intrinsic("avx2.pmadd.ub.sw", I8, I16, weights, activations)
        # Without the barrier, LLVM schedules all multiplications first and spills registers.
        return ir.pin_register(pairs.bitcast(SHORTS) + products.bitcast(SHORTS)).bitcast(pairs.type)


@dataclass(frozen=True, slots=True)
class InstructionSet:
    name: str
    features: tuple[str, ...]  # LLVM feature names
    make_dot: Callable[[Value, int], DotAccumulator]  # takes the initial value and the bits per weight
    # Register tiles: `row_vectors` x `tile_tokens` for matmul, and `tile_columns` x `tile_queries` for attention.
    row_vectors: int
    tile_tokens: int
    tile_columns: int
    tile_queries: int = 6


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX_VNNI = (*_AVX2, "avxvnni", "prfchw")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni", "prfchw")

INSTRUCTION_SETS = (  # fastest first
    InstructionSet("avx512-vnni", _AVX512, partial(_VnniDot, 16), row_vectors=2, tile_tokens=6, tile_columns=64),
    InstructionSet("avx-vnni", _AVX_VNNI, partial(_VnniDot, 8), row_vectors=1, tile_tokens=5, tile_columns=16),
    InstructionSet("avx2", _AVX2, _Avx2Dot, row_vectors=1, tile_tokens=6, tile_columns=16),
)


def get_supported_isas() -> list[InstructionSet]:
    """Return the instruction sets that the host CPU supports, fastest first."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return []
    host_features = llvm.get_host_cpu_features()
    return [isa for isa in INSTRUCTION_SETS if all(map(host_features.get, isa.features))]
