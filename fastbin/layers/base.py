"""What quantized convolutions and linear layers share. Both compute on [N, C, H, W]."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastbin.layers.output_scale import OutputScale
from fastbin.ops.backend import compute_dtype
from fastbin.ops.conv import Convolved, quantized_conv2d
from fastbin.ops.geometry import Geometry, is_channels_last
from fastbin.ops.quantize import Encoded
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers import (
    InputQuantizer,
    QuantizerSpec,
    WeightQuantizer,
    input_quantizer,
    weight_quantizer,
)


class Tap(Protocol):
    def append(self, x: Tensor, /) -> None: ...


class WeightSource(Protocol):
    def weight_of(self, layer: "QuantLayer", dtype: torch.dtype) -> QuantizedWeight: ...

    def clear(self) -> None: ...


class QuantLayer(nn.Module):
    """With both quantizers on, the product is one of integers. With either off or None it is a float one."""

    weight: Tensor
    bias: Tensor | None
    input_quantizer: InputQuantizer | None
    weight_quantizer: WeightQuantizer | None
    output_scale: OutputScale | None
    taps: tuple[Tap, ...]
    weight_source: WeightSource | None

    def latent_weight(self) -> Tensor:
        """The real weights that are quantized, as [outputs, inputs, height, width]."""
        raise NotImplementedError

    def in_own_shape(self, latent: Tensor) -> Tensor:
        """A tensor laid out as `latent_weight`, in the shape of `weight`."""
        return latent.reshape(self.weight.shape)

    @property
    def product_bias(self) -> Tensor | None:
        """What `convolve` adds to each filter's sum."""
        return self.bias

    def geometry(self, x: Tensor) -> Geometry:
        raise NotImplementedError

    def float_product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.geometry(x).convolve(x, weight, self.product_bias)

    def attach_quantizers(self, weight: QuantizerSpec | int | None, activation: QuantizerSpec | int | None) -> None:
        """A number stands for min-max quantization at that many bits."""
        weight, activation = (QuantizerSpec("minmax", s) if isinstance(s, int) else s for s in (weight, activation))
        latent = self.latent_weight().detach()
        channels = latent.shape[1] * getattr(self, "groups", 1)
        self.weight_quantizer = None if weight is None else self.adopt(weight_quantizer(weight, latent))
        self.input_quantizer = None if activation is None else self.adopt(input_quantizer(activation, channels))
        self.output_scale, self.weight_source, self.taps = None, None, ()

    def adopt(self, part: Any) -> Any:
        """Give a new part this layer's device and mode. Its state stays in float32 unless the layer is wider."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        return part.to(self.weight.device, dtype).train(self.training)

    @property
    def quantizes_input(self) -> bool:
        return self.input_quantizer is not None and self.input_quantizer.enabled

    @property
    def quantizes_weight(self) -> bool:
        return self.weight_quantizer is not None and self.weight_quantizer.enabled

    def quantized_weight(self, dtype: torch.dtype | None = None) -> QuantizedWeight:
        assert self.weight_quantizer is not None
        dtype = dtype or self.weight.dtype
        if self.weight_source is not None:
            return self.weight_source.weight_of(self, dtype)
        return self.weight_quantizer(self.latent_weight(), dtype)

    def effective_weight(self, dtype: torch.dtype) -> Tensor:
        return self.quantized_weight(dtype).value if self.quantizes_weight else self.latent_weight()

    def convolve(
        self, x: Tensor, encoded: Encoded | None = None, with_moments: bool = False, with_input: bool = False
    ) -> Convolved:
        """The layer's output. `encoded` are the codes of x, if the layer before has emitted them."""
        for tap in self.taps:
            tap.append(x)
        dtype, quantizer = compute_dtype(self.weight), self.input_quantizer
        if quantizer is not None and self.quantizes_input and self.quantizes_weight:
            prepared = quantizer.prepare(x)
            weight = self.quantized_weight(dtype)
            output, moments, same = quantized_conv2d(
                prepared,
                quantizer.encode(prepared) if encoded is None else encoded,
                weight,
                self.product_bias,
                self.geometry(x),
                channels_last=self.weight.dim() == 4 and is_channels_last(self.weight),
                with_moments=with_moments and self.output_scale is None,
                with_input=with_input and not quantizer.standardize,
            )
            x = x if quantizer.standardize else same
        else:
            values = x if quantizer is None else quantizer(x)
            output, moments = self.float_product(values, self.effective_weight(dtype)), None
        if self.output_scale is not None and self.quantizes_weight:
            output = self.output_scale(output)
        return Convolved(output, moments, x)


def quantized_layers(model: nn.Module) -> dict[str, QuantLayer]:
    """The model's quantized layers by name, in the order of their definition."""
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLayer)}


@contextmanager
def tapped(layers: Iterable[QuantLayer], taps: Iterable[Tap]) -> Iterator[None]:
    """Show each layer's inputs to its tap. Unlike a hook, a tap leaves the layer fused."""
    pairs = list(zip(layers, taps, strict=True))
    for layer, tap in pairs:
        layer.taps = (*layer.taps, tap)
    try:
        yield
    finally:
        for layer, _ in pairs:
            layer.taps = layer.taps[:-1]


@contextmanager
def tap_inputs(layers: Iterable[QuantLayer]) -> Iterator[list[list[Tensor]]]:
    """Collect the inputs that each layer sees, as [N, C, H, W]; a linear layer's are [rows, features, 1, 1]."""
    layers = list(layers)
    inputs: list[list[Tensor]] = [[] for _ in layers]
    with tapped(layers, inputs):
        yield inputs
