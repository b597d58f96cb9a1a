"""Collectives for objectives and evaluation. In a single process they change nothing."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")


def world_size() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if world_size() > 1 else 0


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum of every rank's tensor, without gradient."""
    total = tensor.detach()
    if world_size() > 1:
        total = total.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
    return total


def gather(rows: Tensor) -> Tensor:
    """`(B, ...)` from each rank as `(world_size * B, ...)`, in rank order, without gradient. B is equal on all."""
    rows = rows.detach()
    if world_size() == 1:
        return rows
    gathered = rows.new_empty((world_size(), *rows.shape))
    dist.all_gather(list(gathered), rows.contiguous())
    return gathered.flatten(0, 1)


def gather_with_gradient(rows: Tensor) -> Tensor:
    """`gather`, through which each rank's rows receive the gradient of every rank's loss.

    With a mean over its own anchors as each rank's loss, DDP's gradients equal those of one large batch.
    """
    return _Gather.apply(rows) if world_size() > 1 else rows


def gather_objects(value: Value) -> list[Value]:
    """Every rank's value in rank order. It waits for the device, so it is not for a training step."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        return gather(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks(gradient).chunk(world_size())[rank()]
