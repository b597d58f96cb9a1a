"""Kernels that are traced whole: as in Triton, each mix of dtypes and constants is compiled on its own."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch
from llvmlite import ir
from numba.core import types

from fastbin.kernels.cpu import threads
from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import fetch_add, loop
from fastbin.kernels.cpu.tracing import Memory, Value, builder
from fastbin.kernels.cpu.training.machine_code import address_of

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.int8: types.int8,
    torch.uint8: types.uint8,
    torch.int32: types.int32,
    torch.int64: types.int64,
}
_CONSTANT = (None, False, True)
_NEXT_TASK, _TASKS, _FIRST_ARGUMENT = range(3)
_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_team = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint))


def _flatten(arguments: tuple[Any, ...], numbers: list[float]) -> tuple[Any, ...]:
    """Append addresses and numbers to `numbers`, and return the kind of each argument."""
    kinds: list[Any] = []
    kind: Any
    for argument in arguments:
        kind = type(argument)  # a step passes thousands, and `isinstance` is slow to say no to Tensor
        if kind is int or kind is float:
            numbers.append(argument)
        elif argument is None or kind is bool:
            kind = argument
        elif issubclass(kind, tuple):
            kind = kind, _flatten(argument, numbers)
        else:
            kind = argument.dtype
            numbers.append(argument.data_ptr())
        kinds.append(kind)
    return tuple(kinds)


def _formats(kinds: tuple[Any, ...]) -> str:
    """How `struct` packs the numbers of these kinds, eight bytes each."""
    return "".join(
        _formats(kind[1]) if isinstance(kind, tuple) else "" if kind in _CONSTANT else "d" if kind is float else "q"
        for kind in kinds
    )


def _rebuild(kind: Any, words: Iterator[Value]) -> Any:
    if kind in _CONSTANT:
        return kind
    if isinstance(kind, tuple):
        return kind[0](*(_rebuild(field, words) for field in kind[1]))
    if kind is float:
        return v.convert(v.reinterpret(next(words), types.float64), types.float32)
    return next(words) if kind is int else v.pointer(next(words), _ELEMENTS[kind])


def traced(function: Callable[..., None]) -> Callable[..., None]:
    """Turn `function(task, *arguments, **constants)` into `launch(tasks, *arguments, **constants)`.

    It is written as an `inline` function. A tensor arrives as a pointer to its first element, bfloat16 as uint16,
    a number as a value, and a named tuple as one of those. None, truths and the constants arrive as they are.
    The tasks run on PyTorch's own threads, each of which takes the next one until none is left.
    """

    @functools.cache
    def specialised(kinds: tuple[Any, ...], constants: tuple[tuple[str, Any], ...]) -> tuple[Any, struct.Struct]:
        layout = struct.Struct("qq" + _formats(kinds))

        def take_tasks(address: ir.Value) -> None:
            shared = Memory(types.int64, address)
            words = iter([v.read(shared, at) for at in range(_FIRST_ARGUMENT, layout.size // 8)])
            arguments, tasks = [_rebuild(kind, words) for kind in kinds], v.read(shared, _TASKS)
            take, run, leave = (builder().append_basic_block() for _ in range(3))
            builder().branch(take)
            builder().position_at_end(take)
            task = fetch_add(shared, _NEXT_TASK, 1)
            builder().cbranch((task < tasks).only, run, leave)
            builder().position_at_end(run)
            function(task, *arguments, **dict(constants))
            builder().branch(take)
            builder().position_at_end(leave)

        return _Worker(address_of(repr((function.__module__, function.__name__, kinds, constants)), take_tasks)), layout

    def launch(tasks: int, *arguments: Any, **constants: Any) -> None:
        numbers: list[float] = []
        worker, layout = specialised(_flatten(arguments, numbers), tuple(constants.items()))
        shared = (ctypes.c_int64 * (layout.size // 8))()
        layout.pack_into(shared, 0, 0, tasks, *numbers)
        if tasks > 1 and (count := threads.thread_count()) > 1:
            _team(threads.team_entry())(worker, shared, count, 0)
        else:
            worker(shared)

    return launch


def span(start: Any, stop: Any, step: Any = 1) -> Iterator[Value]:
    """`for index in span(...)` is a loop at run time, where `range` would unroll. The step is positive."""
    with loop(start, stop, step) as index:
        yield index


def on_stack(kind: ir.Type) -> ir.Value:
    """Room that is not cleared. Numba clears its own by one store, which for a large array LLVM never finishes."""
    entry = ir.IRBuilder()
    entry.position_at_start(builder().function.entry_basic_block)
    return entry.alloca(kind)


class Variable:
    """A value that a `span` or a `when` changes: read and assign its `value`."""

    def __init__(self, first: Value) -> None:
        self._like = first
        self._slots = [on_stack(part.type) for part in first.parts.flat]
        self.value = first

    @property
    def value(self) -> Value:
        parts = [builder().load(slot) for slot in self._slots]
        width = len(parts) // self._like.rows
        rows = [parts[start : start + width] for start in range(0, len(parts), width)]
        return Value(self._like.dtype, self._like.lanes, rows)

    @value.setter
    def value(self, new: Value) -> None:
        for part, slot in zip(new.parts.flat, self._slots, strict=True):
            builder().store(part, slot)
