"""What --model and --teacher name, and whether its classifier was trained on the classes at hand."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import split_model_name_tag
from torch import nn

from fastbin.data.class_names import class_places, imagenet_candidates, match_classes
from fastbin.data.record import Earlier, Resumed
from fastbin.data.sources.labelling import natural_order
from fastbin.errors import FastbinError
from fastbin.models import open_model
from fastbin.models.files.labels import metadata_of
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.schemes import Scheme
from fastbin.training.checkpoint import read_checkpoint
from fastbin.training.config import TrainConfig
from fastbin.training.folder import resumed_checkpoint
from fastbin.training.processes import on_main


def earlier_runs(config: TrainConfig, sources: Sequence[str] = ()) -> Earlier:
    """The metadata of the saved models that a run learns from: `sources`, or by default its --model.

    A resumed run goes by its own checkpoint alone, which gives it the split that it began with. A collective.
    """

    def read() -> Earlier:
        if checkpoint := resumed_checkpoint(config):
            return Resumed({str(checkpoint.parent): read_checkpoint(checkpoint)["position"].get("metadata", {})})
        return {source: read_model_file(source).metadata for source in sources or [config.model] if is_saved(source)}

    return on_main(read)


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
    if not known:
        return model, count == len(classes) and "classes" not in metadata_of(model) and may_match_by_count(classes)
    places = class_places(classes, known)
    kept = {own: row for own, row in enumerate(places) if row is not None}
    knows_all = len(kept) == len(classes)
    # With as many classes as before, the head was loaded whole: no row may stay under another class's name.
    if places != list(range(count)) and (knows_all or count == len(classes)):
        original = open_source(source, None, **options | {"num_classes": count})
        with torch.no_grad():
            for layer, whole in zip(_head_of(model), _head_of(original), strict=True):
                layer.reset_parameters()
                for weight, trained in zip(layer.parameters(False), whole.parameters(False), strict=True):
                    weight[list(kept)] = trained[list(kept.values())]
    return model, knows_all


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
    if isinstance(names := model.pretrained_cfg.get("label_names"), list | tuple) and len(names) == count:
        return list(names), count
    subset = infer_imagenet_subset(model.pretrained_cfg)
    return list(ImageNetInfo(subset).label_names()) if subset else [], count


def may_match_by_count(classes: Sequence[str]) -> bool:
    """Whether a classifier without names can be taken to have these classes in their order.

    Not if another order could be meant: torchvision's ImageFolder puts "Zebra" before "ant" and "10" before "2",
    and ImageNet's words sort otherwise than its heads do.
    """
    is_numbered = list(classes) == list(map(str, range(len(classes))))
    if not is_numbered and list(classes) == sorted(classes, key=natural_order) != sorted(classes):
        return False
    imagenet = ImageNetInfo().label_names()
    if len(classes) != len(imagenet) or match_classes(classes, imagenet) == list(range(len(classes))):
        return True
    return 2 * sum(map(bool, imagenet_candidates(classes, imagenet))) < len(classes)


def _head_of(model: Any) -> list[nn.Linear | nn.Conv2d]:
    """The layers with a row for each class. Distilled transformers have two classifiers."""
    heads = model.get_classifier()
    layers = nn.ModuleList(heads if isinstance(heads, tuple) else [heads]).modules()
    return [
        layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) == model.num_classes
    ]
