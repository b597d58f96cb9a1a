"""Changing a converted model's bit widths and ranges, in place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer
from fastbin.quantizers import InputQuantizer, Quantizer, RunningRange, WeightQuantizer
from fastbin.quantizers.ranged import RangedInput
from fastbin.quantizers.spec import check_bits

Kind = TypeVar("Kind", bound=nn.Module)


def modules_of(model: nn.Module, kind: type[Kind]) -> list[Kind]:
    """The model's modules of this class, itself included."""
    return [module for module in model.modules() if isinstance(module, kind)]


def _input_ranges(model: nn.Module) -> list[RunningRange]:
    return [quantizer.range for quantizer in modules_of(model, RangedInput)]


@contextmanager
def _setting(modules: Iterable[nn.Module], attribute: str, value: Any) -> Iterator[None]:
    previous = [(module, getattr(module, attribute)) for module in modules]
    for module, _ in previous:
        setattr(module, attribute, value)
    try:
        yield
    finally:
        for module, old in previous:
            setattr(module, attribute, old)


def set_bits(model: nn.Module, weight: int | Tensor | None = None, activation: int | Tensor | None = None) -> None:
    """Set the bit widths of a multi-bit model, or of any part of one, in place.

    Layers that the scheme's overrides name keep their widths, unless `model` has no other layers to change.

    Args:
        weight, activation: From 1 to 8, or None to leave it. A 0-d tensor is copied on the device, unchecked,
            so it costs no synchronisation and works in a CUDA graph.
    """
    modules = list(model.modules())
    layers = [module for module in modules if isinstance(module, QuantLayer)]
    overridden = {part for layer in layers if layer.is_overridden for part in layer.children()}
    changes = []
    for role, kind, bits in (
        ("weights", WeightQuantizer, weight),
        ("activations", InputQuantizer, activation),
    ):
        if bits is None:
            continue
        adjustable = [module for module in modules if isinstance(module, kind) and module.adjustable]
        if not adjustable:
            raise FastbinError(f"The model's {role} have no bit width to set. Convert it with a scheme such as w8a8.")
        chosen = [quantizer for quantizer in adjustable if quantizer not in overridden] or adjustable
        targets = [quantizer.bits for quantizer in chosen if not quantizer.spec.pinned]
        changes.append((chosen, targets, bits if isinstance(bits, Tensor) else check_bits(bits)))
    for chosen, targets, bits in changes:
        for quantizer in chosen:
            quantizer.note_new_bits(lasting=not isinstance(bits, Tensor))
        if targets:
            source = bits.to(targets[0]).reshape(()) if isinstance(bits, Tensor) else torch.full_like(targets[0], bits)
            torch._foreach_copy_(targets, [source] * len(targets))
    for layer in layers:
        if layer.weight_source is not None:
            layer.weight_source.clear()


@contextmanager
def full_precision(model: nn.Module) -> Iterator[None]:
    """Run the model on its latent weights, with nothing quantized."""
    with _setting(modules_of(model, Quantizer), "enabled", False):
        yield


@contextmanager
def frozen_ranges(model: nn.Module) -> Iterator[None]:
    """Keep the activation ranges as they are, in training mode too."""
    with _setting(_input_ranges(model), "mode", "frozen"):
        yield


@contextmanager
def observe_ranges(model: nn.Module) -> Iterator[None]:
    """Run in float, and replace each activation range by the extremes of all passes inside.

    Binary and DoReFa layers stay quantized: in float they would compute something else altogether.
    """
    ranges = _input_ranges(model)
    for running in ranges:
        running.start_observing()
    approximating = [quantizer for quantizer in modules_of(model, Quantizer) if quantizer.approximates]
    with _setting(ranges, "mode", "observe"), _setting(approximating, "enabled", False):
        yield
