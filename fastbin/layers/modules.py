"""Drop-in quantized versions of `nn.Conv2d` and `nn.Linear`, and of timm's variants of them."""

from typing import Any, cast

import torch.nn.functional as F
from timm import layers as timm_layers
from timm.layers.padding import get_same_padding
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers.base import QuantLayer
from fastbin.ops.geometry import Geometry
from fastbin.ops.quantize import as_images
from fastbin.ops.weights import LONGEST_FILTER
from fastbin.quantizers import QuantizerSpec

Precision = QuantizerSpec | int | None


def conv_geometry(conv: nn.Conv2d, x: Tensor) -> Geometry:
    """The layer's geometry on this input. Padding that is not zeros is applied beforehand, and left out."""
    left, right, top, bottom = conv._reversed_padding_repeated_twice if conv.padding_mode == "zeros" else (0,) * 4
    if getattr(conv, "same_pad", False):
        rows, columns = (
            get_same_padding(x.shape[2 + axis], conv.kernel_size[axis], conv.stride[axis], conv.dilation[axis])
            for axis in (0, 1)
        )
        top, left, bottom, right = rows // 2, columns // 2, rows - rows // 2, columns - columns // 2
    stride, dilation = conv.stride, conv.dilation
    return Geometry(stride[0], stride[1], top, left, bottom, right, dilation[0], dilation[1], conv.groups)


class QuantConv2d(QuantLayer, nn.Conv2d):
    """`nn.Conv2d` with quantized weights and inputs: each a bit width, a `QuantizerSpec`, or None for float."""

    same_pad = False
    """Pad as TensorFlow does, by the size of the input."""

    def __init__(self, *args: Any, weight: Precision = 8, activation: Precision = 8, **kwargs: Any) -> None:
        nn.Conv2d.__init__(self, *args, **kwargs)
        self.attach_quantizers(weight, activation)

    def latent_weight(self) -> Tensor:
        return self.weight

    def geometry(self, x: Tensor) -> Geometry:
        return conv_geometry(self, x)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 3:
            return self.forward(input[None])[0]
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return self.convolve(input).output


class QuantStdConv2d(QuantConv2d):
    """timm's weight-standardised convolutions: what is quantized is the standardised weight."""

    eps: float
    gain: Tensor
    scale: float

    def latent_weight(self) -> Tensor:
        centred = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        weight = centred * (centred.square().mean((1, 2, 3), keepdim=True) + self.eps).rsqrt()
        return weight * (self.gain * self.scale) if hasattr(self, "gain") else weight


class QuantLinear(QuantLayer, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with quantized weights and inputs: each a bit width, a `QuantizerSpec`, or None for float."""

    def __init__(self, *args: Any, weight: Precision = 8, activation: Precision = 8, **kwargs: Any) -> None:
        nn.Linear.__init__(self, *args, **kwargs)
        self.attach_quantizers(weight, activation)

    def latent_weight(self) -> Tensor:
        return self.weight[:, :, None, None]

    def geometry(self, x: Tensor) -> Geometry:
        return Geometry()

    def float_product(self, x: Tensor, weight: Tensor) -> Tensor:
        return as_images(F.linear(x.flatten(1), weight.flatten(1), self.bias))

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(as_images(input)).output.reshape(*input.shape[:-1], self.out_features)


_QUANTIZED_CLASS: dict[type, type[QuantLayer]] = {
    nn.Conv2d: QuantConv2d,
    timm_layers.Conv2dSame: QuantConv2d,
    timm_layers.StdConv2d: QuantStdConv2d,
    timm_layers.StdConv2dSame: QuantStdConv2d,
    timm_layers.ScaledStdConv2d: QuantStdConv2d,
    timm_layers.ScaledStdConv2dSame: QuantStdConv2d,
    nn.Linear: QuantLinear,
    timm_layers.Linear: QuantLinear,
}


def obstacle(layer: nn.Module) -> str | None:
    """Why this layer cannot be quantized, or None if it can."""
    if type(layer) not in _QUANTIZED_CLASS:
        return f"no quantized form of {type(layer).__name__}"
    weight = cast(Tensor, layer.weight)
    if weight.numel() == 0:
        return "it has no weights"
    if weight[0].numel() > LONGEST_FILTER:
        return f"more than {LONGEST_FILTER} weights in a filter"
    return None


def quantize_layer(layer: nn.Module, weight: Precision = 8, activation: Precision = 8) -> QuantLayer:
    """Turn a layer into its quantized form in place. It keeps its parameters and its hooks."""
    if reason := obstacle(layer):
        raise FastbinError(f"Cannot quantize {layer}: {reason}.")
    original: Any = type(layer)
    layer.__class__ = _QUANTIZED_CLASS[original]
    assert isinstance(layer, QuantLayer)
    try:
        layer.attach_quantizers(weight, activation)
    except FastbinError:
        layer.__class__ = original
        raise
    if isinstance(layer, QuantConv2d) and original is timm_layers.Conv2dSame:
        layer.same_pad = True
    return layer
