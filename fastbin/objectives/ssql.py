"""Synergistic self-supervised and quantization learning (Cao et al., arXiv 2207.05432)."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastbin.errors import FastbinError
from fastbin.layers import batched_weights, quantize_layer
from fastbin.models import frozen_ranges, observe_ranges, quantize, set_bits
from fastbin.objectives.base import Scalars
from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql_methods import Method
from fastbin.schemes import Scheme, get_scheme


def ssql_scheme(scale_gradient: bool = True) -> Scheme:
    """Min-max quantizers at 8 bits, to be lowered by `set_bits`. A ResNet gets the paper's placement."""
    scheme = get_scheme("w8a8")
    assert scheme.weight is not None
    weight = scheme.weight if scale_gradient else scheme.weight.with_options(scale_gradient=False)
    return replace(scheme, weight=weight, placement="outputs")


@dataclass(frozen=True, kw_only=True)
class Synergy:
    """SSQL's switches. The defaults are the best of the paper's ablation."""

    weight_bits: tuple[int, ...] = (2, 3, 4, 5, 6, 7, 8)
    """Each step draws one of these."""
    activation_bits: tuple[int, ...] = (4, 5, 6, 7, 8)
    """Each step draws one of these."""
    quantized_prediction: bool = True
    """The quantized network makes the predictions."""
    quantized_target: bool = False
    """The quantized network makes the targets."""
    auxiliary_loss: bool = True
    """Average the loss with that of the plain method, in float."""
    quantized_statistics: bool = False
    """Let the quantized passes move BatchNorm's running statistics too, as the authors' code does."""
    scale_gradient: bool = True
    """Let the gradient flow through the weights' scales. Off is the plain straight-through estimator."""

    def __post_init__(self) -> None:
        for kind, bits in (("weight", self.weight_bits), ("activation", self.activation_bits)):
            if not bits or not all(1 <= width <= 8 for width in bits):
                raise FastbinError(f"SSQL needs one or more {kind} bit widths from 1 to 8, not {list(bits)}.")
        if not (self.quantized_prediction or self.quantized_target):
            raise FastbinError("With no quantized prediction or target it is the plain method: --scheme float.")

    def bits(self, seed: int, step: int) -> tuple[int, int]:
        """A step's weight and activation bits: the same on every rank, and after a resume."""
        draws = random.Random(f"{seed} {step}")
        return draws.choice(self.weight_bits), draws.choice(self.activation_bits)


class SSQL(SelfSupervised):
    """One set of weights runs in float, which sets the ranges, and then at the step's bit widths.

    The float backbone is converted in place. `start_step` sets the bits, which live on the device.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        synergy: Synergy | None = None,
        seed: int = 0,
        constant_predictor_lr: bool = False,
    ) -> None:
        synergy = synergy or Synergy()
        scheme = ssql_scheme(synergy.scale_gradient)
        super().__init__(quantize(model, scheme), method, constant_predictor_lr)
        self.synergy, self.seed = synergy, seed
        for projector in [self.projector] if self.averaged is None else [self.projector, self.averaged[1]]:
            for layer in projector.children():
                if isinstance(layer, nn.Linear):
                    quantize_layer(layer, weight=scheme.weight, activation=None)

    def start_step(self, step: int, steps: int) -> None:
        super().start_step(step, steps)
        weight, activation = self.synergy.bits(self.seed, step)
        set_bits(self.model, weight=weight, activation=activation)
        if self.averaged is not None and self.synergy.quantized_target:
            set_bits(self.averaged[0], weight=weight, activation=activation)

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        synergy, method = self.synergy, self.method
        views = batch["images"].unflatten(0, (2, -1))
        with observe_ranges(self):
            with _gradients(synergy.auxiliary_loss or not synergy.quantized_prediction):
                floats = method.embed(self.encode, views)
            float_targets = self._targets(floats, views)

        statistics = nullcontext() if synergy.quantized_statistics else _running_statistics_held(self)
        with frozen_ranges(self), batched_weights(self.projector), statistics:
            quantized = floats
            if synergy.quantized_prediction or self.averaged is None:
                with _gradients(synergy.quantized_prediction):
                    quantized = method.embed(self.encode, views)
            targets = self._targets(quantized, views) if synergy.quantized_target else float_targets
            loss = method.loss(quantized if synergy.quantized_prediction else floats, targets)

        scalars = self._watch(floats)
        if synergy.auxiliary_loss:
            scalars |= {"quantized_loss": loss, "float_loss": method.loss(floats, float_targets)}
            loss = (loss + scalars["float_loss"]) / 2
        method.remember(float_targets)
        return loss, scalars

    def save(self, path: Path, metadata: Mapping[str, Any]) -> None:
        set_bits(self.model, weight=8, activation=8)  # not the last step's draw
        super().save(path, metadata)


def _gradients(wanted: bool) -> torch.set_grad_enabled:
    return torch.set_grad_enabled(wanted and torch.is_grad_enabled())


@contextmanager
def _running_statistics_held(model: nn.Module) -> Iterator[None]:
    norms = [norm for norm in model.modules() if isinstance(norm, _BatchNorm) and norm.track_running_stats]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        if isinstance(norm, nn.SyncBatchNorm):  # under autocast its kernel needs the statistics, for their dtype
            norm.momentum = 0.0
        else:
            norm.track_running_stats = False
    try:
        yield
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.track_running_stats, norm.momentum = True, momentum
