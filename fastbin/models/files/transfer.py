"""Starting one model from another's weights, across schemes and heads."""

import warnings
from dataclasses import replace
from os import PathLike
from typing import Any

from timm.models import adapt_input_conv, split_model_name_tag
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers import quantize_layer, quantized_layers
from fastbin.layers.modules import obstacle
from fastbin.models.conversion.convert import quantize
from fastbin.models.conversion.plan import configured_layers, named_heads
from fastbin.models.conversion.probe import WEIGHTED
from fastbin.models.factory import create_model
from fastbin.models.files.labels import attach_metadata
from fastbin.models.files.model_file import ModelFile, is_saved, read_model_file, restore
from fastbin.quantizers import Quantizer
from fastbin.schemes import Scheme, get_scheme


def _plain(key: str) -> str:
    """timm's feature extractors wrap a model in `model`, or flatten its children's names."""
    return key.removeprefix("model.").replace(".", "_")


def _counterparts(model: nn.Module, file: ModelFile) -> dict[str, Tensor]:
    """The file's tensors under the model's keys, whatever their shapes."""
    saved = {_plain(key): tensor for key, tensor in file.state.items()}
    return {key: saved[_plain(key)] for key in model.state_dict() if _plain(key) in saved}


def _load_float_state(model: nn.Module, file: ModelFile) -> None:
    own, saved = model.state_dict(), _counterparts(model, file)
    first, heads = configured_layers(model, "first_conv"), named_heads(model)
    misfits = []
    for key in [key for key, tensor in saved.items() if tensor.shape != own[key].shape]:
        tensor, layer = saved.pop(key), model.get_submodule(key.rpartition(".")[0])
        if layer in first and tensor.dim() == 4 and tensor.shape == (len(own[key]), 3, *own[key].shape[2:]):
            saved[key] = adapt_input_conv(own[key].shape[1], tensor)
        elif layer not in heads:
            misfits.append(key)
    if misfits:
        named = ", ".join(misfits[:3]) + (f" and {len(misfits) - 3} more" if misfits[3:] else "")
        if 2 * len(misfits) > len(saved):
            raise FastbinError(f"With these arguments the saved weights do not fit: {named}.")
        warnings.warn(f"These saved tensors have another shape, and start afresh: {named}.", stacklevel=3)
    model.load_state_dict(saved, strict=False)


def _load_added_state(model: nn.Module, file: ModelFile, float_keys: set[str], with_bits: bool) -> None:
    """Load what conversion added: gates, activations, and the quantizers that are of the same kind."""
    own = model.state_dict()
    saved = {
        key: tensor
        for key, tensor in _counterparts(model, file).items()
        if key not in float_keys and tensor.shape == own[key].shape
    }
    # Only min-max keeps its range up to date, so that it is of use to another quantizer.
    spec = file.plan.scheme.activation
    has_ranges = spec is not None and spec.kind == "minmax"
    for name, quantizer in model.named_modules():
        if not isinstance(quantizer, Quantizer):
            continue
        if saved.get(f"{name}.signature") != own[f"{name}.signature"]:
            dropped = [key for key in quantizer.state_dict() if not (has_ranges and key == "range.state")]
            if name.endswith(".input_quantizer"):  # its bypass was scaled for another scheme's output
                for part in ("scale", "unit"):
                    saved.pop(f"{name.removesuffix('input_quantizer')}bypass.{part}", None)
        else:
            dropped = [] if with_bits else ["bits", "fixed_point_bits"]
        for key in dropped:
            saved.pop(f"{name}.{key}", None)
    model.load_state_dict(saved | _fits(model, file, saved), strict=False)


def _fits(model: nn.Module, file: ModelFile, saved: dict[str, Tensor]) -> dict[str, Tensor]:
    """What calibration found, for the layers that have both the file's weights and its kinds of quantizer."""
    by_layer: dict[str, dict[str, Tensor]] = {}
    for key, tensor in file.state.items():
        owner, is_fit, part = key.rpartition(".fit.")
        if is_fit:
            by_layer.setdefault(owner, {})[part] = tensor
    by_plain_name = {_plain(name): name for name in by_layer}
    fits: dict[str, Tensor] = {}
    for name, layer in quantized_layers(model).items():
        if (source := by_plain_name.get(_plain(name))) is None:
            continue
        roles = [role for role, child in layer.named_children() if isinstance(child, Quantizer)]
        is_same = len(roles) == len(by_layer[source]["widths"]) and all(
            f"{name}.{role}.signature" in saved for role in roles
        )
        if is_same and file.state[f"{source}.weight"].to(layer.weight).equal(layer.weight):
            fits |= {f"{name}.fit.{part}": tensor for part, tensor in by_layer[source].items()}
    return fits


def _saved_scheme(file: ModelFile, model: nn.Module) -> Scheme:
    """The file's scheme, without the overrides of a classifier that this model no longer has."""
    plan, modules = file.plan, dict(model.named_modules())
    gone = {name for name in plan.ends.get("last", ()) if not isinstance(modules.get(name), WEIGHTED)}
    kept = {
        pattern: other
        for pattern, other in plan.scheme.overrides.items()
        if any(plan.selects(pattern, name) for name in (plan.layers | plan.kept_float).keys() - gone)
    }
    return replace(plan.scheme, overrides=kept)


def _quantize_as_saved(model: nn.Module, file: ModelFile) -> None:
    """Convert by the file's scheme, and then the layers that had been quantized by hand."""
    quantize(model, _saved_scheme(file, model))
    for name, module in list(model.named_modules()):
        if (wanted := file.plan.layers.get(name)) and obstacle(module) is None:
            quantize_layer(module, wanted.weight, wanted.activation)


def open_model(source: str | PathLike[str], scheme: str | Scheme | None = None, **arguments: Any) -> nn.Module:
    """A model to train, from a timm name or from a saved file or run folder.

    A name with a tag, such as resnet18.a1_in1k, brings its weights. A saved model is rebuilt with these
    timm arguments and this scheme (by default its own), and keeps every tensor that still fits.
    """
    if not is_saved(source):
        tagged = bool(split_model_name_tag(str(source))[1]) or ":" in str(source)
        return create_model(str(source), scheme or "float", **{"pretrained": tagged, **arguments})
    if arguments.pop("pretrained", False):
        raise FastbinError(f"{source} is a saved model, so it has no pretrained weights to fetch.")
    file = read_model_file(source)
    saved = {} if file.architecture is None else file.architecture.arguments
    if saved.get("features_only") and arguments.get("num_classes") is not None:
        arguments.setdefault("features_only", False)  # a detector's backbone, opened as a classifier
    changes = {key: value for key, value in arguments.items() if value not in (None, saved.get(key))}
    if file.architecture is None or file.kind != "trainable" or (scheme is None and not changes):
        return restore(file).train()  # or it says why the model cannot be rebuilt
    wanted = None if scheme is None else get_scheme(scheme)
    arguments = saved | changes
    if changes.get("features_only") is False:
        arguments.pop("out_indices", None)
    model = replace(file.architecture, arguments=arguments).create()
    _load_float_state(model, file)  # first, since some quantizers start from the weights
    float_keys = set(model.state_dict())
    if wanted is None:
        _quantize_as_saved(model, file)
    else:
        quantize(model, wanted)
    _load_added_state(model, file, float_keys, with_bits=scheme is None)
    stale = {"classes"} if "num_classes" in changes or changes.get("features_only") else set()
    attach_metadata(model, {key: value for key, value in file.metadata.items() if key not in stale})
    return model
