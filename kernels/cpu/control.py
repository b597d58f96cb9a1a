"""Loops, branches and atomic counters for `inline` functions, whose own `for` and `if` run at compile time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.types import int64

from fastbin.kernels.cpu.target import X86
from fastbin.kernels.cpu.tracing import Memory, Value, builder, inline
from fastbin.kernels.cpu.vectors import advance, call, scalar


@contextmanager
def loop(start: Any, stop: Any, step: int = 1) -> Iterator[Value]:
    """`with loop(0, n) as i:` runs its body for each i. Values made inside it do not outlive it."""
    bounds = (scalar(bound).only for bound in (start, stop, step))
    with cgutils.for_range_slice(builder(), *bounds) as (index, _):
        yield Value(int64, 0, index)


def accumulate(start: Any, stop: Any, tile: Value, update: Callable[[Value, Value], Value]) -> Value:
    """`for i in range(start, stop): tile = update(i, tile)`, with the tile in registers and the loop not unrolled."""
    b = builder()
    first, last = scalar(start), scalar(stop)
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.cbranch((first < last).only, body, after)

    b.position_at_end(body)
    entering = [first.only, *tile.parts.flat]
    carried = [b.phi(part.type) for part in entering]
    index = Value(int64, 0, carried[0])
    updated = update(index, Value(tile.dtype, tile.lanes, np.reshape(np.array(carried[1:], object), tile.parts.shape)))
    leaving, end = [(index + 1).only, *updated.parts.flat], b.block
    _keep_rolled(b.cbranch((Value(int64, 0, leaving[0]) < last).only, body, after))

    b.position_at_end(after)
    results = [b.phi(part.type) for part in entering]
    for phis in (carried, results):
        for phi, old, new in zip(phis, entering, leaving, strict=True):
            phi.add_incoming(old, before)
            phi.add_incoming(new, end)
    return Value(tile.dtype, tile.lanes, np.reshape(np.array(results[1:], object), tile.parts.shape))


def _keep_rolled(branch: ir.Instruction) -> None:
    """Unrolling a body that fills the registers gains nothing, and costs spills and compile time."""
    module = builder().module
    hint = module.add_metadata(["llvm.loop.unroll.disable"])
    identity = ir.MDValue(module, [hint], name=str(len(module.metadata)))
    identity.operands = (identity, hint)  # LLVM knows a loop's node by its reference to itself
    branch.set_metadata("llvm.loop", identity)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """`with when(x > 0):` runs its body if the scalar condition holds."""
    with builder().if_then(condition.only):
        yield


@inline
def fetch_add(counters: Memory, at: Any, amount: Any) -> Value:
    """Add to a counter that threads share, and return what it held. This publishes the thread's earlier writes."""
    place, number = advance(counters, at).pointer, scalar(amount, counters.dtype).only
    return Value(counters.dtype, 0, builder().atomic_rmw("add", place, number, "acq_rel"))


@inline
def observe(counters: Memory, at: Any) -> Value:
    """Read such a counter, and with it the writes of those that added to it."""
    size = counters.dtype.bitwidth // 8
    return Value(counters.dtype, 0, builder().load_atomic(advance(counters, at).pointer, "acquire", size))


@inline
def pause() -> None:
    """Tell the core that this thread is waiting for another."""
    if X86:
        call("llvm.x86.sse2.pause", ir.VoidType())
