"""Model files: safetensors with a JSON header that says how to rebuild the model. See docs/files.md."""

import json
import os
import re
import tempfile
from dataclasses import asdict, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import timm
import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers import quantized_layers
from fastbin.layers.attention import opened_attentions
from fastbin.layers.derived import has_derived_weights, plain_copy, refresh_derived, safe_copy
from fastbin.models.conversion.convert import apply_plan, check_trainable, current_plan, plan_of
from fastbin.models.conversion.plan import Plan
from fastbin.models.examples import unwrapped
from fastbin.models.factory import WEIGHT_ARGUMENTS, Architecture, check_model_name
from fastbin.models.files.architecture import build, find_architecture
from fastbin.models.files.labels import attach_metadata, metadata_of
from fastbin.models.files.released import with_current_keys
from fastbin.quantizers.catalog import check_restorable, is_from_outside

FORMAT_VERSION = 2
RUN_MODEL = "model.safetensors"
IMAGE_RECORD = "image_checksums"
"""The key in a model's metadata under which a run records the images that it trained on and held out."""
_HEADER_KEY = "fastbin"
_EXTRA_PREFIX, _FACTOR_PREFIX = "extra/", "factors/"


@dataclass(frozen=True)
class ModelFile:
    architecture: Architecture | None
    """None if the model is not one that timm can build."""
    plan: Plan
    state: dict[str, Tensor]
    metadata: dict[str, Any]
    extra: dict[str, Tensor]
    """Tensors that are stored beside the model and are no part of it."""
    kind: str = "trainable"
    factors: dict[str, Tensor] = field(default_factory=dict)
    """What pruning or a weight norm makes weights from. `state` holds the weights that they give."""


def is_saved(source: str | PathLike[str]) -> bool:
    """Whether `source` means a file or run folder, and not a model's name. ./resnet18 is always a path."""
    if isinstance(source, PathLike) or source.endswith(".safetensors"):
        return True
    if Path(source).name == source and timm.is_model(source):
        return False
    # A colon after the drive letter marks timm's hf-hub:owner/name.
    return Path(source).exists() or (os.sep in source and ":" not in source[2:])


def _check_quantizers(model: nn.Module) -> None:
    for layer in quantized_layers(model).values():
        for quantizer in filter(is_from_outside, layer.quantizers):
            shape = layer.latent_weight().shape
            is_input = quantizer is layer.input_quantizer
            check_restorable(quantizer, (8, shape[1] * getattr(layer, "groups", 1), 4, 4) if is_input else shape)


def describe(model: nn.Module, metadata: dict[str, Any] | None = None) -> ModelFile:
    """All that a file holds of this model. A loaded model keeps its metadata unless other is given."""
    model = unwrapped(model)
    check_trainable(model)
    plan = current_plan(model)
    metadata = metadata_of(model) if metadata is None else metadata
    plain = plain_copy(model) if has_derived_weights(model) else model
    _check_quantizers(plain)
    state = plain.state_dict()
    factors = {key: tensor for key, tensor in model.state_dict().items() if key not in state}
    return ModelFile(find_architecture(plain, plan), plan, state, metadata, {}, factors=factors)


def write_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Whatever happens, `path` holds either what it held before or all of `content`."""
    target = Path(path).resolve()
    if target.is_dir():
        raise FastbinError(f"{path} is a folder. Give the name of a file, such as {Path(path) / RUN_MODEL}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".writing-") as folder:
        partial = Path(folder) / target.name
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)


def write_model_file(file: ModelFile, path: str | PathLike[str]) -> None:
    header = {
        "version": FORMAT_VERSION,
        "kind": file.kind,
        "architecture": file.architecture and asdict(file.architecture),
        "plan": asdict(file.plan),
        "metadata": file.metadata,
    }
    try:
        text = json.dumps(header, separators=(",", ":"))
    except TypeError as error:
        raise FastbinError(f"Metadata and quantizer options must be JSON: {error}.") from error
    tensors = {**file.state, **{_EXTRA_PREFIX + key: tensor for key, tensor in file.extra.items()}}
    if file.kind == "trainable":
        tensors |= {_FACTOR_PREFIX + key: tensor for key, tensor in file.factors.items()}
    # Copies, since safetensors takes neither channels-last nor shared tensors.
    dense = {key: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for key, t in tensors.items()}
    write_atomically(path, safetensors.torch.save(dense, {_HEADER_KEY: text}))


def _taken(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}


def named_architecture(fields: dict[str, Any] | None, path: object) -> Architecture | None:
    """The architecture of a file's header, which may name a registered net and nothing else: no hub, no other file."""
    if not fields:
        return None
    architecture = Architecture(**fields)
    check_model_name(architecture.name)
    if refused := sorted({*WEIGHT_ARGUMENTS, "scheme", "overrides", "name"} & architecture.arguments.keys()):
        raise FastbinError(f"{path} asks for {', '.join(refused)}, which a model file may not.")
    return architecture


def read_model_file(source: str | PathLike[str]) -> ModelFile:
    """Read a model file, or the model of a run folder."""
    path = Path(source) / RUN_MODEL if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise FastbinError(f"There is no model at {path}.")
    if path.suffix.lower() == ".onnx":
        raise FastbinError(f"{path} is an ONNX export, which only runs inference. Use the run's folder here.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY)
            if text is None:
                raise FastbinError(f"{path} is a safetensors file, but not one that fastbin saved.")
            # Copies: the file is mapped, and may be replaced while the tensors live.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise FastbinError(f"{path} is truncated or is not a safetensors file ({error}).") from error
    extra, factors = _taken(tensors, _EXTRA_PREFIX), _taken(tensors, _FACTOR_PREFIX)
    try:
        header = json.loads(text)
        if header["version"] > FORMAT_VERSION:
            raise FastbinError(
                f"{path} has format version {header['version']}, "
                f"and this fastbin reads up to {FORMAT_VERSION}. Upgrade fastbin."
            )
        architecture = named_architecture(header["architecture"], path)
        plan = Plan.from_dict(header["plan"])
        state = with_current_keys(tensors, plan) if header["version"] == 1 else tensors
        return ModelFile(architecture, plan, state, header["metadata"], extra, header["kind"], factors)
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError) as error:
        raise FastbinError(f"The header of {path} is damaged ({error!r}).") from error


def skeleton(file: ModelFile, into: nn.Module | None = None) -> nn.Module:
    """The converted model that the file describes, without its weights."""
    if into is None:
        if file.architecture is None:
            raise FastbinError(
                "This file holds a model that timm cannot build. Pass a float one: fastbin.load(path, into=MyModel())."
            )
        return build(file.architecture, file.plan)
    with opened_attentions(into):
        missing = {*file.plan.layers, *file.plan.blocks}.difference(dict(into.named_modules()))
    if missing:
        raise FastbinError(f"The file is of another model: {type(into).__name__} has no layer {min(missing)}.")
    if not quantized_layers(into):
        return apply_plan(into, file.plan)
    # The state shows which quantizers it is for, but not which form the blocks had.
    saved, own = file.plan.scheme, plan_of(into).scheme
    if (saved.block, saved.placement) != (own.block, own.placement):
        raise FastbinError(
            f"The file's scheme ({saved.name}) has another block form or placement than the model's "
            f"({own.name}). Pass a float model as `into`."
        )
    return into


def _state_for(model: nn.Module, file: ModelFile) -> dict[str, Tensor]:
    """Where the model makes a weight from factors that the file has, those stand in for the weight."""
    own = model.state_dict()
    factors = {key: tensor for key, tensor in file.factors.items() if key in own}
    made = {re.sub(r"parametrizations\.(\w+)\..*|_(orig|mask|[guv])$", r"\1", key) for key in factors}
    return {key: tensor for key, tensor in file.state.items() if key not in made} | factors


def _filled(model: nn.Module, file: ModelFile) -> nn.Module:
    try:
        model.load_state_dict(_state_for(model, file))
    except RuntimeError as error:
        raise FastbinError(f"The file does not fit the model. {error}") from error
    with torch.no_grad():
        refresh_derived(model)
    attach_metadata(model, file.metadata)
    return model.eval()


def restore(file: ModelFile, into: nn.Module | None = None) -> nn.Module:
    """The file's model. If the file does not fit `into`, that is left as it was."""
    if file.kind != "trainable":
        raise FastbinError(f"This is a {file.kind} file, which is for inference. Use the run's {RUN_MODEL} here.")
    if into is not None:
        _filled(skeleton(file, safe_copy(into)), file)
        return _filled(skeleton(file, into), file)
    is_wide = any(tensor.dtype == torch.float64 for tensor in file.state.values())
    return _filled(skeleton(file).double() if is_wide else skeleton(file), file)


def save(
    model: nn.Module,
    path: str | PathLike[str],
    metadata: dict[str, Any] | None = None,
    extra: dict[str, Tensor] | None = None,
) -> None:
    """Write the model with its latent weights, so that it can be trained further.

    Args:
        path: A .safetensors file, which is replaced whole or not at all.
        metadata: Any JSON; `load` gives it back as `model.metadata`. By default the model's own.
        extra: Tensors to store beside the model.
    """
    write_model_file(replace(describe(model, metadata), extra=extra or {}), path)


def load(path: str | PathLike[str], into: nn.Module | None = None) -> nn.Module:
    """Rebuild a saved model, in evaluation mode on the CPU. `path` is a file or a run folder.

    A model that timm cannot build needs `into`: one made the same way, which is converted, filled and returned.
    """
    return restore(read_model_file(path), into)
