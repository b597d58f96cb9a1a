"""Kernels on all cores, run by PyTorch's own OpenMP threads.

A second pool would compete with those, which spin for a while after each of PyTorch's ops.
`torch.set_num_threads` sets the number for both.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from torch import Tensor

from fastbin.kernels.cpu.compiling import helper, kernel

_INDEX, _WORD = ir.IntType(64), ir.IntType(32)
_WORKER = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
_START = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), cgutils.voidptr_t, _WORD, _WORD])

# GNU's entry to a parallel region, which LLVM's and Intel's runtimes offer too, except on Windows.
_start_team = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p).value or 0


_has_started = False


def _forget_team() -> None:
    """A forked child would wait forever for threads that only its parent has. So would PyTorch's own ops."""
    global _start_team
    _start_team = 0
    if _has_started:
        torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_team)


def team_entry() -> int:
    """The address of `GOMP_parallel`, or 0 where kernels must stay on one thread."""
    return _start_team


def thread_count() -> int:
    """How many threads a kernel that is started now will have, at most."""
    global _has_started
    count = torch.get_num_threads() if _start_team else 1
    _has_started |= count > 1
    return count


def flat(tensor: Tensor) -> np.ndarray:
    """A tensor's memory from its first element to its last, without a copy. bfloat16 comes as uint16."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    line = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
    return (line.view(torch.uint16) if line.dtype == torch.bfloat16 else line).numpy()


def _team_of(task: Any) -> Any:
    """An intrinsic that starts threads, each of which takes the next task until none is left."""

    def run_team(typing: Any, start: Any, threads: Any, tasks: Any, arguments: Any) -> Any:
        task_type = types.Dispatcher(task)
        task_signature: Any = task_type.get_call_type(typing, (types.int64, *arguments), {})

        def emit(context: Any, b: ir.IRBuilder, _: Any, values: Any) -> None:
            start, threads, tasks, arguments = values
            shared = cgutils.alloca_once_value(b, cgutils.make_anonymous_struct(b, [_INDEX(0), tasks, arguments]))
            worker = ir.Function(b.module, _WORKER, b.module.get_unique_name("worker"))
            worker.linkage = "internal"

            w = ir.IRBuilder(worker.append_basic_block())
            own = w.bitcast(worker.args[0], shared.type)
            counter, own_tasks, own_arguments = (cgutils.gep_inbounds(w, own, 0, field) for field in range(3))
            take, run, leave = (worker.append_basic_block() for _ in range(3))
            w.branch(take)
            w.position_at_end(take)
            number = w.atomic_rmw("add", counter, _INDEX(1), "monotonic")
            w.cbranch(w.icmp_signed("<", number, w.load(own_tasks)), run, leave)
            w.position_at_end(run)
            compiled = task.overloads[task_signature.args]
            context.add_linking_libs([compiled.library])
            inputs = [number, *cgutils.unpack_tuple(w, w.load(own_arguments))]
            context.call_internal_no_propagate(w, compiled.fndesc, task_signature, inputs)
            w.branch(take)
            w.position_at_end(leave)
            w.ret_void()

            data = b.bitcast(shared, cgutils.voidptr_t)
            with b.if_else(b.icmp_signed(">", threads, _INDEX(1))) as (several, one):
                with several:
                    b.call(b.inttoptr(start, _START.as_pointer()), [worker, data, b.trunc(threads, _WORD), _WORD(0)])
                with one:
                    b.call(worker, [data])

        return types.void(start, threads, tasks, arguments), emit

    return intrinsic(run_team)


def parallel(function: Callable) -> Callable[..., None]:
    """Turn `function(task, *arguments)` into `launch(tasks, *arguments)`, which runs tasks 0, 1, ... on all cores.

    Tensors arrive as their `flat` arrays; numbers, arrays, None and tuples as they are. Each mix of types is
    compiled once and kept on disk. Any thread may take any task, so sum partial results by task, afterwards.
    """
    task = helper(function)
    run_team = _team_of(task)

    def start(entry: int, threads: int, tasks: int, arguments: tuple) -> None:
        run_team(entry, threads, tasks, arguments)

    compiled = kernel(start, named_after=function)

    @functools.wraps(function)
    def launch(tasks: int, *arguments: Any) -> None:
        arrays = tuple(flat(argument) if isinstance(argument, Tensor) else argument for argument in arguments)
        compiled(_start_team, thread_count() if tasks > 1 else 1, tasks, arrays)

    launch.task = task  # type: ignore[attr-defined]
    return launch
