"""What quantized convolutions and linear layers share. Both compute on [N, C, H, W]."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastbin.layers.offsets import Offsets, pixel_sums
from fastbin.layers.output_scale import OutputScale
from fastbin.ops import rules
from fastbin.ops.backend import compute_dtype, widened
from fastbin.ops.conv import Convolved, quantized_conv2d
from fastbin.ops.geometry import Geometry, is_channels_last
from fastbin.ops.quantize import Encoded
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers import (
    InputQuantizer,
    Quantizer,
    QuantizerSpec,
    WeightQuantizer,
    input_quantizer,
    weight_quantizer,
)
from fastbin.quantizers.fit import LayerFit

_OTHER_WEIGHTS = 0.5  # a relative distance. Fresh random weights lie 1.4 apart, and a late average far closer.


class Tap(Protocol):
    def append(self, x: Tensor, /) -> None: ...


class WeightSource(Protocol):
    def weight_of(self, layer: "QuantLayer", dtype: torch.dtype) -> QuantizedWeight: ...

    def clear(self) -> None: ...


class QuantLayer(nn.Module):
    """With both quantizers on, the product is one of integers. With either off or None it is a float one.

    To an engine, the layer is `complete(product(prepare(x)), prepare(x))`, where the product is that of the codes.
    """

    weight: Tensor
    bias: Tensor | None
    input_quantizer: InputQuantizer | None
    weight_quantizer: WeightQuantizer | None
    output_scale: OutputScale | None
    fit: LayerFit | None
    """What `calibrate` found. Set it with `set_fit`."""
    taps: tuple[Tap, ...]
    weight_source: WeightSource | None
    input_rule: nn.Module | None
    """In an engine, a user's input quantizer that has no codes. The product takes its values as floats."""
    fixed_offsets: nn.Module | None
    """In an engine, what returns the layer's `Offsets`."""
    is_overridden = False
    """Whether the scheme's overrides gave this layer its precision."""

    def latent_weight(self) -> Tensor:
        """The real weights that are quantized, as [outputs, inputs, height, width]."""
        raise NotImplementedError

    def in_own_shape(self, latent: Tensor) -> Tensor:
        """A tensor laid out as `latent_weight`, in the shape of `weight`."""
        return latent.reshape(self.weight.shape)

    @property
    def product_bias(self) -> Tensor | None:
        """What `convolve` adds to each filter's sum."""
        return self.fit.bias(self.bias) if self.fit is not None and self.quantizes_weight else self.bias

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
        self.input_rule = self.fixed_offsets = self.fit = None

    @property
    def quantizers(self) -> tuple[Quantizer, ...]:
        """Of the weights and then of the input, without those that are None."""
        return tuple(each for each in (self.weight_quantizer, self.input_quantizer) if each is not None)

    @property
    def is_trained(self) -> bool:
        """Whether it was trained at its present bit widths. This reads from the device."""
        return all(each.is_trained for each in self.quantizers if each.adjustable)

    def set_fit(self, parts: Mapping[str, Tensor | None] | None) -> None:
        """Take a `LayerFit` of these buffers, or with None go back to the quantizers' own rules."""
        del self.fit
        self.fit = None if parts is None else self.adopt(LayerFit(self.quantizers, parts))
        if self.input_quantizer is not None:
            vars(self.input_quantizer)["fit"] = self.fit  # not as its child, which would be saved twice
        if self.weight_source is not None:
            self.weight_source.clear()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        """A fit belongs to its weights: it comes with a state that has one, and goes with one that has none."""
        start = prefix + "fit."
        saved = {key.removeprefix(start): tensor for key, tensor in state_dict.items() if key.startswith(start)}
        own = {} if self.fit is None else self.fit.state_dict()
        differs = {key: t.shape for key, t in saved.items()} != {key: t.shape for key, t in own.items()}
        if differs and (saved or prefix + "weight" in state_dict or prefix + "weight_quantizer.bits" in state_dict):
            self.set_fit({key: tensor.clone() for key, tensor in saved.items()} or None)
        if self._is_replaced_by(state_dict, prefix):
            for quantizer in self.quantizers:
                quantizer.forget_data()
                quantizer.trained_bits.zero_()
                quantizer.note_new_bits(lasting=True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _is_replaced_by(self, state: dict[str, Tensor], prefix: str) -> bool:
        """Whether the state is that of another float model, for which the quantizers' ranges do not hold."""
        new, own = state.get(prefix + "weight"), self._parameters.get("weight")
        if new is None or own is None or new.shape != own.shape or new.is_meta or own.is_meta:
            return False
        if any(key.startswith((prefix + "input_quantizer.", prefix + "weight_quantizer.")) for key in state):
            return False
        return bool((new.to(own) - own).norm() > _OTHER_WEIGHTS * own.norm())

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

    @property
    def multiplies_integers(self) -> bool:
        inputs, weights = self.input_quantizer, self.weight_quantizer
        if inputs is None or weights is None:
            return False
        return inputs.enabled and weights.enabled and inputs.has_codes and weights.has_codes

    def quantized_weight(self, dtype: torch.dtype | None = None) -> QuantizedWeight:
        """The codes and values of `latent_weight`. The values are in `dtype`, by default the weight's own."""
        assert self.weight_quantizer is not None
        dtype = dtype or self.weight.dtype
        if self.weight_source is not None:
            return self.weight_source.weight_of(self, dtype)
        return self.quantize_alone(dtype)

    def quantize_alone(self, dtype: torch.dtype) -> QuantizedWeight:
        """`quantized_weight`, worked out now."""
        quantizer = self.weight_quantizer
        assert quantizer is not None
        if self.fit is None:
            return quantizer(self.latent_weight(), dtype)
        return self.fit.weight(quantizer, self.latent_weight(), dtype)

    def effective_weight(self, dtype: torch.dtype) -> Tensor:
        """The floats that the layer multiplies by, laid out as `latent_weight`."""
        if not self.quantizes_weight:
            return self.latent_weight()
        quantized = self.quantized_weight(dtype)
        return quantized.to(dtype) if isinstance(quantized, Tensor) else quantized.value  # a user's `forward`

    @property
    def starts_with_product(self) -> bool:
        """Whether `prepare` does nothing."""
        return self.input_rule is None and (self.input_quantizer is None or not self.input_quantizer.prepares)

    def prepare(self, x: Tensor) -> Tensor:
        """What an engine's product quantizes by the rule and the grid, or takes as floats if it has none."""
        if self.input_rule is not None:
            return self.input_rule(x)
        return x if self.input_quantizer is None else self.input_quantizer.prepare(x)

    @property
    def ends_with_product(self) -> bool:
        """Whether `complete` does nothing."""
        return self.fixed_offsets is None and self.output_scale is None

    def complete(self, output: Tensor, prepared: Tensor) -> Tensor:
        """An engine layer's output, from the product of its codes plus its bias. All are [N, C, H, W]."""
        if self.fixed_offsets is not None:
            values, geometry = widened(prepared), self.geometry(prepared)
            if (quantizer := self.input_quantizer) is not None:
                values = rules.values_of(values, quantizer.grid(), quantizer.rule)
            output = self.fixed_offsets().added_to(output, pixel_sums(values, geometry.groups, values.dtype), geometry)
        return output if self.output_scale is None else self.output_scale(output)

    def convolve(
        self, x: Tensor, encoded: Encoded | None = None, with_moments: bool = False, with_input: bool = False
    ) -> Convolved:
        """The layer's output for x, [N, C, H, W].

        Args:
            encoded: The codes of x, if the layer before has emitted them.
            with_moments: Also return parts of the output's batch statistics, if they come for free.
            with_input: The result's `input` will feed a shortcut, whose gradient backward can add on its way.
        """
        for tap in self.taps:
            tap.append(x)
        scale = self.output_scale if self.weight_quantizer is None or self.quantizes_weight else None
        if self.multiplies_integers:
            convolved = self._integer_product(x, encoded, with_moments and scale is None, with_input)
        else:
            output = self.float_product(self._input_values(x), self.effective_weight(compute_dtype(self.weight)))
            convolved = Convolved(output, None, x)
        if convolved.output.requires_grad:
            for quantizer in self.quantizers:
                quantizer.note_output(convolved.output)
        return convolved if scale is None else Convolved(scale(convolved.output), None, convolved.input)

    def _input_values(self, x: Tensor) -> Tensor:
        quantizer = self.input_quantizer
        if quantizer is None:
            return self.prepare(x)
        if quantizer.has_own_forward and not quantizer.enabled:  # which its `forward` need not look at
            quantizer.pass_by(x)
            return x
        return quantizer(x)

    def _integer_product(self, x: Tensor, encoded: Encoded | None, with_moments: bool, with_input: bool) -> Convolved:
        quantizer, own_weight, geometry = self.input_quantizer, self.weight, self.geometry(x)
        assert quantizer is not None
        prepared = quantizer.prepare(x)
        encoded = quantizer.encode(prepared) if encoded is None else encoded
        source = quantizer.for_backward(prepared)
        weight = self.quantized_weight(compute_dtype(own_weight))
        if self.fixed_offsets is None:
            offsets = Offsets.of(weight.value, weight.offset, quantizer.offset())
        else:
            offsets = self.fixed_offsets()
        output, moments, same = quantized_conv2d(
            source,
            encoded,
            weight,
            self.product_bias,
            geometry,
            channels_last=own_weight.dim() == 4 and is_channels_last(own_weight),
            with_moments=with_moments and offsets is None,
            with_input=with_input and source is x,
        )
        if offsets is not None:
            zero = encoded.encoding.grid[0, rules.ZERO].detach()
            sums = pixel_sums(encoded.codes, geometry.groups, encoded.scale.dtype, zero) * encoded.scale
            output = offsets.added_to(output, sums, geometry)
        return Convolved(output, moments, same if source is x else x)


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
