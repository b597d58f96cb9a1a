"""Synergistic self-supervised and quantization learning (SSQL, arXiv 2207.05432), as a loss for any loop."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers import batched_weights, quantize_layer
from fastbin.models import frozen_ranges, full_precision, observe_ranges, quantize, set_bits
from fastbin.models.conversion.convert import plan_of
from fastbin.models.examples import Arguments, arguments_of, unwrapped
from fastbin.models.precision import modules_of
from fastbin.objectives.base import Scalars
from fastbin.objectives.self_supervised_loss import SelfSupervisedLoss, pooled_features
from fastbin.objectives.ssql_methods import METHODS, Method, Views
from fastbin.quantizers import Quantizer
from fastbin.schemes import Scheme, get_scheme

RESTING_BITS = 8
_DRAWS = 4096  # held on the device, and repeated after as many calls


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


class SSQLLoss(SelfSupervisedLoss):
    """Trains one set of weights to give the same features in float and at any bit width, without labels.

        ssql = fastbin.SSQLLoss(model, example)
        loss = ssql(first_view, second_view)

    It converts a float model in place, and runs it itself: in float, which sets the activation ranges, and
    then at bit widths that it draws for each call. Between calls the model stays at 8 bits. The loss holds its
    heads, queue and averaged encoder, and not the model: give `ssql.parameters()` to the optimizer too.

    Args:
        model: A backbone, in float or with min-max quantizers.
        example: One view of a batch: a tensor, tuple, list or dict. None suits a timm model without a classifier.
        method: "simsiam", "byol", "moco" or "simclr", or a `Method` with other sizes or a loss of your own.
        features: Maps the model's output to `(batch, features)`. The default is `pooled_features`.
        synergy: The bit widths to draw from, and the paper's other switches.
        anchor: Weight of a term that holds the features near those that the model gives now. Use 10 for a
            pretrained model, which new heads would otherwise pull apart.
        seed: Of the draws, which are the same in every process.

    Attributes:
        scalars: What the last call has to log, such as "float_loss" and "quantized_loss".
    """

    calls: Tensor
    draws: Tensor

    def __init__(
        self,
        model: nn.Module,
        example: Any = None,
        method: str | Method = "simsiam",
        *,
        features: Callable[[Any], Tensor] = pooled_features,
        synergy: Synergy | None = None,
        anchor: float = 0.0,
        seed: int = 0,
    ) -> None:
        if isinstance(method, str):
            if method not in METHODS:
                raise unknown_choice("self-supervised method", method, METHODS)
            method = METHODS[method]()
        if unwrapped(model) is not model:
            raise FastbinError("SSQLLoss takes the plain model. Compile or distribute a module that holds both.")
        if example is None and (getattr(model, "num_classes", None) or not hasattr(model, "num_features")):
            raise FastbinError("SSQLLoss needs an `example`, unless the model is timm's with num_classes=0.")
        synergy = synergy or Synergy()
        scheme = ssql_scheme(synergy.scale_gradient)
        with full_precision(model):
            reading = None if example is None else arguments_of(model, example, labelled=True)
        inputs = reading and reading.to(model)
        if not plan_of(model).layers:
            quantize(model, scheme, inputs)
        set_bits(model, RESTING_BITS, RESTING_BITS)
        super().__init__(model, method, inputs, features, anchor)
        self.synergy, self._picks = synergy, reading and _Picks.between(example, reading)
        self.scalars: Scalars = {}
        for projector in [self.projector] if self.averaged is None else [self.projector, self.averaged[1]]:
            for layer in projector.children():
                if isinstance(layer, nn.Linear):
                    quantize_layer(layer, weight=scheme.weight, activation=None)
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64))
        draws = torch.tensor([synergy.bits(seed, call) for call in range(_DRAWS)])
        self.register_buffer("draws", draws, persistent=False)
        self.join_model()

    def forward(self, first: Any, second: Any) -> Tensor:
        """The loss, a scalar, of two views of the same images. Each has the form of `example`.

        In training mode a call also moves the averaged encoder and the queue. In evaluation it changes nothing.
        """
        self._check_model()
        views = [self._arguments(view) for view in (first, second)]
        if views[0].batch_size != views[1].batch_size:
            raise FastbinError(f"The views must be of the same images, not {[view.batch_size for view in views]}.")
        with _scratch_bits(self.model, self), batched_weights(self.model):
            self.set_bits(*self.draws[self.calls % _DRAWS].flatten())
            if self.training:
                self.calls += 1
                self.update_average()
            loss, scalars = self.terms(views)
        self.scalars = {name: value.detach() for name, value in scalars.items()}
        return loss

    def set_bits(self, weight: int | Tensor, activation: int | Tensor) -> None:
        """Set the widths at which `terms` makes its quantized passes."""
        set_bits(self.model, weight, activation)
        if self.averaged is not None and self.synergy.quantized_target:
            set_bits(self.averaged[0], weight, activation)
        for quantizer in modules_of(self.model, Quantizer):  # or calibration would take it for trained at one width
            quantizer.note_new_bits(lasting=False)

    def terms(self, views: Views) -> tuple[Tensor, Scalars]:
        """The loss of two views at the model's present bit widths, and scalars to log."""
        synergy, method = self.synergy, self.method
        in_float = observe_ranges if self.training else full_precision
        with in_float(self.model), in_float(self):
            with _gradients(synergy.auxiliary_loss or not synergy.quantized_prediction or self.anchor is not None):
                floats, features = self._embed(views)
            float_targets = self._targets(floats, views)

        passes = [features]
        held = nullcontext() if synergy.quantized_statistics else _running_statistics_held(self.model, self)
        with frozen_ranges(self.model), frozen_ranges(self), batched_weights(self.projector), held:
            quantized = floats
            if synergy.quantized_prediction or self.averaged is None:
                with _gradients(synergy.quantized_prediction):
                    quantized, features = self._embed(views)
                passes.append(features)
            targets = self._targets(quantized, views) if synergy.quantized_target else float_targets
            loss = method.loss(quantized if synergy.quantized_prediction else floats, targets)

        scalars = self._watch(floats)
        if synergy.auxiliary_loss:
            scalars |= {"quantized_loss": loss, "float_loss": method.loss(floats, float_targets)}
            loss = (loss + scalars["float_loss"]) / 2
        self._remember(float_targets)
        return self._anchored(loss, scalars, views, passes)

    def _arguments(self, view: Any) -> Arguments:
        if self._picks and isinstance(view, self._picks.container):
            return self._picks.of(view)
        with full_precision(self.model):
            return arguments_of(self.model, view, labelled=True)

    def _check_model(self) -> None:
        for part in self.model.modules():
            if part is self:
                raise FastbinError("SSQLLoss cannot be a part of its own model. Put both in another module.")
            if getattr(part, "grad_checkpointing", False) or getattr(part, "gradient_checkpointing", False):
                raise FastbinError("Turn gradient checkpointing off: it would repeat SSQL's passes at other widths.")


@dataclass(frozen=True)
class _Picks:
    """Which entries of a batch are the model's arguments. Finding that out anew may cost a forward pass."""

    container: Any
    positional: list[Any] | None
    """None if the batch is itself the one argument."""
    named: list[str]

    @staticmethod
    def between(example: Any, reading: Arguments) -> "_Picks | None":
        if not isinstance(example, Mapping | tuple | list):
            return None
        is_mapping = isinstance(example, Mapping)
        places = {id(entry): place for place, entry in (example.items() if is_mapping else enumerate(example))}  # type: ignore[union-attr]
        if not all(id(entry) in places for entry in reading.args):
            return _Picks(Mapping if is_mapping else tuple | list, None, [])
        if is_mapping:
            return _Picks(Mapping, [places[id(entry)] for entry in reading.args], list(reading.kwargs))
        return _Picks(tuple | list, list(range(len(reading.args))), [])

    def of(self, batch: Any) -> Arguments:
        if self.positional is None:
            return Arguments((dict(batch) if isinstance(batch, Mapping) else batch,))
        return Arguments(tuple(batch[place] for place in self.positional), {name: batch[name] for name in self.named})


@contextmanager
def _scratch_bits(*models: nn.Module) -> Iterator[None]:
    """Widths that are set inside go into copies, which the backward pass keeps after the model has its own back."""
    own = {each: each.fixed_point_bits for model in models for each in modules_of(model, Quantizer) if each.adjustable}
    for quantizer, bits in own.items():
        quantizer.fixed_point_bits = bits.clone()
    try:
        yield
    finally:
        for quantizer, bits in own.items():
            quantizer.fixed_point_bits = bits


def _gradients(wanted: bool) -> torch.set_grad_enabled:
    return torch.set_grad_enabled(wanted and torch.is_grad_enabled())


@contextmanager
def _running_statistics_held(*models: nn.Module) -> Iterator[None]:
    parts = [part for model in models for part in model.modules() if part.training]
    norms = [norm for norm in parts if isinstance(norm, _BatchNorm) and norm.track_running_stats]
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
