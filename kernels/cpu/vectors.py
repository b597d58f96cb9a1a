"""Vector code for Numba, written once and lowered by LLVM for AVX-512, AVX2 and NEON.

A tile is `rows` x `lanes` numbers of one type, held in registers. Both sizes are constants, and `lanes` is a
multiple of `LANES`. Operators work lane by lane. Scalars take the tile's type; a single row and a `column` broadcast.
Positions count elements from the start of an array or pointer, and nothing checks them.

    sums = zeros(float32, WIDTH, ROWS)
    for k in range(depth):
        sums = fma(column(a, k, depth, ROWS), load(b, k * WIDTH, WIDTH), sums)
    store_rows(out, 0, WIDTH, sums)
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.types import boolean, float32, int32, int64, uint16, uint32, uint64

from fastbin.kernels.cpu.target import AVX2, AVX512, FEATURES, LANES, VNNI, X86
from fastbin.kernels.cpu.tracing import DType, Memory, Value, builder, define_operator, inline, llvm_type

_WORD = ir.IntType(32)
_DOT_HALVES = "llvm.x86.avx512.pmaddw.d.512" if AVX512 else "llvm.x86.avx2.pmadd.wd"


def call(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call the LLVM intrinsic of this name."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, kind, name), arguments)


def _suffix(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return kind.intrinsic_name


def _overloaded(name: str) -> Callable:
    return lambda *parts: call(f"llvm.{name}.{_suffix(parts[0].type)}", parts[0].type, *parts)


def _is_float(dtype: DType) -> bool:
    return isinstance(dtype, types.Float)


def _shuffle(first: ir.Value, second: ir.Value, order: Any) -> ir.Value:
    indices = [int(index) for index in order]
    return builder().shuffle_vector(first, second, ir.VectorType(_WORD, len(indices))(indices))


def _spread(number: ir.Value) -> ir.Value:
    empty = ir.VectorType(number.type, LANES)(None)
    return _shuffle(builder().insert_element(empty, number, _WORD(0)), empty, [0] * LANES)


def scalar(number: Any, dtype: DType = int64) -> Value:
    """A Python number or a scalar value, as a scalar of this type."""
    if isinstance(number, Value):
        return convert(number, dtype)
    return Value(dtype, 0, llvm_type(dtype)(float(number) if _is_float(dtype) else int(number)))


def _common_type(operands: tuple[Any, ...]) -> DType:
    values = [operand for operand in operands if isinstance(operand, Value)]
    tiles = {value.dtype for value in values if value.lanes}
    if len(tiles) > 1:
        raise TypeError(f"Tiles of {' and '.join(map(str, tiles))} do not mix: `convert` one.")
    kinds = tiles or {value.dtype for value in values}
    if len(kinds) == 1:
        return kinds.pop()
    return max(filter(_is_float, kinds), default=int64 if kinds or isinstance(operands[0], int) else float32)


def _as_tile(operand: Any, dtype: DType) -> Value:
    if isinstance(operand, Value) and operand.lanes:
        return operand
    number = scalar(operand, dtype).only
    return Value(dtype, 1, _spread(builder().sext(number, _WORD) if dtype == boolean else number))


def each(emit: Callable, dtype: DType, *values: Value) -> Value:
    """The value whose registers `emit` makes of the broadcast registers of `values`."""
    parts = np.frompyfunc(emit, len(values), 1)(*(value.parts for value in values))
    return Value(dtype, max(value.lanes for value in values), parts)


def _alike(*operands: Any, tiles: bool = False) -> list[Value]:
    dtype = _common_type(operands)
    tiles = tiles or any(isinstance(operand, Value) and operand.lanes for operand in operands)
    return [_as_tile(operand, dtype) if tiles else scalar(operand, dtype) for operand in operands]


def _truth(part: ir.Value) -> ir.Value:
    return builder().icmp_signed("<", part, part.type(None)) if isinstance(part.type, ir.VectorType) else part


def _widened(truth: ir.Value) -> ir.Value:
    return builder().sext(truth, llvm_type(int32, LANES)) if isinstance(truth.type, ir.VectorType) else truth


def _arithmetic(floating: str, signed: str, unsigned: str | None = None) -> Callable:
    def apply(left: Any, right: Any) -> Value:
        left, right = _alike(left, right)
        name = floating if _is_float(left.dtype) else signed if getattr(left.dtype, "signed", 0) else unsigned or signed
        return each(getattr(builder(), name), left.dtype, left, right)

    return apply


def _comparison(symbol: str) -> Callable:
    def apply(left: Any, right: Any) -> Value:
        left, right = _alike(left, right)
        if _is_float(left.dtype):
            compare = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        else:
            compare = builder().icmp_signed if getattr(left.dtype, "signed", 0) else builder().icmp_unsigned
        return each(lambda x, y: _widened(compare(symbol, x, y)), boolean, left, right)

    return apply


for _name, _function in {
    "add": _arithmetic("fadd", "add"),
    "sub": _arithmetic("fsub", "sub"),
    "mul": _arithmetic("fmul", "mul"),
    "truediv": _arithmetic("fdiv", "floats only"),
    "floordiv": _arithmetic("integers only", "sdiv", "udiv"),  # towards zero
    "mod": _arithmetic("integers only", "srem", "urem"),
    "and": _arithmetic("integers only", "and_"),
    "or": _arithmetic("integers only", "or_"),
    "xor": _arithmetic("integers only", "xor"),
    "lshift": _arithmetic("integers only", "shl"),
    "rshift": _arithmetic("integers only", "ashr", "lshr"),
    "neg": lambda x: each(builder().fneg, x.dtype, x) if _is_float(x.dtype) else 0 - x,
    "invert": lambda x: x ^ (True if x.dtype == boolean else -1),
    "lt": _comparison("<"),
    "le": _comparison("<="),
    "gt": _comparison(">"),
    "ge": _comparison(">="),
    "eq": _comparison("=="),
    "ne": _comparison("!="),
}.items():
    define_operator(_name, _function)


# Making tiles


@inline
def splat(number: Any, lanes: int, rows: int = 1) -> Value:
    """A tile full of one scalar, or of copies of a row or a column."""
    tile = _as_tile(number, _common_type((number,)))
    return Value(tile.dtype, lanes, np.broadcast_to(tile.parts, (rows, max(lanes // LANES, 1))))


@inline
def zeros(dtype: DType, lanes: int, rows: int = 1) -> Value:
    return splat(scalar(0, dtype), lanes, rows)


@inline
def lane_numbers(lanes: int) -> Value:
    """One row of int32: 0, 1, 2 and so on."""
    starts = range(0, lanes, LANES)
    return Value(int32, lanes, [llvm_type(int32, LANES)(list(range(start, start + LANES))) for start in starts])


@inline
def row(tile: Value, number: int) -> Value:
    """The row of this constant number."""
    return Value(tile.dtype, tile.lanes, tile.parts[number])


@inline
def stack(rows: Any) -> Value:
    """A tuple of tiles, one under the other."""
    return Value(rows[0].dtype, rows[0].lanes, np.concatenate([tile.parts for tile in rows]))


# Memory


@inline
def pointer(address: Any, dtype: DType) -> Memory:
    """Elements of this type at an integer address, or where another array or pointer starts."""
    kind = llvm_type(dtype).as_pointer()
    if isinstance(address, Memory):
        return Memory(dtype, builder().bitcast(address.pointer, kind))
    return Memory(dtype, builder().inttoptr(scalar(address).only, kind))


@inline
def advance(memory: Memory, elements: Any) -> Memory:
    """A pointer this many elements further on."""
    return Memory(memory.dtype, builder().gep(memory.pointer, [scalar(elements).only], inbounds=True))


@inline
def scratch(dtype: DType, size: int) -> Memory:
    """A constant number of elements on the thread's stack, not cleared."""
    with builder().goto_entry_block():
        memory = builder().alloca(ir.ArrayType(llvm_type(dtype), size))
    memory.align = 64
    return pointer(Memory(dtype, memory), dtype)


def _registers(memory: Memory, lanes: int) -> list[ir.Value]:
    kind = llvm_type(memory.dtype, LANES).as_pointer()
    return [builder().bitcast(advance(memory, start).pointer, kind) for start in range(0, lanes, LANES)]


def _tail_masks(lanes: int, count: Any) -> list[ir.Value]:
    return [_truth(part) for part in (lane_numbers(lanes) < count).parts.flat]


def _copy(destination: Memory, source: Memory, count: Value) -> None:
    cgutils.raw_memcpy(
        builder(), destination.pointer, source.pointer, maximum(count, 0).only, source.dtype.bitwidth // 8
    )


@inline
def load(memory: Memory, at: Any, lanes: int, count: Any = None) -> Value:
    """One row. Given `count`, only that many lanes are read (all, if it is larger), and the others are 0."""
    b, memory, kind = builder(), advance(memory, at), llvm_type(memory.dtype, LANES)
    if count is not None and AVX512:
        name, pairs = (
            f"llvm.masked.load.{_suffix(kind)}.p0",
            zip(_registers(memory, lanes), _tail_masks(lanes, count), strict=True),
        )
        return Value(memory.dtype, lanes, [call(name, kind, part, _WORD(1), mask, kind(None)) for part, mask in pairs])
    if count is not None:  # elsewhere LLVM would turn each masked lane into a branch
        padded, is_short = scratch(memory.dtype, lanes), scalar(count) < lanes
        with b.if_then(is_short.only, likely=False):
            store(padded, 0, zeros(memory.dtype, lanes))
            _copy(padded, memory, scalar(count))
        memory = Memory(memory.dtype, b.select(is_short.only, padded.pointer, memory.pointer))
    return Value(memory.dtype, lanes, [b.load(part, align=1) for part in _registers(memory, lanes)])


@inline
def store(memory: Memory, at: Any, tile: Value, count: Any = None) -> None:
    """Write one row, or its first `count` lanes."""
    if tile.dtype != memory.dtype or tile.rows != 1:
        raise TypeError(f"{tile.type} is not one row of {memory.dtype}.")
    b, memory = builder(), advance(memory, at)
    if count is None:
        for part, place in zip(tile.parts.flat, _registers(memory, tile.lanes), strict=True):
            b.store(part, place, align=1)
    elif AVX512:
        places, masks = _registers(memory, tile.lanes), _tail_masks(tile.lanes, count)
        for part, place, mask in zip(tile.parts.flat, places, masks, strict=True):
            call(f"llvm.masked.store.{_suffix(part.type)}.p0", ir.VoidType(), part, place, _WORD(1), mask)
    else:
        padded, is_short = scratch(memory.dtype, tile.lanes), scalar(count) < tile.lanes
        store(Memory(memory.dtype, b.select(is_short.only, padded.pointer, memory.pointer)), 0, tile)
        with b.if_then(is_short.only, likely=False):
            _copy(memory, padded, scalar(count))


@inline
def load_rows(memory: Memory, at: Any, step: Any, lanes: int, rows: int, count: Any = None) -> Value:
    """`load` for rows that start `step` elements apart."""
    return stack([load(advance(memory, at), number * step, lanes, count) for number in range(rows)])


@inline
def store_rows(memory: Memory, at: Any, step: Any, tile: Value, count: Any = None) -> None:
    """`store` for rows that start `step` elements apart."""
    for number in range(tile.rows):
        store(advance(memory, at), number * step, row(tile, number), count)


@inline
def read(memory: Memory, at: Any = 0) -> Value:
    """One element, aligned or not."""
    return Value(memory.dtype, 0, builder().load(advance(memory, at).pointer, align=1))


@inline
def write(memory: Memory, at: Any, number: Any) -> None:
    builder().store(scalar(number, memory.dtype).only, advance(memory, at).pointer, align=1)


@inline
def column(memory: Memory, at: Any, step: Any, rows: int) -> Value:
    """One element for each row, `step` apart, which broadcasts along the lanes."""
    return stack([splat(read(advance(memory, at), number * step), 1) for number in range(rows)])


@inline
def prefetch(memory: Memory, at: Any) -> None:
    """Ask for an element, which need not exist, to be brought into the second-level cache."""
    place = builder().bitcast(builder().gep(memory.pointer, [scalar(at).only]), cgutils.voidptr_t)
    call("llvm.prefetch.p0", ir.VoidType(), place, _WORD(0), _WORD(2), _WORD(1))


# Types


@inline
def convert(x: Value, dtype: DType) -> Value:
    """The same numbers in another type. Floats are cut towards zero and must fit; integers wrap; truths are 0 or 1."""
    if x.dtype == dtype:
        return x
    if dtype == boolean:
        return x != 0
    if x.dtype == boolean:
        return select(x, scalar(1, dtype), scalar(0, dtype))
    if _is_float(x.dtype) and not _is_float(dtype) and dtype.bitwidth < 32:
        return convert(convert(x, int32), dtype)
    wider = dtype.bitwidth > x.dtype.bitwidth
    if _is_float(x.dtype):
        name = ("fpext" if wider else "fptrunc") if _is_float(dtype) else "fptosi" if dtype.signed else "fptoui"
    elif _is_float(dtype):
        name = "sitofp" if x.dtype.signed else "uitofp"
    else:
        name = ("sext" if x.dtype.signed else "zext") if wider else "trunc"
    return each(lambda part: getattr(builder(), name)(part, llvm_type(dtype, x.lanes and LANES)), dtype, x)


@inline
def reinterpret(x: Value, dtype: DType) -> Value:
    """The same bits as another type of the same size."""
    return each(lambda part: builder().bitcast(part, llvm_type(dtype, x.lanes and LANES)), dtype, x)


@inline
def from_bfloat16(x: Value) -> Value:
    """float32 from the uint16 bits of bfloat16."""
    return reinterpret(convert(x, uint32) << 16, float32)


@inline
def to_bfloat16(x: Value) -> Value:
    """The uint16 bits of the nearest bfloat16, ties to even. AVX-512's own instruction takes subnormals as 0."""
    if AVX512 and "avx512bf16" in FEATURES and x.lanes:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        return each(lambda part: call(name, llvm_type(uint16, LANES), part), uint16, x)
    word = reinterpret(x, uint32)
    return convert(select(x != x, 0x7FC0, (word + 0x7FFF + ((word >> 16) & 1)) >> 16), uint16)


# Arithmetic


@inline
def select(condition: Value, chosen: Any, otherwise: Any) -> Value:
    chosen, otherwise = _alike(chosen, otherwise, tiles=bool(condition.lanes))
    return each(lambda truth, x, y: builder().select(_truth(truth), x, y), chosen.dtype, condition, chosen, otherwise)


@inline
def minimum(x: Any, y: Any) -> Value:
    """The smaller. A NaN in `x` stays; one in `y` is ignored."""
    x, y = _alike(x, y)
    return select(y < x, y, x)


@inline
def maximum(x: Any, y: Any) -> Value:
    """The larger. A NaN in `x` stays; one in `y` is ignored."""
    x, y = _alike(x, y)
    return select(y > x, y, x)


@inline
def fma(x: Any, y: Any, z: Any) -> Value:
    """x * y + z, with one rounding where the CPU can. Plain operators are never fused."""
    operands = _alike(x, y, z)
    return each(_overloaded("fmuladd"), operands[0].dtype, *operands)


@inline
def absolute(x: Value) -> Value:
    return each(_overloaded("fabs"), x.dtype, x) if _is_float(x.dtype) else maximum(x, -x)


@inline
def sqrt(x: Value) -> Value:
    return each(_overloaded("sqrt"), x.dtype, x)


@inline
def round_even(x: Value) -> Value:
    """The nearest whole float, ties to even."""
    return each(_overloaded("rint"), x.dtype, x)


@inline
def exp(x: Value) -> Value:
    """e ** x in float32, to 2 units in the last place. It levels off beyond -87 and 88."""
    x = minimum(maximum(x, -87.0), 88.0)
    rounder = 1.5 * 2**23  # a sum with this keeps a whole number in its low bits
    shifted = fma(x, 1 / np.log(2), rounder)
    twos = shifted - rounder
    rest = fma(twos, 0.693359375 - np.log(2), fma(twos, -0.693359375, x))
    series = 1 / 5040
    for divisor in (720, 120, 24, 6, 2, 1, 1):
        series = fma(series, rest, 1 / divisor)
    return series * reinterpret((reinterpret(shifted, int32) + 127) << 23, float32)


@inline
def popcount(x: Value) -> Value:
    """The number of set bits in each integer."""
    return each(_overloaded("ctpop"), x.dtype, x)


@inline
def to_bits(truths: Value) -> Value:
    """One row of at most 64 truths as a uint64, with lane 0 in the lowest bit."""
    b = builder()
    words = [b.zext(b.bitcast(_truth(part), ir.IntType(LANES)), llvm_type(uint64)) for part in truths.parts.flat]
    shifted = [Value(uint64, 0, word) << number * LANES for number, word in enumerate(words)]
    return functools.reduce(lambda low, high: low | high, shifted)


@inline
def any_true(truths: Value) -> Value:
    merged = functools.reduce(builder().or_, truths.parts.flat)
    return to_bits(Value(boolean, LANES, merged)) != 0


@inline
def from_bits(word: Value, lanes: int) -> Value:
    """The way back from `to_bits`."""
    b, kind = builder(), ir.VectorType(ir.IntType(1), LANES)
    words = [b.trunc((scalar(word, uint64) >> start).only, ir.IntType(LANES)) for start in range(0, lanes, LANES)]
    return Value(boolean, lanes, [_widened(b.bitcast(part, kind)) for part in words])


# Reductions, in a fixed order


def _fold(tile: Value, combine: Callable) -> Value:
    register = functools.reduce(combine, (Value(tile.dtype, LANES, part) for part in tile.parts.flat))
    for step in (2**power for power in range(LANES.bit_length() - 1)):
        swapped = _shuffle(register.only, register.only, np.arange(LANES) ^ step)
        register = combine(register, Value(tile.dtype, LANES, swapped))
    return Value(tile.dtype, 0, builder().extract_element(register.only, _WORD(0)))


@inline
def total(tile: Value) -> Value:
    """The sum of all of a tile's numbers."""
    return _fold(tile, lambda x, y: x + y)


@inline
def smallest(tile: Value) -> Value:
    return _fold(tile, minimum)


@inline
def largest(tile: Value) -> Value:
    return _fold(tile, maximum)


@inline
def sum_rows(tile: Value) -> Value:
    """One row: the sum of the tile's rows."""
    return functools.reduce(lambda x, y: x + y, (row(tile, number) for number in range(tile.rows)))


@inline
def transpose(tile: Value) -> Value:
    """A tile of `LANES` x `LANES`, with rows and lanes exchanged."""
    parts, half = list(tile.parts.flat), LANES // 2
    low = np.arange(LANES) // 2 + np.arange(LANES) % 2 * LANES
    for _ in range(LANES.bit_length() - 1):
        parts = [_shuffle(parts[n], parts[n + half], low + start) for n in range(half) for start in (0, half)]
    return Value(tile.dtype, LANES, [[part] for part in parts])


# Dot products of the small numbers that share a 32-bit lane


def _as_vector(part: ir.Value, bits: int) -> ir.Value:
    return builder().bitcast(part, ir.VectorType(ir.IntType(bits), LANES * 32 // bits))


def _byte_of(words: Value, number: int, signed: bool) -> Value:
    return (words << 24 - 8 * number) >> 24 if signed else (words >> 8 * number) & 0xFF


def _dot_small_bytes(sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    name = "llvm.x86.avx512.pmaddubs.w.512" if AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
    pairs = call(name, halves, _as_vector(left, 8), _as_vector(right, 8))
    return builder().add(sums, call(_DOT_HALVES, sums.type, pairs, halves(1)))


def _dot_bytes_by_halves(sums: ir.Value, left: ir.Value, right: ir.Value) -> ir.Value:
    """x86 without VNNI. Its byte product saturates, so the even and the odd bytes are widened first."""
    b, left, right = builder(), _as_vector(left, 16), _as_vector(right, 16)
    eight = left.type(8)
    even = call(_DOT_HALVES, sums.type, b.and_(left, left.type(0xFF)), b.ashr(b.shl(right, eight), eight))
    odd = call(_DOT_HALVES, sums.type, b.lshr(left, eight), b.ashr(right, eight))
    return b.add(sums, b.add(even, odd))


@inline
def dot_bytes(sums: Value, left: Any, right: Any, are_small: bool = False) -> Value:
    """Add to each int32 lane the four products of its bytes in `left` and `right`, which are int32 too. Exact.

    The bytes of `right` are int8. Those of `left` are int8 codes plus `target.BYTE_OFFSET`.
    `are_small` promises that any two products add up to an int16, which is faster on x86 without VNNI.
    """
    sums, left, right = _alike(sums, left, right)
    if VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}"
        return each(lambda *parts: call(name, parts[0].type, *parts), int32, sums, left, right)
    if AVX2:
        return each(_dot_small_bytes if are_small else _dot_bytes_by_halves, int32, sums, left, right)
    if "dotprod" in FEATURES:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return each(lambda s, x, y: call(name, s.type, s, _as_vector(x, 8), _as_vector(y, 8)), int32, sums, left, right)
    return sum((_byte_of(left, n, not X86) * _byte_of(right, n, True) for n in range(4)), sums)


@inline
def popcount_bytes(x: Value) -> Value:
    """The number of set bits in each byte of int32 lanes, in that byte. Up to 31 of these can be added as lanes."""
    return each(lambda part: builder().bitcast(_overloaded("ctpop")(_as_vector(part, 8)), part.type), int32, x)


@inline
def sum_bytes(x: Value) -> Value:
    """The sum of the four unsigned bytes of each int32 lane."""
    pairs = (x & 0x00FF00FF) + ((x >> 8) & 0x00FF00FF)
    return (pairs & 0xFFFF) + (pairs >> 16)


@inline
def dot_bfloat16(sums: Value, left: Value, right: Value) -> Value:
    """Add to each float32 lane the two products of its bfloat16 halves in `left` and `right`, which are int32."""
    if AVX512 and "avx512bf16" in FEATURES:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return each(lambda *parts: call(name, parts[0].type, *parts), float32, sums, left, right)
    sums = fma(reinterpret(left & -0x10000, float32), reinterpret(right & -0x10000, float32), sums)
    return fma(reinterpret(left << 16, float32), reinterpret(right << 16, float32), sums)
