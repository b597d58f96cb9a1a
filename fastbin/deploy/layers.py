"""The inference engine's layers: int8 codes in place of latent weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbin.deploy.frozen import FrozenWeight
from fastbin.layers import QuantConv2d, QuantLayer, QuantLinear
from fastbin.ops import rules
from fastbin.ops.backend import compute_dtype, uses_kernels
from fastbin.ops.conv import Convolved
from fastbin.ops.geometry import is_channels_last
from fastbin.ops.inference import run_unit, zero_point_terms
from fastbin.ops.norm import Activation, check_unit
from fastbin.ops.quantize import Encoded, Encoding
from fastbin.ops.weights import QuantizedWeight


class Epilogue(NamedTuple):
    """What follows a convolution in its unit. The defaults leave its output as it is."""

    statistics: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    shortcut: Tensor | None = None
    gate: Tensor | None = None
    activation: Activation = Activation()
    encoding: Encoding | None = None
    with_values: bool = True
    """False if the next layer's codes are all that is read."""


class Product(NamedTuple):
    """A convolution of codes that has not run yet."""

    layer: "PackedLayer"
    x: Tensor
    encoded: Encoded

    def run(self, epilogue: Epilogue) -> tuple[Tensor, Encoded | None]:
        """The unit's output and its codes. An output that nobody reads is not written: its codes stand in."""
        layer, weights, geometry = self.layer, self.layer.weight_quantizer, self.layer.geometry(self.x)
        channels_last = is_channels_last(layer.like) or is_channels_last(self.x)
        # The codes are channels-last, so they cannot tell the next layer of another layout.
        with_values = epilogue.with_values or not channels_last
        grid, rule, _ = epilogue.encoding or (None, "", False)
        low, high, slope, offset, curve = epilogue.activation
        own_grid = None if layer.corrections is None else self.encoded.encoding.grid
        size = geometry.output_size(self.x.shape, layer.weight_codes.shape)
        if epilogue.weight is not None:
            check_unit((self.x.shape[0], len(layer.weight_codes), *size), len(epilogue.weight), epilogue.shortcut)
        values, codes, scale = run_unit(
            uses_kernels(layer.like), self.encoded.codes, self.encoded.scale, own_grid,
            layer.padding_codes, layer.corrections, layer.weight_codes, weights.scale, weights.zero,
            layer.bias, list(geometry), size, compute_dtype(layer.like), channels_last,
            epilogue.statistics, epilogue.weight, epilogue.bias, epilogue.shortcut, epilogue.gate,
            slope, offset, low, high, curve, grid, rule, with_values,
        )  # fmt: skip
        if epilogue.encoding is None:
            return values, None
        unused = scale.new_empty(0)
        return values if with_values else codes, Encoded(epilogue.encoding, codes, unused, scale, unused)


class PackedLayer(QuantLayer):
    """A layer that keeps its weights' codes. One with float inputs also keeps their values."""

    weight_quantizer: FrozenWeight  # type: ignore[assignment]
    weight_codes: Tensor
    weight_values: Tensor | None
    padding_codes: Tensor | None
    corrections: Tensor | None
    like: Tensor
    """Takes the dtype and the layout that `.to()` would give the weights."""
    needs_values = True
    """False if its block reads nothing of its input but the codes."""
    may_wait = True
    """False if its block reads its output before BatchNorm does."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The quantized weights, as floats."""
        weight = self.latent_weight()
        return weight.flatten(1) if isinstance(self, nn.Linear) else weight

    def latent_weight(self) -> Tensor:
        if self.weight_values is not None:
            return self.weight_values
        return self.weight_quantizer.dequantize(self.weight_codes).to(self.like.dtype)

    def quantized_weight(self, dtype: torch.dtype | None = None) -> QuantizedWeight:
        value, frozen = self.latent_weight().to(dtype or self.like.dtype), self.weight_quantizer
        return QuantizedWeight(value, self.weight_codes, frozen.scale, frozen.zero)

    @property
    def multiplies_integers(self) -> bool:
        return self.quantizes_input and self.quantizes_weight

    def product(self, x: Tensor, encoded: Encoded | None) -> Product:
        assert self.input_quantizer is not None
        for tap in self.taps:
            tap.append(x)
        return Product(self, x, encoded or self.input_quantizer.encode(self.input_quantizer.prepare(x)))

    def convolve(self, x: Tensor, encoded: Encoded | None = None, *_: Any, **__: Any) -> Convolved:
        if not self.multiplies_integers:
            return super().convolve(x)
        output = self.product(x, encoded).run(Epilogue())[0]
        return Convolved(output if self.output_scale is None else self.output_scale(output), None, x)


class PackedConv2d(PackedLayer, QuantConv2d):  # type: ignore[override]
    pass


class PackedLinear(PackedLayer, QuantLinear):  # type: ignore[override, misc]
    pass


def install_codes(layer: Any, codes: Tensor, frozen: FrozenWeight) -> None:
    """Turn a quantized layer into a packed one in place. Its input quantizer must be frozen already."""
    dtype, inputs = layer.weight.dtype, layer.input_quantizer
    del layer.weight
    layer.__class__ = PackedLinear if isinstance(layer, nn.Linear) else PackedConv2d
    layer.weight_quantizer, layer.weight_codes = frozen, nn.Parameter(codes, requires_grad=False)
    has_zero_point = inputs is not None and rules.has_zero_point(inputs.rule)
    padding, corrections = zero_point_terms(codes, inputs.grid()) if has_zero_point else (None, None)
    derived = {
        "padding_codes": padding,
        "corrections": corrections,
        "weight_values": frozen.dequantize(codes).to(dtype) if inputs is None else None,
        "like": torch.zeros((1, 2, 2, 1) if isinstance(layer, nn.Conv2d) else (1, 1), dtype=dtype),
    }
    for name, tensor in derived.items():
        layer.register_buffer(name, tensor, persistent=False)
