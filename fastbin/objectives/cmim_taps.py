"""Where CMIM reads a network: the inputs of its binary layers, or of its classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from einops import rearrange
from torch import Tensor, nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.models import full_precision
from fastbin.models.conversion.probe import Probe, probe
from fastbin.models.examples import Arguments
from fastbin.quantizers import InputQuantizer


@dataclass(frozen=True)
class Tap:
    """A layer whose input is binarised. That input is `(rows, channels, height, width)`."""

    name: str
    layer: QuantLayer
    positions: int
    """Pixels or tokens in the layer's output for one image of the example."""
    rows: int
    """Rows of the input for one image of the example: more than 1 if tokens or windows are rows."""
    images_first: bool = True
    """False if the rows are ordered by token and then by image, as in PyTorch's own transformer layers."""

    @property
    def channels(self) -> int:
        return self.layer.latent_weight().shape[1] * getattr(self.layer, "groups", 1)

    def whole_views(self, x: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """The layer's input `x` after and before the sign, each `(images, features)`."""
        binary, real = self._quantizer.views(self._by_image(x, images))
        rows = "(b rows) c h w -> b (rows h w c)"
        return rearrange(binary, rows, b=images), rearrange(real, rows, b=images)

    def pooled_views(self, x: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """The means of both over an image's pixels or tokens, each `(images, channels)`."""
        return self._quantizer.pooled_views(self._by_image(x, images), images)

    @property
    def _quantizer(self) -> InputQuantizer:
        assert self.layer.input_quantizer is not None
        return self.layer.input_quantizer

    def _by_image(self, x: Tensor, images: int) -> Tensor:
        if len(x) != images and (len(x) % images or self.rows == 1):
            raise FastbinError(f"{self.name} was given {len(x)} rows, which do not belong to {images} images.")
        return x if self.images_first else rearrange(x, "(rows b) c h w -> (b rows) c h w", b=images)


def find_taps(model: nn.Module, example: Arguments, patterns: Sequence[str] | None = None) -> list[Tap]:
    """The binary layers whose names match a pattern, or else the last of each stage, in the order they run."""
    taps = _binary_layers(model, example)
    if not taps:
        raise FastbinError(
            "CMIM needs binary activations, and this model has none. "
            "Choose a binary scheme such as irnet, or in a recipe --cmim-weight 0."
        )
    if patterns:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        for pattern in patterns:
            if not any(fnmatchcase(tap.name, pattern) for tap in taps):
                raise unknown_choice("binary layer", pattern, [tap.name for tap in taps])
        return [tap for tap in taps if any(fnmatchcase(tap.name, pattern) for pattern in patterns)]
    # Going backwards, a stage begins where the resolution rises. Pooled side branches never raise it.
    ends = [taps.pop()]
    for tap in reversed(taps):
        if tap.positions > ends[-1].positions:
            ends.append(tap)
    return ends[::-1]


@contextmanager
def classifier_inputs(model: nn.Module) -> Iterator[list[Tensor]]:
    """Collect the `(images, features)` that the model's classifier is given, one entry for each forward pass."""
    seen: list[Tensor] = []
    with _classifier(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1))):
        yield seen


def classifier_width(model: nn.Module, example: Arguments) -> int:
    """The number of features that the model's classifier is given."""
    with classifier_inputs(model) as features, full_precision(model):
        probe(model, example)
    if not features:
        raise FastbinError(f"CMIM cannot read {type(model).__name__}'s features: its classifier is never called.")
    return features[-1].shape[1]


def _classifier(model: nn.Module) -> nn.Module:
    named = model.get_classifier() if hasattr(model, "get_classifier") else model  # type: ignore[operator]
    named = named[0] if isinstance(named, tuple) else named  # distilled models have two
    layers = [module for module in named.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return layers[-1] if layers else named


def _binary_layers(model: nn.Module, example: Arguments) -> list[Tap]:
    images, doubled = example.batch_size, None
    with full_precision(model):
        seen = probe(model, example)
        with suppress(FastbinError):  # not every argument is a batch
            twice = example.map(lambda each: torch.cat([each, each]) if each.shape[:1] == (images,) else each)
            doubled = probe(model, twice) if twice.batch_size == 2 * images else None
    if seen is None:
        return []
    names: dict[nn.Module, str] = {layer: name for name, layer in quantized_layers(model).items()}
    taps = []
    for layer in reversed(dict.fromkeys(reversed(seen.order))):  # a shared layer counts at its last call
        if not isinstance(layer, QuantLayer) or layer.input_quantizer is None or layer.input_quantizer.bits != 1:
            continue
        output = seen.uses[layer].outputs[-1]
        if (axis := _image_axis(output, images, doubled, layer)) is not None:
            is_linear = isinstance(layer, nn.Linear)
            positions = output.numel() // (images * output[-1 if is_linear else 1])
            rows = positions if is_linear else output[0] // images
            taps.append(Tap(names[layer], layer, positions, rows, images_first=axis == 0))
    return taps


def _image_axis(output: torch.Size, images: int, doubled: Probe | None, layer: nn.Module) -> int | None:
    """The axis that grows with the batch. A layer that works on a table, such as one of positions, has none."""
    if doubled is None or not doubled.uses[layer].outputs:
        return 0 if output[0] % images == 0 else None
    sides = zip(output, doubled.uses[layer].outputs[-1], strict=True)
    return next((axis for axis, (side, larger) in enumerate(sides) if larger == 2 * side), None)
