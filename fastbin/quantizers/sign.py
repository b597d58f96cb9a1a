"""Sign quantizers, and the schedule that sharpens their surrogate gradients."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.errors import unknown_choice
from fastbin.ops.backend import widened
from fastbin.ops.rules import GAIN, SHARPNESS, make_grid
from fastbin.ops.weights import FilterRule, QuantizedWeight, balance, sign_scale
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.surrogates import (
    FIRST_SHARPNESS,
    KERNEL_SURROGATES,
    Sign,
    scheduled_sharpness,
    with_gradient_of,
)
from fastbin.quantizers.weights import FilterQuantizer, rescaled

SCALINGS = ("one", "mean", "power_of_two")


def _rule(surrogate: str) -> tuple[str, Sign | None]:
    """The kernels' rule. For a surrogate that they do not know it passes the gradient on, to a `Sign`."""
    return (f"sign_{surrogate}", None) if surrogate in KERNEL_SURROGATES else ("sign_identity", Sign(surrogate))


def _write_schedule(
    settings: Tensor, first: float, progress: float, least: float = 0.0, most: float = math.inf
) -> None:
    """Write a row of sharpness t and gain max(1/t, 1), which keeps the slope at 0 up."""
    sharpness = max(min(scheduled_sharpness(progress, first), most), least)
    for column, value in zip(settings[0], (sharpness, max(1 / sharpness, 1.0)), strict=True):
        column.fill_(value)


class SignInput(InputQuantizer):
    """sign(x). `least_sharpness` and `most_sharpness` bound the schedule of the surrogates "ede" and "rbnn"."""

    only_binary = True
    table: Tensor

    def __init__(
        self,
        spec: QuantizerSpec,
        channels: int,
        surrogate: str = "clip",
        first_sharpness: float = FIRST_SHARPNESS,
        least_sharpness: float = 0.0,
        most_sharpness: float = math.inf,
        standardize: bool = False,
    ) -> None:
        super().__init__(spec, channels, standardize)
        self.rule, self.own_sign = _rule(surrogate)
        self.first_sharpness, self.bounds = first_sharpness, (least_sharpness, most_sharpness)
        self.register_buffer("table", make_grid(torch.ones(1)))
        self.start_epoch(0, 1)

    def grid(self) -> Tensor:
        return widened(self.table)

    def for_backward(self, prepared: Tensor) -> Tensor:
        return prepared if self.own_sign is None else self.own_sign.with_slope(prepared)

    def start_epoch(self, epoch: float, epochs: float) -> None:
        _write_schedule(self.table[:, SHARPNESS : GAIN + 1], self.first_sharpness, epoch / epochs, *self.bounds)


class ShiftedSignInput(InputQuantizer):
    """ReActNet's RSign: sign(x + shift), with a learned shift per channel."""

    only_binary = True

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False, surrogate: str = "poly") -> None:
        super().__init__(spec, channels, standardize)
        self.shift = nn.Parameter(torch.zeros(channels))
        # The kernels shift under the polynomial surrogate alone. Under any other, `prepare` does.
        self.own_sign = None if surrogate == "poly" else Sign(surrogate)
        self.rule = "sign_shifted" if self.own_sign is None else "sign_identity"

    @property
    def has_own_prepare(self) -> bool:
        return self.own_sign is not None or self.overrides("prepare", ShiftedSignInput)

    def prepare(self, x: Tensor) -> Tensor:
        x = super().prepare(x)
        if self.own_sign is None:
            return x
        return x + (self.shift[:, None, None] if x.dim() == 4 else self.shift)

    def for_backward(self, prepared: Tensor) -> Tensor:
        return prepared if self.own_sign is None else self.own_sign.with_slope(prepared)

    def grid(self) -> Tensor:
        shift = widened(self.shift)
        return make_grid(torch.ones_like(shift), shift=shift) if self.own_sign is None else make_grid(shift.new_ones(1))


class SignWeight(FilterQuantizer):
    """scale * sign(w), where each filter may first be centred, or centred and standardised."""

    only_binary = True
    schedule: Tensor

    def __init__(
        self,
        spec: QuantizerSpec,
        weight: Tensor,
        surrogate: str = "clip",
        center: bool = False,
        standardize: bool = False,
        scaling: Any = "one",
        scale_gradient: bool = False,
        clip_latent: bool = False,
        first_sharpness: float = FIRST_SHARPNESS,
        unit_gain: bool = False,
    ) -> None:
        super().__init__(spec, weight, unit_gain)
        if scaling not in SCALINGS:
            raise unknown_choice("scaling", scaling, SCALINGS)
        normalize: Any = "standardize" if standardize else "center" if center else "none"
        rule, self.own_sign = _rule(surrogate)
        self.how = FilterRule(rule, normalize, scaling, scale_gradient)
        self.clip_latent, self.first_sharpness = clip_latent, first_sharpness
        self.register_buffer("schedule", torch.ones(1, 2))
        _write_schedule(self.schedule, first_sharpness, 0.0)

    @classmethod
    def follows_magnitude(cls, spec: QuantizerSpec) -> bool:
        return spec.options.get("scaling", "one") != "one" and not spec.options.get("standardize")

    def settings(self) -> Tensor:
        return self.schedule

    @property
    def batchable(self) -> bool:
        return super().batchable and self.own_sign is None

    def with_own_gradient(self, quantized: QuantizedWeight, weight: Tensor) -> QuantizedWeight:
        if self.own_sign is None or not quantized.value.requires_grad:
            return quantized
        balanced, _ = balance(widened(weight).flatten(1), self.how.normalize)
        source = self.own_sign.with_slope(balanced)
        if self.how.scale_gradient:
            source = source * sign_scale(balanced.detach(), self.how.scaling)
        source = source.view(weight.shape).to(quantized.value.dtype)
        return quantized._replace(value=with_gradient_of(quantized.value, source))

    def start_epoch(self, weight: Tensor, epoch: float, epochs: float) -> None:
        _write_schedule(self.schedule, self.first_sharpness, epoch / epochs)

    def after_step(self, weight: Tensor) -> None:
        if self.clip_latent:
            weight.clamp_(-1, 1)


class MagnitudeSignWeight(SignWeight):
    """A sign whose class, not its options, gives it the size of the latent weights."""

    @classmethod
    def follows_magnitude(cls, spec: QuantizerSpec) -> bool:
        return True


class XnorWeight(MagnitudeSignWeight):
    """XNOR-Net: mean(abs(w)) * sign(w) of filters centred over their input channels and clipped to 1."""

    def __init__(self, spec: QuantizerSpec, weight: Tensor, surrogate: str = "clip") -> None:
        super().__init__(spec, weight, surrogate, scaling="mean", scale_gradient=True)

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        inputs = weight.shape[1]
        latent = with_gradient_of(self._constrained(weight), weight * (1 - 1 / inputs if inputs > 1 else 1))
        quantized = super().quantize(latent, dtype)
        through_scale = (latent - latent.detach()) / weight[0].numel()
        return quantized._replace(value=quantized.value + through_scale.to(dtype))

    def after_step(self, weight: Tensor) -> None:
        weight.copy_(self._constrained(weight))

    @staticmethod
    def _constrained(weight: Tensor) -> Tensor:
        # Centring a depthwise filter over its one channel would leave nothing.
        return (weight - weight.mean(1, keepdim=True) if weight.shape[1] > 1 else weight).clamp(-1, 1)


class LayerSignWeight(MagnitudeSignWeight):
    """DoReFa at one bit: sign(w) times the layer's mean magnitude, with no such factor in the gradient."""

    def __init__(self, spec: QuantizerSpec, weight: Tensor, surrogate: str = "identity") -> None:
        super().__init__(spec, weight, surrogate)

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        signs = super().quantize(weight, dtype)
        scaled = rescaled(signs, widened(weight.detach()).abs().mean())
        return scaled._replace(value=with_gradient_of(scaled.value, signs.value))
