"""Drop-in quantized convolutions and linear layers, timm's variants included. Each is one 2-D product."""

from math import prod
from typing import Any

import torch.nn.functional as F
from einops import rearrange
from timm import layers as timm_layers
from timm.layers.padding import get_same_padding
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastbin.errors import FastbinError
from fastbin.layers.base import QuantLayer
from fastbin.layers.tracing import TracedWhole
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


class QuantConv2d(QuantLayer, TracedWhole, nn.Conv2d):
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

    def forward(self, input: Tensor | None = None, *, x: Tensor | None = None) -> Tensor:
        """[N, C, H, W] or [C, H, W]. PyTorch calls the argument `input`, and timm's variants call it `x`."""
        input = x if input is None else input
        assert input is not None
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


class QuantConv1d(QuantLayer, TracedWhole, nn.Conv1d):
    """`nn.Conv1d` with quantized weights and inputs, as a convolution over an image of one row."""

    def __init__(self, *args: Any, weight: Precision = 8, activation: Precision = 8, **kwargs: Any) -> None:
        nn.Conv1d.__init__(self, *args, **kwargs)
        self.attach_quantizers(weight, activation)

    def latent_weight(self) -> Tensor:
        return self.weight.unsqueeze(2)

    def geometry(self, x: Tensor) -> Geometry:
        left, right = self._reversed_padding_repeated_twice if self.padding_mode == "zeros" else (0, 0)
        (stride,), (dilation,) = self.stride, self.dilation
        return Geometry(stride_x=stride, left=left, right=right, dilation_x=dilation, groups=self.groups)

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 2:
            return self.forward(input[None])[0]
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        return self.convolve(input.unsqueeze(2)).output.squeeze(2)


class QuantConvTranspose2d(QuantLayer, TracedWhole, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with quantized weights and inputs.

    A 1x1 product, with a filter for each output channel and tap, gives every pixel's patch of the output, and
    the patches are added up. The other way, a convolution over inserted zeros, has no form for signs.
    """

    def __init__(self, *args: Any, weight: Precision = 8, activation: Precision = 8, **kwargs: Any) -> None:
        nn.ConvTranspose2d.__init__(self, *args, **kwargs)
        self.attach_quantizers(weight, activation)

    def latent_weight(self) -> Tensor:
        return rearrange(self.weight, "(group i) o y x -> (group o y x) i 1 1", group=self.groups)

    def in_own_shape(self, latent: Tensor) -> Tensor:
        rows, columns = self.kernel_size
        return rearrange(latent, "(group o y x) i 1 1 -> (group i) o y x", group=self.groups, y=rows, x=columns)

    @property
    def product_bias(self) -> None:
        """Patches overlap, so the bias is added to their sum."""

    def geometry(self, x: Tensor) -> Geometry:
        return Geometry(groups=self.groups)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if input.dim() == 3:
            return self.forward(input[None], output_size and output_size[-2:])[0]
        layer: Any = self
        window, stride, padding, dilation = layer.kernel_size, layer.stride, layer.padding, layer.dilation
        extra = self._output_padding(input, output_size, stride, padding, window, 2, dilation)
        covered = tuple((input.shape[2 + i] - 1) * stride[i] + dilation[i] * (window[i] - 1) + 1 for i in (0, 1))
        output = F.fold(self.convolve(input).output.flatten(2), covered, window, dilation, 0, stride)
        output = F.pad(output, (-padding[1], extra[1] - padding[1], -padding[0], extra[0] - padding[0]))
        return output if self.bias is None else output + self.bias.to(output.dtype)[:, None, None]


class QuantLinear(QuantLayer, TracedWhole, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with quantized weights and inputs: each a bit width, a `QuantizerSpec`, or None for float."""

    def __init__(self, *args: Any, weight: Precision = 8, activation: Precision = 8, **kwargs: Any) -> None:
        nn.Linear.__init__(self, *args, **kwargs)
        self.attach_quantizers(weight, activation)

    def latent_weight(self) -> Tensor:
        return self.weight[:, :, None, None]

    def geometry(self, x: Tensor) -> Geometry:
        return Geometry()

    def float_product(self, x: Tensor, weight: Tensor) -> Tensor:
        return as_images(F.linear(x.flatten(1), weight.flatten(1), self.product_bias))

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(as_images(input)).output.reshape(*input.shape[:-1], self.out_features)


_QUANTIZED_CLASS: dict[type, type[QuantLayer]] = {
    nn.Conv2d: QuantConv2d,
    timm_layers.Conv2dSame: QuantConv2d,
    timm_layers.StdConv2d: QuantStdConv2d,
    timm_layers.StdConv2dSame: QuantStdConv2d,
    timm_layers.ScaledStdConv2d: QuantStdConv2d,
    timm_layers.ScaledStdConv2dSame: QuantStdConv2d,
    nn.Conv1d: QuantConv1d,
    nn.ConvTranspose2d: QuantConvTranspose2d,
    nn.Linear: QuantLinear,
    timm_layers.Linear: QuantLinear,
}


def obstacle(layer: nn.Module) -> str | None:
    """Why this layer cannot be quantized, or None if it can."""
    kind = parametrize.type_before_parametrizations(layer)
    if kind not in _QUANTIZED_CLASS:
        return f"no quantized form of {kind.__name__}"
    if weight_count(layer) == 0:
        return "it has no weights"
    if filter_length(layer) > LONGEST_FILTER:
        return f"more than {LONGEST_FILTER} weights in a filter"
    return None


def weight_count(layer: Any) -> int:
    """How many weights a convolution or linear layer has, however it stores them."""
    if isinstance(layer, nn.Linear):
        return layer.in_features * layer.out_features
    return layer.in_channels // layer.groups * layer.out_channels * prod(layer.kernel_size)


def filter_length(layer: Any) -> int:
    """How many products go into one integer sum."""
    if isinstance(layer, nn.Linear):
        return layer.in_features
    return layer.in_channels // layer.groups * (1 if layer.transposed else prod(layer.kernel_size))


def quantize_layer(layer: nn.Module, weight: Precision = 8, activation: Precision = 8) -> QuantLayer:
    """Turn a convolution or linear layer into its quantized form in place. It keeps its parameters and its hooks.

    `weight` and `activation` are each a bit width, a `QuantizerSpec`, or None for float.
    """
    if reason := obstacle(layer):
        raise FastbinError(f"Cannot quantize {layer}: {reason}.")
    original: Any = type(layer)
    kind = parametrize.type_before_parametrizations(layer)
    quantized: Any = _QUANTIZED_CLASS[kind]
    if kind is not original:  # PyTorch gives each parametrized layer a subclass that computes its weight
        quantized = type(f"Parametrized{quantized.__name__}", (quantized,), dict(vars(original)))
    layer.__class__ = quantized
    assert isinstance(layer, QuantLayer)
    try:
        layer.attach_quantizers(weight, activation)
    except FastbinError:
        layer.__class__ = original
        raise
    if isinstance(layer, QuantConv2d) and kind is timm_layers.Conv2dSame:
        layer.same_pad = True
    return layer
