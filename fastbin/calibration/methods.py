"""`calibrate`: what it changes in a model, and what it leaves."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from fastbin.calibration.fitting import can_fit, fit_layers
from fastbin.calibration.ranges import observe
from fastbin.calibration.samples import Samples
from fastbin.errors import unknown_choice
from fastbin.layers import quantized_layers, unfused
from fastbin.models.conversion.convert import check_trainable
from fastbin.models.examples import evaluating, unwrapped
from fastbin.models.precision import modules_of
from fastbin.ops.backend import use_backend, without_tf32
from fastbin.quantizers import RunningRange

Method = Literal["fit", "minmax"]
Model = TypeVar("Model", bound=nn.Module)


def calibrate(model: Model, batches: Iterable[Any], method: Method = "fit") -> Model:
    """Make a quantized model ready to use without training, in place, and return it. No parameter changes.

    Args:
        batches: Normalised inputs, in any form that a loader gives: tensors, tuples, lists or dicts. Labels
            are ignored. They are read once, and the result does not depend on their sizes.
        method: "fit" fits each layer's scales, codes and bias to the float model, on up to 1,024 samples, and
            leaves layers that were trained at their present bit widths as they are. "minmax" only sets each
            input's range to its extremes.
    """
    if method not in get_args(Method):
        raise unknown_choice("calibration method", method, get_args(Method))
    inner = unwrapped(model)
    check_trainable(inner)
    layers = quantized_layers(inner).values()
    trained = nn.ModuleList(layer for layer in layers if layer.is_trained)
    untrained = [layer for layer in layers if not layer.is_trained]
    fitted = [layer for layer in untrained if method == "fit" and can_fit(layer)]
    with measuring(inner), _undone_on_failure(inner):
        for layer in untrained:
            layer.set_fit(None)
        samples = Samples(inner) if fitted else None
        kept = {running: state for running, state in _ranges_of(trained).items() if running.is_calibrated}
        observed = observe(inner, batches, fitted, samples)
        for running, state in kept.items() if method == "fit" else ():
            running.load_state_dict(state)
        if samples is not None and observed.usage:
            fit_layers(inner, samples.chunks(), observed.usage)
    if observed.input_range is not None:
        inner.metadata = {**getattr(inner, "metadata", {}), "input_range": observed.input_range}  # type: ignore[assignment]
    return model


@contextmanager
def measuring(model: nn.Module) -> Iterator[None]:
    """Evaluation, module by module, whatever autocast or inference mode the caller is in."""
    device = next(model.parameters(), torch.empty(0)).device
    # Each shape comes up too seldom to repay the timing of its routes, whose winners could also vary between runs.
    backend = use_backend("torch") if device.type == "cpu" else without_tf32()
    with torch.inference_mode(False), evaluating(model), torch.autocast(device.type, enabled=False), unfused(), backend:
        yield


def _ranges_of(model: nn.Module) -> dict[RunningRange, dict[str, Any]]:
    return {running: copy.deepcopy(running.state_dict()) for running in modules_of(model, RunningRange)}


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    ranges = _ranges_of(model)
    fits = {layer: None if layer.fit is None else layer.fit.state_dict() for layer in quantized_layers(model).values()}
    try:
        yield
    except BaseException:
        for running, state in ranges.items():
            running.load_state_dict(state)
        for layer, parts in fits.items():
            layer.set_fit(parts)
        raise
