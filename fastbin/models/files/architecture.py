"""Finding the timm call that builds a given model again, and making sure that it does."""

import inspect
import json
import warnings
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import BatchNormAct2d, DropPath, SyncBatchNormAct
from torch import nn

from fastbin.errors import FastbinError
from fastbin.fusion.epilogue import NormAct
from fastbin.layers import unfused
from fastbin.models.conversion.convert import apply_plan
from fastbin.models.conversion.plan import Plan
from fastbin.models.conversion.probe import example_inputs, fixed_image_size, usual_input_shape
from fastbin.models.examples import evaluating, tensors_in
from fastbin.models.factory import Architecture
from fastbin.models.files.labels import output_count
from fastbin.models.precision import full_precision
from fastbin.quantizers.catalog import is_from_outside
from fastbin.quantizers.fit import LayerFit

_SAME_IN_EVALUATION: dict[type, type] = {
    nn.Dropout: nn.Identity,
    DropPath: nn.Identity,
    nn.BatchNorm1d: nn.SyncBatchNorm,
    nn.BatchNorm2d: nn.SyncBatchNorm,
    BatchNormAct2d: SyncBatchNormAct,
    NormAct: SyncBatchNormAct,
}
_NO_EFFECT_IN_EVALUATION = {
    "training", "grad_checkpointing", "drop_rate", "drop_path_rate", "momentum", "track_running_stats",
    "num_classes", "inplace", "fused_attn", "enabled", "mode", "is_primed", "taps",
}  # fmt: skip
_NO_SETTING = object()


def build(architecture: Architecture, plan: Plan) -> nn.Module:
    """The converted model with fresh weights. The random state stays as it is."""
    with torch.random.fork_rng(devices=[]):
        try:
            return apply_plan(architecture.create(), plan)
        except FastbinError:
            raise
        except Exception as error:  # whatever timm makes of arguments that do not suit the model
            raise FastbinError(f"Cannot build {architecture.name} as described: {error!r}.") from error


def _setting(value: Any) -> Any:
    """An attribute in a form that compares by value. Tensors, caches and other objects are no settings."""
    if value is None or isinstance(value, int | float | str | Enum):
        return value
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if isinstance(value, partial):
        return _setting([value.func, value.args, sorted(value.keywords.items())])
    return getattr(inspect.unwrap(value), "__qualname__", _NO_SETTING) if callable(value) else _NO_SETTING


def _module_difference(mine: nn.Module, built: nn.Module) -> str | None:
    kind, built_kind = (_SAME_IN_EVALUATION.get(type(module), type(module)) for module in (mine, built))
    if kind is not built_kind:
        return "class"
    if kind is nn.Identity or is_from_outside(mine):  # the latter's results are compared, by `check_restorable`
        return None
    if isinstance(mine, nn.Sequential) and list(mine._modules) != list(built._modules):
        return "sequence"
    # An attribute that only this module has can matter only by hiding one of its class.
    names = vars(built).keys() | {name for name in vars(mine) if hasattr(built, name)}
    for name in sorted(name for name in names - _NO_EFFECT_IN_EVALUATION if not name.startswith("_")):
        settings = [_setting(getattr(module, name, None)) for module in (mine, built)]
        if _NO_SETTING not in settings and settings[0] != settings[1]:
            return name
    # A file does not hold these. One that has taken another shape is a cache, which forward fills.
    for name in mine._non_persistent_buffers_set:
        own, other = mine._buffers.get(name), built._buffers.get(name)
        if own is None or other is None or own.shape != other.shape:
            continue
        if not own.cpu().equal(other.to(own.dtype)):
            return name
    return None


def difference(model: nn.Module, built: nn.Module) -> str | None:
    """The first place where `built` would compute something else in evaluation, given the model's state."""
    mine, theirs = (dict(each.named_modules(remove_duplicate=False)) for each in (model, built))
    fits = {name for name, module in mine.items() if isinstance(module, LayerFit)}  # they come with the state
    mine = {name: module for name, module in mine.items() if name not in fits}
    for name in {**mine, **theirs}:
        if name not in mine or name not in theirs:
            if not isinstance(mine.get(name), DropPath):  # some blocks hold None in its place
                return name
        elif part := _module_difference(mine[name], theirs[name]):
            return f"{name or 'the model'} ({part})"
    shapes, built_shapes = ({k: t.shape for k, t in each.state_dict().items()} for each in (model, built))
    shapes = {key: shape for key, shape in shapes.items() if key.rpartition(".")[0] not in fits}
    return next((key for key in {**shapes, **built_shapes} if shapes.get(key) != built_shapes.get(key)), None)


def _visible_arguments(model: nn.Module) -> dict[str, Any]:
    """The arguments of timm's that can be read off a model, which its own methods may have changed."""
    head = getattr(model, "head", None)
    pool = getattr(model, "global_pool", None) or getattr(head, "global_pool", "")
    shape = usual_input_shape(model)
    return {
        "global_pool": getattr(pool, "pool_type", pool if isinstance(pool, str) else None),
        "in_chans": shape and shape[1],
        "img_size": fixed_image_size(model),
    }


def _first_guess(model: nn.Module) -> Architecture | None:
    guess = getattr(model, "fastbin_architecture", None)
    if guess is None:
        config = getattr(model, "pretrained_cfg", None) or {}
        if "architecture" not in config:
            return None
        tagged = f"{config['architecture']}.{config.get('tag')}"
        guess = Architecture(tagged if tagged in timm.list_pretrained(tagged) else config["architecture"], {})
    classes = {"num_classes": output_count(model)} if hasattr(model, "num_classes") else {}
    return Architecture(guess.name, guess.arguments | classes)


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(arguments))
    except TypeError as error:
        raise FastbinError(f"One of its arguments is not plain data: {error}.") from error


def _hook_count(module: nn.Module | None) -> int:
    return 0 if module is None else len(module._forward_pre_hooks) + len(module._forward_hooks)


def _changing_hook(model: nn.Module, built: nn.Module) -> str | None:
    """A file holds no hooks. This finds those that do more than watch, by a pass with them and one without."""
    own = dict(built.named_modules())
    hooked = [name for name, module in model.named_modules() if _hook_count(module) > _hook_count(own.get(name))]
    if not hooked or (inputs := example_inputs(model)) is None:
        return None
    built.to(next(model.parameters())).load_state_dict(model.state_dict())
    outputs = []
    with suppress(Exception):  # whatever a hook raises on noise, after which it is not known to be harmless
        for each in (model, built):
            with evaluating(each), full_precision(each), unfused(), torch.random.fork_rng(devices=[]):
                outputs.append(tensors_in(inputs.call(each)))
        torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4, equal_nan=True)
        return None
    return f"{hooked[0] or 'the model'} (a hook)"


def _refined(model: nn.Module, guess: Architecture, plan: Plan) -> Architecture:
    """The guess, with any visible arguments in which it is wrong. Raises if that is still not the model."""
    built = build(guess, plan)
    if place := difference(model, built):
        visible, usual = _visible_arguments(model), _visible_arguments(built)
        if changed := {name: value for name, value in visible.items() if value != usual[name]}:
            guess = replace(guess, arguments=guess.arguments | changed)
            built = build(guess, plan)
            place = difference(model, built)
    place = place or _changing_hook(model, built)
    if place:
        raise FastbinError(f"It differs from timm's at {place}.")
    return guess


def find_architecture(model: nn.Module, plan: Plan) -> Architecture | None:
    """The timm call that, with the plan, gives this model. For a timm model with none, a warning says why."""
    guess = _first_guess(model)
    if guess is None:
        return None
    reason = ""
    for merged in (False, True):
        try:
            return _refined(model, Architecture(guess.name, _as_json(guess.arguments), merged), plan)
        except FastbinError as error:
            reason = reason or str(error)
    warnings.warn(
        f"The file cannot say how to build this {guess.name}. {reason} "
        "Load it with fastbin.load(path, into=model), given a model that was made the same way.",
        stacklevel=1,
    )
    return None
