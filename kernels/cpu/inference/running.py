"""Running a list of steps in one native call.

`steps` is int64 [steps, 3]: a kernel's address, its table's, and its number of tasks. `bases` is int64 [bases, 2]: an
address, and the bytes by which it moves for each image. Base 0 is the workspace, which moves for each thread instead.
"""

from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.control import fetch_add, observe, pause
from fastbin.kernels.cpu.inference.steps import SIGNATURE
from fastbin.kernels.cpu.threads import parallel, thread_count
from fastbin.kernels.cpu.tracing import Memory, Value, builder, inline, llvm_type

MOST_BASES = 64
_LINE = 16  # int32 counters that far apart share no cache line


def _typed_call(_: Any, function: Any, table: Any, bases: Any, task: Any) -> Any:
    def emit(context: Any, b: Any, __: Any, values: Any) -> None:
        kind = context.call_conv.get_function_type(SIGNATURE.return_type, SIGNATURE.args)
        callee = b.inttoptr(values[0], kind.as_pointer())
        context.call_conv.call_function(b, callee, SIGNATURE.return_type, SIGNATURE.args, values[1:])

    return types.void(types.int64, *SIGNATURE.args), emit


_call_step: Any = intrinsic(_typed_call)


@inline
def _address(memory: Memory) -> Value:
    return Value(types.int64, 0, builder().ptrtoint(memory.pointer, llvm_type(types.int64)))


@parallel
def _run(
    worker: int, workers: int, steps: Any, bases: Any, first: int, end: int, together: bool, counters: Any
) -> None:
    """Each worker takes whole images, or `together` they share out each step of each image.

    There a worker begins with its own share, whose inputs it has just written, and then takes what others have not
    begun. So it waits only for tasks that are running, however few threads really exist.
    """
    own = v.scratch(types.int64, MOST_BASES)
    image, line = first if together else first + fetch_add(counters, 0, 1), 0
    while image < end:
        own[0] = bases[0, 0] + (0 if together else worker * bases[0, 1])
        for base in range(1, len(bases)):
            own[base] = bases[base, 0] + image * bases[base, 1]
        for step in range(len(steps)):
            function, table, tasks = steps[step, 0], steps[step, 1], steps[step, 2]
            if not together:
                for task in range(tasks):
                    _call_step(function, table, _address(own), task)
                continue
            finished = (line + workers) * _LINE
            for turn in range(workers):
                share, count = (worker + turn) % workers, 0
                start, stop = -(-share * tasks // workers), -(-(share + 1) * tasks // workers)
                begun = (line + share) * _LINE
                while start + observe(counters, begun) < stop:
                    task = start + fetch_add(counters, begun, 1)
                    if task < stop:
                        _call_step(function, table, _address(own), task)
                        count += 1
                if (fetch_add(counters, finished, count) + count if count else observe(counters, finished)) == tasks:
                    break
            while observe(counters, finished) < tasks:
                pause()
            line += workers + 1
        image = image + 1 if together else first + fetch_add(counters, 0, 1)


def workspaces_needed(images: int) -> int:
    return thread_count() if images >= thread_count() else 1


def run(steps: np.ndarray, bases: np.ndarray, images: int, workspaces: int) -> None:
    """Run the steps on each image. Threads take whole images while there are enough, and share the rest."""
    apart = images - images % workspaces if workspaces > 1 else 0
    if apart:
        _run(workspaces, workspaces, steps, bases, 0, apart, False, np.zeros(1, np.int32))
    if apart < images:
        threads = thread_count()
        lines = (images - apart) * len(steps) * (threads + 1) if threads > 1 else 1
        _run(threads, threads, steps, bases, apart, images, threads > 1, np.zeros(lines * _LINE, np.int32))
