"""The inference engine's BatchNorm, which runs in the epilogue of its unit's convolution."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.deploy.frozen import WideBuffers
from fastbin.fusion.epilogue import running_statistics
from fastbin.fusion.parts import FoldedNorm
from fastbin.fusion.walk import described_units
from fastbin.layers import RPReLU


class PackedNorm(WideBuffers, FoldedNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (part.to(self.statistics.dtype) for part in (self.weight, self.bias))
        return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, eps=self.eps)


def fold_units(model: nn.Module) -> None:
    """Freeze every plain BatchNorm of the model, in place."""
    shifts = {
        unit.norm: unit.activation.shift for unit in described_units(model) if isinstance(unit.activation, RPReLU)
    }
    norm: Any
    for norm in model.modules():
        if type(norm) is nn.BatchNorm2d and norm.affine and norm.running_mean is not None:
            shifted = (norm.bias + shifts[norm]).detach() if norm in shifts else None
            norm.register_buffer("statistics", running_statistics(norm), persistent=False)
            norm.register_buffer("shifted_bias", shifted, persistent=False)
            norm.__class__ = PackedNorm
