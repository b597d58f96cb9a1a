"""What the commands' MODEL argument and --device mean."""

from dataclasses import replace
from pathlib import Path

import torch
from timm.data import ImageNetInfo
from torch import nn

from fastbin.data import Preprocessing
from fastbin.deploy.files import ONNX_SUFFIX, PACKED_SUFFIX
from fastbin.errors import FastbinError
from fastbin.loading import load
from fastbin.models.conversion.convert import kind_of
from fastbin.models.conversion.probe import usual_input_shape
from fastbin.models.factory import check_model_name
from fastbin.training.sources import has_weights, open_source


def is_timm_name(source: str) -> bool:
    is_path = Path(source).exists() or Path(source).name != source
    return not (is_path or source.lower().endswith((ONNX_SUFFIX, PACKED_SUFFIX)))


def open_trained(source: str) -> nn.Module:
    """A trained classifier or backbone, in evaluation mode on the CPU."""
    model = _pretrained(source) if is_timm_name(source) else load(source)
    if task := getattr(model, "task", None):
        raise FastbinError(
            f"{source} is a {task} model, and this command takes classifiers. "
            "Its recipe evaluates it, and `fastbin plot predictions` draws its results."
        )
    return model


def _pretrained(name: str) -> nn.Module:
    try:
        check_model_name(name)
    except FastbinError as error:
        raise FastbinError(f"There is no file or folder {name!r}. {error}") from None
    if not has_weights(name):
        raise FastbinError(f"{name} is untrained. Give a run, a model file, or a name with a tag: resnet18.a1_in1k.")
    model, imagenet = open_source(name), list(ImageNetInfo().label_names())
    classes = {"classes": imagenet} if model.num_classes == len(imagenet) else {}
    model.metadata = classes | {"preprocessing": Preprocessing.for_model(model).to_json()}  # type: ignore[assignment]
    return model.eval()


def preprocessing_of(model: nn.Module, image_size: int | None = None) -> Preprocessing:
    """At this size, or else the one that the model was trained at, or else the one that it was built for."""
    preprocessing, shape = Preprocessing.for_model(model), usual_input_shape(model)
    if image_size is None and shape and "preprocessing" not in getattr(model, "metadata", {}):
        image_size = shape[-1]
    return preprocessing if image_size is None else replace(preprocessing, size=image_size)


def choose_device(name: str | None, model: nn.Module) -> torch.device:
    """By default a GPU if there is one. ONNX Runtime runs on the CPU."""
    if name is None:
        is_onnx = kind_of(model) == "onnx"
        return torch.device("cuda" if torch.cuda.is_available() and not is_onnx else "cpu")
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FastbinError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from None
