"""Building a downstream model from `--model`, and loading a saved one."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from torch import nn

from fastbin.data import Preprocessing
from fastbin.data.preprocessing import UNSTATED_BIT_DEPTH
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import ModelFile, is_saved, read_model_file, restore
from fastbin.tasks.dense.deeplab import DepthEstimator, Segmenter
from fastbin.tasks.detection.detector import Detector
from fastbin.tasks.downstream.model import DownstreamModel, Model
from fastbin.training import say
from fastbin.training.sources import open_source

TASKS = {kind.task: kind for kind in (Detector, Segmenter, DepthEstimator)}


def load_downstream(source: str | PathLike[str]) -> DownstreamModel:
    """A saved detector, segmenter or depth estimator with its heads, in evaluation mode on the CPU."""
    file = read_model_file(source)
    if file.metadata.get("task") not in TASKS:
        raise FastbinError(f"{source} is not a run of the detect, segment or depth recipe.")
    return with_heads(restore(file), file)


def with_heads(backbone: nn.Module, file: ModelFile) -> DownstreamModel:
    """The model that `file` describes, in evaluation mode: this backbone with the file's heads."""
    try:
        kind = TASKS[file.metadata["task"]]
        model = kind(backbone, kind.spec_type.from_json(file.metadata["head"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise FastbinError(f"The file's description of its heads is damaged ({error!r}).") from None
    if not model.load_heads(file.extra):
        raise FastbinError("The file's heads do not fit their description.")
    return model.eval()


def open_downstream(
    kind: type[Model], source: str, scheme: str | None, choices: Mapping[str, Any]
) -> tuple[Model, bool]:
    """A model to train, and whether its heads came trained with `source`.

    `choices` are fields of the spec. Those that are None come from a saved run of the same task.
    """
    file = read_model_file(source) if is_saved(source) else None
    backbone = _open_backbone(source, scheme)
    saved = file.metadata.get("head", {}) if file else {}
    same_task = file is not None and file.metadata.get("task") == kind.task
    same_task &= saved.get("detector") == choices.get("detector")  # SSD's image size would not suit R-CNN
    colours = saved or Preprocessing.for_model(backbone).to_json()
    fields = {"mean": colours["mean"], "std": colours["std"], **(saved if same_task else {})}
    fields["bit_depth"] = colours.get("bit_depth", UNSTATED_BIT_DEPTH)
    fields |= {name: value for name, value in choices.items() if value is not None}
    model = kind(backbone, kind.spec_type.from_json(fields))
    if file is None or not same_task:
        return model, False
    has_heads = tuple(saved["classes"]) == model.spec.classes and model.load_heads(file.extra)
    if not has_heads:
        say(f"The heads of {source} have other classes or another shape: only its backbone is used.")
    return model, has_heads


def _open_backbone(source: str, scheme: str | None) -> nn.Module:
    options = {"features_only": True}
    try:
        backbone = open_source(source, scheme, **options)
    except (RuntimeError, AttributeError, AssertionError) as error:
        if "feature" not in str(error):
            raise
        raise FastbinError(f"timm cannot take feature maps from {source}: {error}") from None
    modules = list(backbone.modules())
    if not any(getattr(module, "strict_img_size", False) for module in modules):
        return backbone
    # timm's transformers are built for one image size, unless told otherwise in one of two ways.
    if any(hasattr(module, "dynamic_img_size") for module in modules):
        return open_source(source, scheme, **options | {"dynamic_img_size": True})
    return open_source(source, scheme, **options | {"strict_img_size": False})
