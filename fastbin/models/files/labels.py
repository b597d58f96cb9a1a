"""A model's metadata, with class names only for as long as it has the classifier that they name."""

from typing import Any, NamedTuple

from torch import nn

from fastbin.models.conversion.convert import plan_of
from fastbin.models.conversion.plan import named_heads
from fastbin.models.conversion.probe import WEIGHTED


class _Labelled(NamedTuple):
    classes: list[str]
    """The very list in the metadata. Names that were set or edited since are their owner's."""
    original: list[str]
    heads: dict[str, nn.Module]


def _heads(model: nn.Module) -> dict[str, nn.Module]:
    layers = {name: module for name, module in model.named_modules() if isinstance(module, WEIGHTED)}
    named, seen = named_heads(model), plan_of(model).ends.get("last", ())
    known = {name: layer for name, layer in layers.items() if layer in named or name in seen}
    return dict(known or layers)


def _first_count(model: nn.Module) -> int | None:
    """How many classes the model was built with."""
    architecture = getattr(model, "fastbin_architecture", None)
    arguments = {} if architecture is None else architecture.arguments
    return arguments.get("num_classes", getattr(model, "pretrained_cfg", {}).get("num_classes"))


def attach_metadata(model: Any, metadata: dict[str, Any]) -> None:
    """Set `model.metadata`, and note which layers its class names belong to."""
    model.metadata, classes = metadata, metadata.get("classes") if isinstance(metadata, dict) else None
    model.fastbin_labelled = _Labelled(classes, list(classes), _heads(model)) if isinstance(classes, list) else None


def metadata_of(model: nn.Module) -> dict[str, Any]:
    """`model.metadata`, without class names whose classifier has been replaced since."""
    metadata = getattr(model, "metadata", {})
    if not isinstance(metadata, dict) or not isinstance(classes := metadata.get("classes"), list):
        return metadata
    labelled, modules = getattr(model, "fastbin_labelled", None), dict(model.named_modules())
    if labelled is not None and classes is labelled.classes and classes == labelled.original:
        is_stale = any(modules.get(name) is not head for name, head in labelled.heads.items())
    else:
        is_stale = output_count(model) not in (None, len(classes), _first_count(model))
    return {key: value for key, value in metadata.items() if key != "classes"} if is_stale else metadata


def output_count(model: nn.Module) -> int | None:
    """How many classes a timm model has now. Its `num_classes` misses a head that was replaced by hand."""
    heads = named_heads(model)
    layers: list[Any] = [module for module in model.modules() if module in heads and isinstance(module, WEIGHTED)]
    if not layers:
        return 0 if any(type(head) is nn.Identity for head in heads) else getattr(model, "num_classes", None)
    return layers[-1].out_features if isinstance(layers[-1], nn.Linear) else layers[-1].out_channels
