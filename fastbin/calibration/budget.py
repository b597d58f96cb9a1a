"""How much each layer's weights matter at each bit width, and the widths that make the most of a size."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastbin.calibration.methods import measuring
from fastbin.calibration.passes import intercepted
from fastbin.calibration.progress import progress
from fastbin.calibration.rounding import Levels, plain_scale
from fastbin.calibration.samples import Samples, read_batches
from fastbin.errors import FastbinError
from fastbin.layers import QuantLayer, quantized_layers
from fastbin.models.conversion.convert import check_trainable
from fastbin.models.examples import tensors_in
from fastbin.models.precision import full_precision
from fastbin.ops.conv import Convolved

WIDTHS = range(2, 9)
_SAMPLES = 96


class Sensitivity(NamedTuple):
    """Of one layer."""

    weights: int
    errors: dict[int, float]
    """By bit width: the squared error that rounding these weights alone adds to the output, over its variance."""

    def size(self, bits: int) -> int:
        """In bytes, when packed."""
        return -(-self.weights * bits // 8)


def sensitivity(model: nn.Module, batches: Iterable[Any]) -> dict[str, Sensitivity]:
    """For each layer whose weights have a width to set, by name. The model does not change.

    The errors are first-order estimates for plain rounding, from one backward pass of the float model on about a
    hundred samples. `batches` are as for `calibrate`.
    """
    check_trainable(model)
    layers = {
        name: layer
        for name, layer in quantized_layers(model).items()
        if layer.weight_quantizer is not None and layer.weight_quantizer.adjustable
    }
    if not layers:
        raise FastbinError("The model's weights have no bit width to choose. Convert it with a scheme such as w8a8.")
    with measuring(model), full_precision(model):
        samples = Samples(model)
        for batch in read_batches(model, batches):
            samples.add(batch)
        weights = {layer: layer.latent_weight().detach().clone().requires_grad_() for layer in layers.values()}
        importances = _importances(model, samples, weights)
        return {name: _of_layer(weights[layer].float(), importances[layer]) for name, layer in layers.items()}


def _importances(model: nn.Module, samples: Samples, weights: dict[QuantLayer, Tensor]) -> dict[QuantLayer, Tensor]:
    """Each weight's squared effect on all outputs, which is the mean square of its gradient for random directions."""
    sums = {layer: torch.zeros_like(weight, dtype=torch.float32) for layer, weight in weights.items()}
    generator, variance = torch.Generator().manual_seed(0), 0.0

    def product(layer: QuantLayer, x: Tensor) -> Convolved:
        return Convolved(layer.float_product(x, weights[layer]), None, x)

    chunks = samples.chunks()
    for chunk in progress(list(islice(chunks, max(_SAMPLES // chunks[0].size, 1))), "Measuring sensitivity", "batch"):
        with torch.enable_grad(), intercepted(weights, product):
            outputs = [each for each in tensors_in(chunk.arguments().call(model)) if each.requires_grad]
        if not outputs:
            raise FastbinError("The model's outputs have no gradient, so its layers' sensitivity cannot be measured.")
        directions = [torch.randn(each.shape, generator=generator, device="cpu").to(each) for each in outputs]
        gradients = torch.autograd.grad(outputs, list(weights.values()), directions, materialize_grads=True)
        for total, gradient in zip(sums.values(), gradients, strict=True):
            total += gradient.float().square()
        variance += sum((each - each.mean()).float().square().sum().item() for each in outputs)
    return {layer: total / (variance or 1) for layer, total in sums.items()}


def _of_layer(weight: Tensor, importance: Tensor) -> Sensitivity:
    filters, importance, errors = weight.flatten(1)[None], importance.flatten(1)[None], {}
    for bits in WIDTHS:
        levels = Levels(bits)
        scale = plain_scale(filters, importance.sum(1), levels)[:, :, None]
        errors[bits] = levels.nearest(filters / scale).mul_(scale).sub_(filters).square_().mul_(importance).sum().item()
    return Sensitivity(weight.numel(), errors)


def allocate_bits(layers: Mapping[str, Sensitivity], size: float) -> dict[str, int]:
    """A weight width for each layer, so that their packed codes take at most `size` bytes and the errors add up least.

    Each further bit goes to the layer where it removes the most error for a byte.
    """
    bits = dict.fromkeys(layers, WIDTHS[0])
    left = size - sum(layer.size(WIDTHS[0]) for layer in layers.values())
    if not left >= 0:
        raise FastbinError(f"Even at {WIDTHS[0]} bits these weights take {size - left:,.0f} bytes, not {size:,.0f}.")

    def cost(name: str) -> int:
        return layers[name].size(bits[name] + 1) - layers[name].size(bits[name])

    def worth(name: str) -> float:
        return (layers[name].errors[bits[name]] - layers[name].errors[bits[name] + 1]) / max(cost(name), 1)

    while choices := [name for name in layers if bits[name] < WIDTHS[-1] and cost(name) <= left]:
        best = max(choices, key=worth)
        left -= cost(best)
        bits[best] += 1
    return bits
