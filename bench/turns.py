"""A worker's side of taking turns: it builds and compiles beside the others, and measures alone."""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

LONGEST_TURN = 150.0

runner: Connection | None = None
"""Set in a worker process. Without it nobody else is running, and turns are free."""
_has_turn = False


def take_turn(seconds: float = LONGEST_TURN) -> None:
    """Wait until every other worker is stopped. The turn ends with the task, or after `seconds`."""
    global _has_turn
    if runner is not None and not _has_turn:
        runner.send(("turn", seconds))
        runner.recv()
        _has_turn = True


def end_turn() -> None:
    global _has_turn
    _has_turn = False


def compiled(function: Callable[..., Any], autotune: bool = False) -> Callable[..., Any]:
    """`torch.compile` as one graph, whose first call takes the turn once forward and backward are compiled.

    Inductor picks its launch configurations when a kernel first runs, so that happens alone. `autotune`
    times candidates while it compiles, and so takes the turn before.
    """
    from torch._functorch import config
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    options = list_mode_options("max-autotune-no-cudagraphs") if autotune else None

    def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if autotune:
            take_turn(float("inf"))
        with config.patch(force_non_lazy_backward_lowering=True):
            result = compile_fx(graph, inputs, config_patches=options)
        take_turn()
        return result

    return torch.compile(function, backend=inductor, fullgraph=True, dynamic=False)
