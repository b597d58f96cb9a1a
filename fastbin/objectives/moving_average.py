"""An exponential moving average of a model."""

from collections import defaultdict
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fastbin.layers.derived import safe_copy


class MovingAverage(nn.Module):
    """Averages parameters and BatchNorm statistics. Other buffers (bits, ranges, schedules) are copied.

    Update t keeps min(decay, (1 + t) / (10 + t)) of the past, so that a short run forgets its random start.
    The count is on the device, where a CUDA graph can advance it.
    """

    updates: Tensor

    def __init__(self, model: nn.Module, decay: float) -> None:
        super().__init__()
        self.model = safe_copy(model).requires_grad_(False).eval()
        self.decay = decay
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        """Move the average one step towards `model`."""
        (means, copies), (values, originals) = _state_of(self.model), _state_of(model)
        rate = (9 / (10 + self.updates)).clamp(min=1 - self.decay)
        steps = torch._foreach_sub(values, means)
        torch._foreach_mul_(steps, rate)
        torch._foreach_add_(means, steps)
        for dtype, buffers in copies.items():
            torch._foreach_copy_(buffers, originals[dtype])
        self.updates += 1


def _state_of(model: nn.Module) -> tuple[list[Tensor], dict[torch.dtype, list[Tensor]]]:
    """What is averaged, and what is copied: by dtype, since only then is a copy one launch."""
    averaged: list[Tensor] = list(model.parameters())
    copied: dict[torch.dtype, list[Tensor]] = defaultdict(list)
    for module in model.modules():
        for buffer in module.buffers(recurse=False):
            is_statistic = isinstance(module, _NormBase) and buffer.is_floating_point()
            (averaged if is_statistic else copied[buffer.dtype]).append(buffer)
    return averaged, copied
