"""Model files: safetensors, with a JSON header that says how to rebuild the model. docs/files.md has the format."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.models.conversion import apply_plan, plan_of
from fastbin.models.factory import WEIGHT_ARGUMENTS, Architecture, check_model_name, create_model
from fastbin.models.plan import Plan
from fastbin.models.probe import usual_input_shape

FORMAT_VERSION = 1
RUN_MODEL = "model.safetensors"
_HEADER_KEY = "fastbin"
_EXTRA_PREFIX = "extra/"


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


def is_saved(source: str | PathLike[str]) -> bool:
    """Whether `source` means a file or run folder, and not a model's name."""
    path = Path(source)
    if isinstance(source, PathLike) or path.suffix == ".safetensors" or path.is_file():
        return True
    return (path / RUN_MODEL).is_file() or (os.sep in str(source) and ":" not in str(source)[2:])


def build(architecture: Architecture, plan: Plan) -> nn.Module:
    """The converted model with fresh weights. The random state stays as it is."""
    with torch.random.fork_rng(devices=[]):
        return apply_plan(create_model(architecture.name, **architecture.arguments), plan)


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


def _architecture(model: nn.Module, plan: Plan) -> Architecture | None:
    """The timm call that gives this model, if building it shows that there is one."""
    known: Architecture | None = getattr(model, "fastbin_architecture", None)
    config = getattr(model, "pretrained_cfg", None) or {}
    if known is None and "architecture" not in config:
        return None
    if known is None:
        shape = usual_input_shape(model)
        name = ".".join(filter(None, (config["architecture"], config.get("tag"))))
        guess = Architecture(name, {"in_chans": shape[1]} if shape else {})
    else:
        guess = known
    # reset_classifier may have changed these since.
    arguments = {
        **guess.arguments,
        **({"num_classes": model.num_classes} if hasattr(model, "num_classes") else {}),
    }
    pool = getattr(model, "global_pool", None)
    pool = getattr(pool, "pool_type", pool)
    for extra in ({}, {"global_pool": pool}):
        try:
            candidate = Architecture(guess.name, json.loads(json.dumps({**arguments, **extra})))
            rebuilt = build(candidate, plan)
        except (
            TypeError,
            KeyError,
            AssertionError,
            FastbinError,
        ):  # arguments that are code, or changed layers
            continue
        same_pool = repr(getattr(rebuilt, "global_pool", None)) == repr(getattr(model, "global_pool", None))
        if (
            same_pool
            and _shapes(rebuilt) == _shapes(model)
            and (known is not None or repr(rebuilt) == repr(model))
        ):
            return candidate
    return None


def describe(model: nn.Module, metadata: dict[str, Any] | None = None) -> ModelFile:
    """All that a file holds of this model. A loaded model keeps its metadata unless other is given."""
    while hasattr(model, "_orig_mod") or isinstance(
        model, nn.DataParallel | nn.parallel.DistributedDataParallel
    ):
        model = getattr(model, "_orig_mod", None) or model.module  # type: ignore[assignment]
    plan = plan_of(model)
    metadata = getattr(model, "metadata", {}) if metadata is None else metadata
    return ModelFile(_architecture(model, plan), plan, model.state_dict(), metadata, {})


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
    architecture = file.architecture and asdict(file.architecture)
    header = {
        "version": FORMAT_VERSION,
        "kind": file.kind,
        "architecture": architecture,
        "plan": asdict(file.plan),
    }
    tensors = {**file.state, **{_EXTRA_PREFIX + key: tensor for key, tensor in file.extra.items()}}
    # Copies, since safetensors takes neither channels-last nor shared tensors.
    dense = {
        key: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for key, t in tensors.items()
    }
    text = json.dumps({**header, "metadata": file.metadata}, separators=(",", ":"))
    write_atomically(path, safetensors.torch.save(dense, {_HEADER_KEY: text}))


def read_model_file(source: str | PathLike[str]) -> ModelFile:
    """Read a model file, or the model of a run folder."""
    path = Path(source) / RUN_MODEL if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise FastbinError(f"There is no model at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_HEADER_KEY)
            if text is None:
                raise FastbinError(f"{path} is a safetensors file, but not one that fastbin saved.")
            # Copies: the file is mapped, and may be replaced while the tensors live.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise FastbinError(f"{path} is truncated or is not a safetensors file ({error}).") from error
    extra = {
        key.removeprefix(_EXTRA_PREFIX): tensors.pop(key)
        for key in list(tensors)
        if key.startswith(_EXTRA_PREFIX)
    }
    try:
        header = json.loads(text)
        if header["version"] > FORMAT_VERSION:
            raise FastbinError(
                f"{path} has format version {header['version']}, and this fastbin reads up to {FORMAT_VERSION}. Upgrade it."
            )
        architecture = header["architecture"] and Architecture(**header["architecture"])
        if architecture:
            # A file names a registered net and nothing else: no hub, no other file.
            check_model_name(architecture.name)
            if refused := sorted({*WEIGHT_ARGUMENTS, "scheme", "name"} & architecture.arguments.keys()):
                raise FastbinError(f"{path} asks for {', '.join(refused)}, which a model file may not.")
        return ModelFile(
            architecture, Plan.from_dict(header["plan"]), tensors, header["metadata"], extra, header["kind"]
        )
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
    if missing := file.plan.layers.keys() - dict(into.named_modules()).keys():
        raise FastbinError(
            f"The file is of another model: {type(into).__name__} has no layer {min(missing)}."
        )
    return into if plan_of(into).layers else apply_plan(into, file.plan)


def restore(file: ModelFile, into: nn.Module | None = None) -> nn.Module:
    if file.kind != "trainable":
        raise FastbinError(
            f"This is a {file.kind} file, which is for inference. Use the run's {RUN_MODEL} here."
        )
    model = skeleton(file, into)
    if into is None and any(tensor.dtype == torch.float64 for tensor in file.state.values()):
        model.double()
    try:
        model.load_state_dict(file.state)
    except RuntimeError as error:
        raise FastbinError(f"The file does not fit the model. {error}") from error
    model.metadata = file.metadata  # type: ignore[assignment]
    return model.eval()


def save(
    model: nn.Module,
    path: str | PathLike[str],
    metadata: dict[str, Any] | None = None,
    extra: dict[str, Tensor] | None = None,
) -> None:
    """Write the model with its latent weights, so that it can be trained further. `metadata` is any JSON."""
    write_model_file(replace(describe(model, metadata), extra=extra or {}), path)


def load(path: str | PathLike[str], into: nn.Module | None = None) -> nn.Module:
    """Rebuild a saved model, in evaluation mode on the CPU. One that is not from timm needs `into`."""
    return restore(read_model_file(path), into)
