"""The processes of a run: their devices, their seeds, and what keeps them in step."""

import random
import sys
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from tqdm import tqdm

from fastbin.errors import FastbinError
from fastbin.objectives import ranks
from fastbin.objectives.base import Objective
from fastbin.ops import choices
from fastbin.quantizers import RunningRange
from fastbin.training.config import TrainConfig
from fastbin.training.host import share_cores

Result = TypeVar("Result")


def create_accelerator(find_unused_parameters: bool = False, **options: Any) -> Accelerator:
    """Accelerate, set up for the loop: no autocast of its own, and on a CPU a share of the cores."""
    # Broadcasting buffers would overwrite the other ranks' updates, and break a second forward through
    # BatchNorm before the backward pass.
    ddp = DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=find_unused_parameters)
    # Without cpu=True, the processes that torchrun starts on a CPU would each train alone. Autocast
    # belongs to TrainStep, which also works with no Accelerator.
    cpu = not torch.accelerator.is_available()
    if cpu:
        share_cores()
    return Accelerator(cpu=cpu, mixed_precision="no", kwargs_handlers=[ddp], **options)


def say(message: str) -> None:
    """Print once, however many processes there are, and clear of the progress bar."""
    if ranks.rank() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def reseed(device: torch.device, *keys: int) -> None:
    """Seed the global generators from a position in the run, so that no random state needs saving."""
    seed = int(np.random.SeedSequence([len(keys), *keys]).generate_state(1, np.uint64)[0])
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def on_main(action: Callable[[], Result]) -> Result:
    """Run `action` on the first rank. All ranks get its result, or its FastbinError."""
    if ranks.world_size() == 1:
        return action()
    outcome: list[Any] = [None]
    if ranks.rank() == 0:
        try:
            outcome = [action()]
        except FastbinError as error:
            outcome = [FastbinError(str(error))]
    dist.broadcast_object_list(outcome, src=0, group=_host_group())
    if isinstance(outcome[0], FastbinError):
        raise outcome[0]
    return outcome[0]


def highest(*values: int) -> list[int]:
    """The maximum of each value over the ranks, without waiting for a GPU."""
    if ranks.world_size() == 1:
        return list(values)
    shared = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group=_host_group())
    return shared.tolist()


def share_routes() -> None:
    """Put the same routes in force on all ranks: for each problem, that of the first rank which has met it."""
    for saved in reversed(ranks.gather_objects(choices.snapshot())):
        choices.adopt(saved)


def distribute(objective: Objective, config: TrainConfig, accelerator: Accelerator) -> nn.Module:
    """The module to call in place of the objective, whose state then equals the first rank's."""
    if accelerator.num_processes > 1:
        if config.sync_batchnorm and accelerator.device.type == "cpu":
            say("SyncBatchNorm needs GPUs: each process normalises its own share of the batch.")
        elif config.sync_batchnorm:
            from timm.layers import convert_sync_batchnorm  # torch's drops BatchNormAct2d's activation

            convert_sync_batchnorm(objective)
        for buffer in objective.buffers():
            first = buffer.detach().contiguous()
            dist.broadcast(first, src=0)
            buffer.copy_(first)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        return accelerator.prepare_model(objective, device_placement=False)


def average_statistics(objective: Objective) -> Callable[[], None]:
    """A function that sets BatchNorm statistics and quantizer ranges to their mean over the ranks."""
    statistics: list[Tensor] = [
        buffer
        for module in objective.modules()
        if isinstance(module, _NormBase | RunningRange)
        for buffer in module.buffers(recurse=False)
        if buffer.is_floating_point()
    ]

    def average() -> None:
        if ranks.world_size() == 1 or not statistics:
            return
        # In float64, values that were already equal come back unchanged.
        flat = torch.cat([buffer.flatten() for buffer in statistics])
        means = (ranks.sum_over_ranks(flat.double()) / ranks.world_size()).to(flat.dtype)
        pieces = means.split([buffer.numel() for buffer in statistics])
        torch._foreach_copy_(statistics, list(map(Tensor.view_as, pieces, statistics)))

    return average


def _host_group() -> dist.ProcessGroup:
    return _gloo_beside(dist.group.WORLD)


@cache
def _gloo_beside(world: dist.ProcessGroup) -> Any:
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo")
