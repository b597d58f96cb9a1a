"""The inference engine's layers: int8 codes in place of latent weights."""

from typing import Any

import torch
from torch import Tensor, nn

from fastbin.deploy.frozen import FrozenWeight
from fastbin.fusion.parts import EngineLayer
from fastbin.fusion.unit import Flow
from fastbin.layers import QuantConv1d, QuantConv2d, QuantConvTranspose2d, QuantLayer, QuantLinear
from fastbin.ops import rules
from fastbin.ops.backend import compute_dtype
from fastbin.ops.conv import Convolved
from fastbin.ops.epilogue import Epilogue
from fastbin.ops.geometry import is_channels_last
from fastbin.ops.inference import Filters, OutputFormat, run_unit, zero_point_terms
from fastbin.ops.quantize import Encoded
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.fit import weight_units


class PackedLayer(EngineLayer, QuantLayer):
    """A layer that keeps its weights' codes. One with float inputs also keeps their values."""

    weight_quantizer: FrozenWeight  # type: ignore[assignment]
    weight_codes: Tensor
    weight_values: Tensor | None
    padding_codes: Tensor | None
    corrections: Tensor | None
    weight_shape: torch.Size
    like: Tensor
    """Takes the dtype and the layout that `.to()` would give the weights."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The quantized weights, as floats."""
        return self.in_own_shape(self.latent_weight())

    def in_own_shape(self, latent: Tensor) -> Tensor:
        return latent.reshape(self.weight_shape)

    def latent_weight(self) -> Tensor:
        if self.weight_values is not None:
            return self.weight_values
        weight = self.weight_quantizer.dequantize(self.weight_codes)
        if self.input_quantizer is not None and rules.has_zero_point(self.input_quantizer.rule):
            # The codes make up for an input with a scale per channel.
            ones = weight.new_ones(len(weight))
            weight = weight * weight_units(ones, self.input_quantizer.grid()[:, rules.SCALE], weight.shape[1])
        return weight.to(self.like.dtype)

    def quantized_weight(self, dtype: torch.dtype | None = None) -> QuantizedWeight:
        value, frozen = self.latent_weight().to(dtype or self.like.dtype), self.weight_quantizer
        return QuantizedWeight(value, self.weight_codes, frozen.scale, frozen.zero)

    @property
    def takes_epilogue(self) -> bool:
        return self.multiplies_integers and self.ends_with_product

    def run_unit(self, flow: Flow, epilogue: Epilogue | None, with_values: bool = True) -> Flow:
        inputs, weights = self.input_quantizer, self.weight_quantizer
        assert inputs is not None
        for tap in self.taps:
            tap.append(flow.value)
        encoded = flow.encoded or inputs.encode(self.prepare(flow.value))
        filters = Filters(
            self.weight_codes, weights.scale, weights.zero, self.product_bias, self.padding_codes, self.corrections
        )
        channels_last = is_channels_last(self.like) or is_channels_last(flow.like)
        # Codes are always channels-last, so alone they could not tell the next layer of another layout.
        output = OutputFormat(compute_dtype(self.like), channels_last, with_values or not channels_last)
        return Flow(*run_unit(encoded, filters, self.geometry(flow.like), epilogue, output))

    def convolve(self, x: Tensor, encoded: Encoded | None = None, *_: Any, **__: Any) -> Convolved:
        if not self.multiplies_integers:
            return super().convolve(x)
        assert self.input_quantizer is not None
        prepared = self.prepare(x)
        output = self.run_unit(Flow(x, encoded or self.input_quantizer.encode(prepared)), None).value
        return Convolved(self.complete(output, prepared), None, x)


class PackedConv2d(PackedLayer, QuantConv2d):  # type: ignore[override]
    pass


class PackedLinear(PackedLayer, QuantLinear):  # type: ignore[override, misc]
    pass


class PackedConv1d(PackedLayer, QuantConv1d):  # type: ignore[override]
    pass


class PackedConvTranspose2d(PackedLayer, QuantConvTranspose2d):  # type: ignore[override]
    in_own_shape = QuantConvTranspose2d.in_own_shape  # type: ignore[assignment]


_PACKED_CLASS: dict[type, type[PackedLayer]] = {
    QuantConv1d: PackedConv1d,
    QuantConv2d: PackedConv2d,
    QuantConvTranspose2d: PackedConvTranspose2d,
    QuantLinear: PackedLinear,
}


def install_codes(layer: Any, codes: Tensor, frozen: FrozenWeight) -> None:
    """Turn a quantized layer into a packed one in place. Its input quantizer must be frozen already."""
    dtype, inputs, layer.weight_shape = layer.weight.dtype, layer.input_quantizer, layer.weight.shape
    del layer.weight
    layer.__class__ = next(packed for kind, packed in _PACKED_CLASS.items() if isinstance(layer, kind))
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
