"""Where a run stopped being finite."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastbin.data.batches import Batch
from fastbin.objectives import ranks
from fastbin.training.step import TrainStep


def first_bad_state(module: nn.Module) -> str | None:
    """The first weight that is not finite, else the first buffer with a NaN (an empty range is infinite)."""
    bad = {name: ~weight.isfinite().all() for name, weight in module.named_parameters()}
    bad |= {name: buffer.isnan().any() for name, buffer in module.named_buffers()}
    flags = torch.stack(list(bad.values())).tolist()
    return next((_shown(name) for name, flag in zip(bad, flags, strict=True) if flag), None)


def first_bad_layer(step: TrainStep, batch: Batch) -> str:
    """Repeat a failed step's passes on all ranks, and say where the first value that is not finite arose."""
    found: list[tuple[int, str]] = []
    calls = 0

    def inspect(what: str, values: Any) -> None:
        nonlocal calls
        calls += 1
        if not found and not _finite(values):
            found.append((calls, what))

    def after_forward(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        inspect(f"the output of {_shown(name)} ({type(module).__name__})", output)

    weights = {name: weight for name, weight in step.objective.named_parameters() if weight.requires_grad}
    with ExitStack() as hooks:
        hooks.enter_context(
            step.objective.register_forward_pre_hook(lambda _, inputs: inspect("the input batch", inputs))
        )
        for name, module in list(step.objective.named_modules())[1:]:
            hooks.enter_context(module.register_forward_hook(partial(after_forward, name)))
        for name, weight in weights.items():
            hooks.enter_context(weight.register_hook(partial(inspect, f"the gradient of {_shown(name)}")))
        for part, _ in step.parts(batch):
            loss, _ = step.loss(part)
            inspect("the loss itself; every layer's output is finite", loss)
            torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    if everywhere := [place for places in ranks.gather_objects(found) for place in places]:
        return min(everywhere)[1]
    return first_bad_state(step.objective) or "the norm of the whole gradient"


def _finite(values: Any) -> bool:
    return all(value.isfinite().all() for value in tree_leaves(values) if isinstance(value, Tensor))


def _shown(name: str) -> str:
    return name.removeprefix("model.")
