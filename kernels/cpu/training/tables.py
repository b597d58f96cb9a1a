"""Products with a two-level operand, by table look-up. It needs AVX-512 with bfloat16.

Four real numbers times four binary ones have 16 possible sums. One register holds those of two such groups, in
bfloat16, and one permutation looks up both for 16 lanes: 128 multiply-adds in two instructions, where a
bfloat16 dot product has 32 in one. A sum of four is rounded once, which adds as much error as rounding its terms did.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core.types import float32, int32

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.target import AVX512, FEATURES
from fastbin.kernels.cpu.tracing import Memory, Value, builder
from fastbin.kernels.cpu.training.launch import Variable, on_stack, span
from fastbin.kernels.cpu.training.layout import WIDTH
from fastbin.kernels.launch import ceil_div

AVAILABLE = AVX512 and "avx512bf16" in FEATURES
OCTET, PAIRS = 8, 4
TILE_ROWS = 8
STACK_WORDS = 1 << 17
"""32-bit words of a thread's stack that a task may use: half of a common L2 cache."""
_HALVES = ir.VectorType(ir.IntType(16), 2 * WIDTH)
_TWO_ONES = 0x3F803F80


def stack_room(dtype: Any, words: int = STACK_WORDS) -> Memory:
    memory = on_stack(ir.ArrayType(ir.IntType(32), words))
    memory.align = 64
    return v.pointer(Memory(dtype, memory), dtype)


def tile_lanes(channels: int) -> int:
    """The widest tile that fits the registers and leaves few lanes idle."""
    registers = ceil_div(channels, WIDTH)
    return WIDTH * (3 if registers % 3 == 0 else min(registers, 2))


def paired(low: Value, high: Value) -> Value:
    """Two tiles of bfloat16 bits, as the halves of 32-bit lanes."""
    return v.convert(low, int32) | v.convert(high, int32) << 16


def level_patterns(levels: Sequence[tuple[Any, Any]]) -> list[Value]:
    """What `make_table` multiplies by, from each of eight terms' level for a clear bit and for a set one."""
    entries = v.lane_numbers(WIDTH)
    chosen = [
        v.to_bfloat16(v.select((entries >> term % 4 & 1) != 0, high, low)) for term, (low, high) in enumerate(levels)
    ]
    return [paired(chosen[2 * pair], chosen[2 * pair + 1]) for pair in range(PAIRS)]


def make_table(pairs: Sequence[Value], patterns: Sequence[Value]) -> Value:
    """The table of eight real numbers, given as four pairs."""
    halves = [v.zeros(float32, WIDTH)] * 2
    for number, (pair, pattern) in enumerate(zip(pairs, patterns, strict=True)):
        halves[number // 2] = v.dot_bfloat16(halves[number // 2], v.splat(pair, WIDTH), pattern)
    table = v.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, halves[1].only, halves[0].only)
    return Value(int32, WIDTH, builder().bitcast(table, patterns[0].only.type))


def make_indices(truths: Sequence[Value]) -> Value:
    """Where each lane finds its two sums, from the bits of its eight binary numbers."""
    indices = v.splat(v.scalar(16 << 16, int32), WIDTH)
    for term, truth in enumerate(truths):
        indices = indices | v.select(truth, v.scalar(1 << term % 4 + 16 * (term // 4), int32), 0)
    return indices


def _look_up(table: ir.Value, indices: ir.Value) -> ir.Value:
    b = builder()
    found = v.call("llvm.x86.avx512.permvar.hi.512", _HALVES, b.bitcast(table, _HALVES), b.bitcast(indices, _HALVES))
    return b.bitcast(found, table.type)


class Steps(NamedTuple):
    """The terms of a sum: for each, a pair of offsets, into the tables and into the indices."""

    offsets: Memory
    first: Value
    last: Value


def add_lookups(start: Sequence[Value], tables: Sequence[Memory], indices: Memory, steps: Steps) -> list[Value]:
    """Each row of `start` plus what its own tables give for the shared indices, over all steps."""
    sums, ones = [Variable(row) for row in start], v.splat(v.scalar(_TWO_ONES, int32), WIDTH)
    for step in span(steps.first, steps.last):
        table_at, index_at = (v.read(steps.offsets, 2 * step + side) for side in (0, 1))
        shared = v.load(indices, index_at, start[0].lanes)
        for total, own in zip(sums, tables, strict=True):
            found = v.each(_look_up, int32, v.load(own, table_at, WIDTH), shared)
            total.value = v.dot_bfloat16(total.value, found, ones)
    return [total.value for total in sums]
