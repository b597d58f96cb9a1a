"""Where CMIM reads a network: the inputs of its binary layers, or of its classifier."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.models import full_precision
from fastbin.models.conversion.probe import probe
from fastbin.ops.critic_views import pooled_views
from fastbin.ops.quantize import fake_quantize


@dataclass(frozen=True)
class Tap:
    """A layer whose input is binarised."""

    name: str
    layer: QuantLayer
    positions: int
    """Pixels or tokens in the layer's output for one image."""

    @property
    def channels(self) -> int:
        return self.layer.weight.shape[1] * getattr(self.layer, "groups", 1)

    def whole_views(self, x: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """The layer's input after and before the sign, each flattened to a row per image."""
        real, grid, rule = self._before_sign(x)
        binary = fake_quantize(real, grid, rule)
        return binary.movedim(1, -1).reshape(images, -1), real.movedim(1, -1).reshape(images, -1)

    def pooled_views(self, x: Tensor, images: int) -> tuple[Tensor, Tensor]:
        """The means of both over an image's pixels or tokens, each `(images, channels)`."""
        real, grid, rule = self._before_sign(x)
        if len(real) != images:  # a row per token or window
            real = real.movedim(1, -1).reshape(images, -1, 1, self.channels).movedim(-1, 1)
        return pooled_views(real, grid, rule)

    def _before_sign(self, x: Tensor) -> tuple[Tensor, Tensor, str]:
        quantizer = self.layer.input_quantizer
        assert quantizer is not None
        # Calling the quantizer would move its running range a second time.
        return quantizer.prepare(x), quantizer.grid(), quantizer.rule


def find_taps(model: nn.Module, example: Tensor, patterns: Sequence[str] | None = None) -> list[Tap]:
    """The binary layers that match a pattern, or else the last of each stage, in the order they run."""
    taps = _binary_layers(model, example)
    if not taps:
        raise FastbinError(
            "CMIM needs binary activations, and this model has none. "
            "Choose a binary --scheme such as irnet, or --cmim-weight 0."
        )
    if patterns:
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
    """The feature vectors that the model's classifier is given, one entry for each forward pass."""
    seen: list[Tensor] = []
    with _classifier(model).register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten(1))):
        yield seen


def feature_count(model: nn.Module, example: Tensor) -> int:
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


def _binary_layers(model: nn.Module, example: Tensor) -> list[Tap]:
    with full_precision(model):
        seen = probe(model, example)
    if seen is None:
        return []
    names: dict[nn.Module, str] = {layer: name for name, layer in quantized_layers(model).items()}
    taps = []
    for layer in reversed(dict.fromkeys(reversed(seen.order))):  # a shared layer counts at its last call
        if not isinstance(layer, QuantLayer) or layer.input_quantizer is None:
            continue
        output = seen.uses[layer].outputs[-1]
        # A layer that works on a table, such as one of positions, has no rows for the images.
        if layer.input_quantizer.bits == 1 and output[0] % len(example) == 0:
            taps.append(Tap(names[layer], layer, output.numel() // (len(example) * len(layer.weight))))
    return taps
