"""Models by timm name."""

from dataclasses import dataclass
from typing import Any

import timm
from timm.models import parse_model_name, split_model_name_tag
from timm.utils import reparameterize_model
from torch import nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.models.conversion.convert import Overrides, quantize, with_overrides
from fastbin.schemes import Scheme

WEIGHT_ARGUMENTS = (
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "pretrained_strict",
    "checkpoint_path",
    "cache_dir",
)
"""timm's arguments that say where weights come from. They are no part of an architecture."""


@dataclass(frozen=True)
class Architecture:
    """A name in timm's registry and its arguments: all that is needed to build the float model again."""

    name: str
    arguments: dict[str, Any]
    reparameterized: bool = False
    """Whether timm's `reparameterize_model` merged its branches."""

    def create(self) -> nn.Module:
        """The float model, with fresh weights."""
        model = create_model(self.name, **self.arguments)
        return reparameterize_model(model.eval(), inplace=True).train() if self.reparameterized else model


def check_model_name(name: str) -> None:
    """Raise a FastbinError, with the nearest names, unless timm knows this name and its tag."""
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        raise unknown_choice("model", name, timm.list_models())
    tagged = timm.list_pretrained(f"{architecture}.*") if tag else []
    if tag and name not in tagged:
        raise unknown_choice("pretrained tag", name, [architecture, *tagged])


def create_model(
    name: str, scheme: str | Scheme = "float", *, overrides: Overrides = None, **arguments: Any
) -> nn.Module:
    """`timm.create_model(name, **arguments)`, converted as `quantize(model, scheme, overrides=overrides)` does."""
    scheme = with_overrides(scheme, overrides)
    is_registered = parse_model_name(name)[0] is None
    if is_registered:
        check_model_name(name)
    try:
        model: Any = timm.create_model(name, **arguments)
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise FastbinError(f"Cannot build {name}: {error}.") from error
    if is_registered:
        left_out = (*WEIGHT_ARGUMENTS, "device", "dtype")
        kept = {key: value for key, value in arguments.items() if key not in left_out and value is not None}
        model.fastbin_architecture = Architecture(name, kept)
    return quantize(model, scheme)
