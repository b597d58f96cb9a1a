"""wNaM in plain PyTorch, for any timm model: min-max fake quantization around float products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.peers.ssql import QuantizeActivation, at_least_fp32, quantize_weight

MOMENTUM = 0.1


class Rounding(nn.Module):
    """The arithmetic of a quantizer. `libraries` has the same on other people's ops."""

    layers: tuple[type, ...] = (nn.Conv2d, nn.Linear)
    """The layers that it serves. The others take the plain arithmetic."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits, self.levels = bits, 2.0**bits - 1

    def weight(self, weight: Tensor) -> Tensor:
        return quantize_weight(weight, self.levels)

    def activation(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return QuantizeActivation.apply(x, low, high, self.levels)


class RunningQuantizer(nn.Module):
    """Quantizes over the range of earlier steps, so that a compiler needs one pass for both jobs.

    The first call takes its own range. Make it before compiling.
    """

    range: Tensor

    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self.rounding, self.is_primed = rounding, False
        self.register_buffer("range", torch.zeros(2), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        # In memory order the reduction copies nothing.
        flat = x.detach().permute(0, 2, 3, 1) if x.ndim == 4 and x.stride(1) == 1 else x.detach()
        low, high = flat.aminmax()
        seen = at_least_fp32(torch.stack([low.clamp(max=0), high.clamp(min=0)]))
        if not self.is_primed:
            self.range.copy_(seen)
            self.is_primed = True
        before = self.range.clone()
        self.range.lerp_(seen, MOMENTUM)
        return self.rounding.activation(x, before[0], before[1])


class MinMaxConv2d(nn.Conv2d):
    inputs: RunningQuantizer
    weights: Rounding

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(self.inputs(x), self.weights.weight(self.weight), self.bias)


class MinMaxLinear(nn.Linear):
    inputs: RunningQuantizer
    weights: Rounding

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.inputs(x), self.weights.weight(self.weight), self.bias)


def quantize_layer(layer: Any, weight_bits: int, input_bits: int, rounding: type[Rounding] = Rounding) -> Any:
    rounding = rounding if isinstance(layer, rounding.layers) else Rounding
    layer.__class__ = MinMaxConv2d if isinstance(layer, nn.Conv2d) else MinMaxLinear
    layer.inputs, layer.weights = RunningQuantizer(rounding(input_bits)), rounding(weight_bits)
    return layer


def quantize(model: Any, weight_bits: int, input_bits: int, rounding: type[Rounding] = Rounding) -> nn.Module:
    """Convert every convolution and linear layer but the first and the classifier, in place."""
    edges = [model.get_submodule(model.pretrained_cfg["first_conv"]), model.get_classifier()]
    for name, layer in list(model.named_modules()):
        if not isinstance(layer, nn.Conv2d | nn.Linear) or layer in edges:
            continue
        if type(layer) is not nn.Conv2d and not isinstance(layer, nn.Linear):
            raise ValueError(f"The peer has no quantized form of {name}, a {type(layer).__name__}.")
        quantize_layer(layer, weight_bits, input_bits, rounding)
    return model
