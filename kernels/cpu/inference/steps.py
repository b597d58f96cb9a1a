"""A step of the engine: a head and its epilogue, compiled as one kernel.

A step is a tree of named tuples. Its classes, strings, truths and Nones are its *form*, for which a kernel is
compiled. Its numbers and arrays go into a table that the kernel reads, so one kernel serves every size of layer.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.types import float32, float64, int64

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.compiling import kernel
from fastbin.kernels.cpu.control import loop
from fastbin.kernels.cpu.inference.tiles import Tile
from fastbin.kernels.cpu.tracing import Memory, Value, inline

SIGNATURE = numba.void(int64, int64, int64)
"""The addresses of a step's table and of the call's bases, and the number of a task."""


class Place(NamedTuple):
    """Elements that lie `offset` bytes past one of the addresses which each call supplies."""

    base: int
    offset: int
    dtype: Any


class Step(NamedTuple):
    rows: int
    lanes: int
    tasks: np.ndarray
    """int32 [tasks, 4]: the first tile and the end of the tiles, then the same for the blocks."""
    head: Any
    stages: tuple


class _Slot(NamedTuple):
    """In a form, stands for what the table holds."""

    kind: str
    dtype: str = ""


def _split(node: Any, table: list[int]) -> Any:
    """The form of a tree. Its data is appended to the table."""
    if isinstance(node, np.ndarray):
        table.append(node.ctypes.data)
        return _Slot("array", node.dtype.name)
    if isinstance(node, Place):
        table += [node.base, node.offset]
        return _Slot("place", np.dtype(node.dtype).name)
    if isinstance(node, tuple):
        return (type(node), *(_split(child, table) for child in node))
    if node is None or isinstance(node, str | bool):
        return node
    is_float = isinstance(node, float | np.floating)
    table.append(int(np.float64(node).view(np.int64)) if is_float else int(node))
    return _Slot("float" if is_float else "integer")


def _joined(form: Any, table: Iterator, bases: Memory) -> Any:
    """The tree again, with the values that a running kernel reads from its table."""
    if isinstance(form, _Slot):
        entry = next(table)
        if form.kind in ("integer", "float"):
            return entry if form.kind == "integer" else v.convert(v.reinterpret(entry, float64), float32)
        address = entry if form.kind == "array" else v.read(bases, entry) + next(table)
        return v.pointer(address, getattr(numba, form.dtype))
    if isinstance(form, tuple):
        kind, *children = form
        parts = [_joined(child, table, bases) for child in children]
        return tuple(parts) if kind is tuple else kind(*parts)
    return form


def emit_task(rows: int, lanes: int, form: Any, table: Value, bases: Value, task: Value) -> None:
    """The body of the kernel of this form."""
    entries = (v.read(v.pointer(table, int64), number) for number in itertools.count())
    tasks, head, stages = _joined(form, entries, v.pointer(bases, int64))
    first_tile, end_tile, first_block, end_block = (v.read(tasks, 4 * task + field) for field in range(4))
    with loop(first_tile, end_tile) as number, loop(first_block, end_block) as block:
        tile = Tile(rows, lanes, number, block)
        values = head.make(tile)
        for stage in stages:
            values = stage.apply(tile, values)


@functools.cache
def _compiled(rows: int, lanes: int, form: Any) -> Any:
    @inline
    def run_task(table: Any, bases: Any, task: Any) -> None:
        emit_task(rows, lanes, form, table, bases, task)

    def step(table: int, bases: int, task: int) -> None:
        run_task(table, bases, task)

    function = kernel(step, from_python=False)
    function.compile(SIGNATURE)
    return function.overloads[SIGNATURE.args]


def split(step: Step) -> tuple[Any, np.ndarray]:
    """The step's form and its table. That points into the step's arrays: keep the step."""
    table: list[int] = []
    form = _split((step.tasks, step.head, step.stages), table)
    return form, np.array(table, np.int64)


def link(step: Step) -> tuple[int, np.ndarray]:
    """The address of the step's kernel, and its table."""
    form, table = split(step)
    result = _compiled(step.rows, step.lanes, form)
    return result.library.get_pointer_to_function(result.fndesc.llvm_func_name), table
