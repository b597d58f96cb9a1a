"""Sign quantizers, and the schedule that sharpens their surrogate gradients."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.errors import unknown_choice
from fastbin.ops.backend import widened
from fastbin.ops.rules import GAIN, SHARPNESS, make_grid
from fastbin.ops.weights import FilterRule, QuantizedWeight
from fastbin.quantizers.base import FilterQuantizer, InputQuantizer, rescaled, with_gradient_of
from fastbin.quantizers.spec import QuantizerSpec

SURROGATES = ("identity", "clip", "poly", "ede", "rbnn")
SCALINGS = ("one", "mean", "power_of_two")
FIRST_SHARPNESS, LAST_SHARPNESS = 0.01, 10.0


def _rule(surrogate: str) -> str:
    if surrogate not in SURROGATES:
        raise unknown_choice("surrogate", surrogate, SURROGATES)
    return f"sign_{surrogate}"


def _write_schedule(
    settings: Tensor, first: float, progress: float, least: float = 0.0, most: float = math.inf
) -> None:
    """Sharpness t rises geometrically over the run. The gain max(1/t, 1) keeps the slope at 0 up."""
    sharpness = max(min(first * (LAST_SHARPNESS / first) ** progress, most), least)
    settings[0, 0].fill_(sharpness)
    settings[0, 1].fill_(max(1 / sharpness, 1.0))


class SignInput(InputQuantizer):
    """sign(x). `least_sharpness` and `most_sharpness` bound the schedule of the surrogates "ede" and "rbnn"."""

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
        self.rule = _rule(surrogate)
        self.first_sharpness, self.bounds = first_sharpness, (least_sharpness, most_sharpness)
        self.register_buffer("table", make_grid(torch.ones(1)))
        self.start_epoch(0, 1)

    def grid(self) -> Tensor:
        return widened(self.table)

    def start_epoch(self, epoch: float, epochs: float) -> None:
        _write_schedule(self.table[:, SHARPNESS : GAIN + 1], self.first_sharpness, epoch / epochs, *self.bounds)


class ShiftedSignInput(InputQuantizer):
    """ReActNet's RSign: sign(x + shift), with a learned shift per channel and the polynomial surrogate."""

    rule = "sign_shifted"

    def __init__(self, spec: QuantizerSpec, channels: int, standardize: bool = False) -> None:
        super().__init__(spec, channels, standardize)
        self.shift = nn.Parameter(torch.zeros(channels))

    def grid(self) -> Tensor:
        shift = widened(self.shift)
        return make_grid(torch.ones_like(shift), shift=shift)


class SignWeight(FilterQuantizer):
    """scale * sign(w), where each filter may first be centred, or centred and standardised."""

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
        self.how = FilterRule(_rule(surrogate), normalize, scaling, scale_gradient)
        self.clip_latent, self.first_sharpness = clip_latent, first_sharpness
        self.register_buffer("schedule", torch.ones(1, 2))
        _write_schedule(self.schedule, first_sharpness, 0.0)

    @classmethod
    def follows_magnitude(cls, spec: QuantizerSpec) -> bool:
        return spec.options.get("scaling", "one") != "one" and not spec.options.get("standardize")

    def settings(self) -> Tensor:
        return self.schedule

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

    def __init__(self, spec: QuantizerSpec, weight: Tensor) -> None:
        super().__init__(spec, weight, scaling="mean", scale_gradient=True)

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        inputs = weight.shape[1]
        latent = with_gradient_of(self._constrained(weight), weight * (1 - 1 / inputs if inputs > 1 else 1))
        value, codes, scale, _ = super().quantize(latent, dtype)
        through_scale = (latent - latent.detach()) / weight[0].numel()
        return QuantizedWeight(value + through_scale.to(dtype), codes, scale)

    def after_step(self, weight: Tensor) -> None:
        weight.copy_(self._constrained(weight))

    @staticmethod
    def _constrained(weight: Tensor) -> Tensor:
        # Centring a depthwise filter over its one channel would leave nothing.
        return (weight - weight.mean(1, keepdim=True) if weight.shape[1] > 1 else weight).clamp(-1, 1)


class LayerSignWeight(MagnitudeSignWeight):
    """DoReFa at one bit: sign(w) times the layer's mean magnitude, with the gradient passed unchanged."""

    def __init__(self, spec: QuantizerSpec, weight: Tensor) -> None:
        super().__init__(spec, weight, surrogate="identity")

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        latent = weight.detach()
        value, codes, scale, _ = rescaled(super().quantize(latent, dtype), widened(latent).abs().mean())
        return QuantizedWeight(with_gradient_of(value, weight.to(dtype)), codes, scale)
