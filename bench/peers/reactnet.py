"""ReActNet-A in plain PyTorch, binary or in float."""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.peers.bbg import ScaledSign
from bench.peers.irnet import pool

STAGE_DEPTHS = (1, 2, 2, 6, 2)


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    """In the activation's dtype, so that autocast's bf16 is not promoted."""
    return vector.to(like.dtype)[:, None, None]


class PolySign(torch.autograd.Function):
    """+1 from zero up and -1 below, with the gradient max(0, 2 - 2 abs(x))."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.sign().add_(0.5).sign_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return torch.rsub(ctx.saved_tensors[0].abs(), 2, alpha=2).relu_().mul_(gradient)


class RSign(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        return PolySign.apply(x + per_channel(self.shift, x))


class BinaryConv(nn.Conv2d):
    def __init__(self, inputs: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(inputs, *args, **kwargs)
        self.input_quantizer = RSign(inputs)

    def forward(self, x: Tensor) -> Tensor:
        # The gradient is that of a clip to [-1, 1], without the scale.
        clipped = F.hardtanh(self.weight)
        weight = ScaledSign.apply(self.weight.detach()) + (clipped - clipped.detach())
        return self._conv_forward(self.input_quantizer(x), weight, None)


class RPReLU(nn.Module):
    """The shift is left to the caller, who adds it to BatchNorm's bias."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift, self.offset = nn.Parameter(torch.zeros(channels)), nn.Parameter(torch.zeros(channels))
        self.slope = nn.Parameter(torch.full((channels,), 0.25))

    def forward(self, shifted: Tensor) -> Tensor:
        return F.prelu(shifted, self.slope).add_(per_channel(self.offset, shifted))


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, binary: bool) -> None:
        super().__init__()
        self.conv = (BinaryConv if binary else nn.Conv2d)(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs), RPReLU(outputs)

    def forward(self, x: Tensor) -> Tensor:
        bn = self.bn
        out = F.batch_norm(
            self.conv(x), bn.running_mean, bn.running_var, bn.weight, bn.bias + self.act.shift, self.training
        )
        if self.conv.stride != (1, 1):
            x = F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)
        return self.act(out.add_(x if x.shape == out.shape else torch.cat([x, x], 1)))


class ReActNet(nn.Module):
    def __init__(self, classes: int, binary: bool = True, channels: int = 32) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            OrderedDict(conv=nn.Conv2d(3, channels, 3, 2, 1, bias=False), bn=nn.BatchNorm2d(channels))
        )
        self.stages = nn.Sequential()
        for index, depth in enumerate(STAGE_DEPTHS):
            shapes = [(channels, channels, 3, 2 if index else 1), (channels, 2 * channels, 1, 1)]
            channels *= 2
            shapes += [(channels, channels, size, 1) for _ in range(depth - 1) for size in (3, 1)]
            self.stages.append(nn.Sequential(*(Unit(*shape, binary) for shape in shapes)))
        self.fc = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(pool(self.stages(self.stem(images))))
