"""One file from which a multi-bit classifier deploys at any bit width."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.models import open_model, save, set_bits
from fastbin.models.conversion.plan import LayerPlan
from fastbin.models.files.model_file import read_model_file, restore
from fastbin.quantizers.catalog import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS
from fastbin.schemes import get_scheme

ANY_WIDTH = "any_width.safetensors"
_HEAD = "head"

Head = dict[str, Tensor]
"""A classifier's state."""


def bits_of(setting: str) -> tuple[int, int] | None:
    """The weight and activation bits of a setting such as w4a4 or 4w4a. None for float."""
    scheme = get_scheme(setting)
    if scheme.is_float:
        return None
    weight, activation = scheme.weight, scheme.activation
    if weight is None or activation is None or (weight.kind, activation.kind) != ("minmax", "minmax"):
        raise FastbinError(f"A setting is float, or wNaM with N and M from 1 to 8, not {setting!r}.")
    return weight.bits, activation.bits


def save_any_width(model: Any, heads: Mapping[str, Head], path: Path, metadata: Mapping[str, Any]) -> None:
    """Write a calibrated model at 8 bits, and beside it the classifier that was trained for each setting, if any."""
    set_bits(model, 8, 8)
    _take_nearest_head(model, heads, "w8a8")
    extra = {f"{_HEAD}/{setting}/{key}": tensor for setting, head in heads.items() for key, tensor in head.items()}
    save(model, path, dict(metadata), extra)


def load_at_width(source: str | PathLike[str], setting: str, into: nn.Module | None = None) -> nn.Module:
    """A saved multi-bit model at a setting such as "w3a4" or "float", in evaluation mode.

    Of a run folder it reads any_width.safetensors, if that is there. If the file has a classifier for each
    of several settings, the model gets that of the nearest.
    """
    bits = bits_of(setting)
    path = Path(source).expanduser()
    path = path / ANY_WIDTH if (path / ANY_WIDTH).is_file() else path
    file = read_model_file(path)
    if bits is not None:
        model = restore(file, into)
        set_bits(model, *bits)
    elif not all(_approximates(layer) for layer in file.plan.layers.values()):
        raise FastbinError(f"A {file.plan.scheme.name} model has no float form: its weights only work quantized.")
    elif into is None:
        model = open_model(path, "float").eval()
    else:
        raise FastbinError("Load this model at its own width, and run it inside `fastbin.full_precision(model)`.")
    if "task" in file.metadata and file.extra:
        from fastbin.tasks.downstream.files import with_heads  # whose imports would slow every other call

        return model if into is not None else with_heads(model, file)
    heads: dict[str, Head] = {}
    for name, tensor in file.extra.items():
        if name.startswith(f"{_HEAD}/"):
            _, trained_at, key = name.split("/", 2)
            heads.setdefault(trained_at, {})[key] = tensor
    _take_nearest_head(model, heads, setting)
    return model


def _approximates(layer: LayerPlan) -> bool:
    """Whether the layer computes about the same without its quantizers."""
    roles = (WEIGHT_QUANTIZERS, layer.weight), (INPUT_QUANTIZERS, layer.activation)
    return all(spec is None or (spec.bits > 1 and kinds.find(spec.kind).approximates) for kinds, spec in roles)


def _take_nearest_head(model: Any, heads: Mapping[str, Head], setting: str) -> None:
    """Nearest by the size of a quantization step, which is what moves the features."""

    def steps(name: str) -> list[float]:
        bits = bits_of(name)
        return [0.0, 0.0] if bits is None else [2.0**-width for width in bits]

    def distance(name: str) -> float:
        return sum(abs(one - other) for one, other in zip(steps(name), steps(setting), strict=True))

    if heads:
        model.get_classifier().load_state_dict(heads[min(heads, key=distance)])
