"""What --model and --teacher name, and whether its classifier was trained on the classes at hand."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.data import ImageNetInfo
from timm.models import split_model_name_tag
from torch import nn

from fastbin.errors import FastbinError
from fastbin.models import open_model
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.schemes import Scheme

_IMAGENET_CLASSES = 1000


def has_weights(source: str) -> bool:
    """Whether `open_model` gives trained weights, and not random ones."""
    return is_saved(source) or ":" in source or bool(split_model_name_tag(source)[1])


def open_classifier(
    source: str, classes: Sequence[str], scheme: str | Scheme | None = None, **options: Any
) -> tuple[nn.Module, bool]:
    """`open_model`, and whether output i was trained to mean `classes[i]`.

    If these are some of the classes that the model knows, or all in another order, each keeps its own row
    of the classifier. So an ImageNet model is at once a classifier of Imagenette.
    """
    model = open_source(source, scheme, **options)
    is_trained = has_weights(source) or options.get("pretrained", False)
    if not is_trained or not classes or options.get("num_classes") != len(classes):
        return model, False
    known, count = _known_classes(source, model)
    rows = {name: row for row, name in enumerate(known)}
    if not rows.keys() >= set(classes):
        # timm lists no names, or lists WordNet ids where a folder may have words: the count must do.
        return model, count == len(classes) and "classes" not in getattr(model, "metadata", {})
    if list(classes) != known:
        original = open_source(source, None, **options | {"num_classes": count})
        with torch.no_grad():
            for weight, whole in zip(_head_of(model), _head_of(original), strict=True):
                weight.copy_(whole[[rows[name] for name in classes]])
    return model, True


def open_source(source: str, scheme: str | Scheme | None = None, **options: Any) -> nn.Module:
    """`open_model`, with a short message if pretrained weights cannot be had."""
    try:
        return open_model(source, scheme, **options)
    except (OSError, RuntimeError) as error:
        if is_saved(source) or not (has_weights(source) or options.get("pretrained")):
            raise
        raise FastbinError(f"Cannot get the weights of {source}: {error}".splitlines()[0]) from error


def _known_classes(source: str, model: Any) -> tuple[list[str], int]:
    """The names of the classes that the weights were trained on, if known, and their number."""
    if is_saved(source):
        file = read_model_file(source)
        assert file.architecture is not None
        count = file.architecture.arguments.get("num_classes", 0)
        names = file.metadata.get("classes", [])
        return names if len(names) == count else [], count
    count = model.pretrained_cfg.get("num_classes", 0)
    return list(ImageNetInfo().label_names()) if count == _IMAGENET_CLASSES else [], count


def _head_of(model: Any) -> list[nn.Parameter]:
    """The weights with a row for each class. Distilled transformers have two classifiers."""
    heads = model.get_classifier()
    layers = nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).modules()
    return [
        weight
        for layer in layers
        if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == model.num_classes
        for weight in layer.parameters(recurse=False)
    ]
