"""BBG in plain PyTorch, on timm's ResNets of basic blocks."""

from typing import Any

import timm
import torch
from torch import Tensor, nn


class Step(torch.autograd.Function):
    """1 above 0.5 and otherwise 0. The gradient passes strictly between 0 and 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)  # the gate keeps it anyway
        return x.clamp(0, 1).round_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return torch.ops.aten.hardtanh_backward(gradient, ctx.saved_tensors[0], 0.0, 1.0)


class ScaledSign(torch.autograd.Function):
    """Each filter's signs times its mean magnitude, with the gradient passed unchanged."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        scale = weight.abs().mean((1, 2, 3), keepdim=True)
        return torch.where(weight >= 0, scale, -scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


class GatedBlock(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv1, self.bn1, self.conv2, self.bn2 = block.conv1, block.bn1, block.conv2, block.bn2
        self.downsample = block.downsample or nn.Identity()
        self.gate1, self.gate2 = (nn.Parameter(torch.ones(block.conv2.out_channels)) for _ in range(2))

    @staticmethod
    def unit(x: Tensor, conv: nn.Conv2d, norm: nn.Module, gate: Tensor, shortcut: Tensor) -> Tensor:
        weight = ScaledSign.apply(conv.weight - conv.weight.mean((1, 2, 3), keepdim=True))
        out = norm(conv._conv_forward(Step.apply(x), weight, None))
        return out.addcmul_(shortcut, gate.to(out.dtype)[:, None, None])

    def forward(self, x: Tensor) -> Tensor:
        x = self.unit(x, self.conv1, self.bn1, self.gate1, self.downsample(x))
        return self.unit(x, self.conv2, self.bn2, self.gate2, x)


def bbg_resnet(name: str, classes: int) -> nn.Module:
    net: Any = timm.create_model(name, num_classes=classes)
    net.act1 = nn.Identity()
    for number in range(1, 5):
        setattr(net, f"layer{number}", nn.Sequential(*map(GatedBlock, getattr(net, f"layer{number}"))))
    return net
