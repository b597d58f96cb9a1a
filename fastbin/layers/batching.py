"""Quantizing many layers' weights at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from fastbin.layers.base import QuantLayer, quantized_layers
from fastbin.ops import host
from fastbin.ops.backend import uses_triton
from fastbin.ops.weights import QuantizedWeight, quantize_weight
from fastbin.quantizers import FilterQuantizer
from fastbin.quantizers.weights import filter_rows, shaped_like

_LARGEST_STACKED_BY_REFERENCE = 2**16  # the references make many passes, which must stay in the cache


class _WeightGroup:
    """Layers whose filters stack into one matrix. They are quantized when the first of them is needed."""

    def __init__(self) -> None:
        self.layers: list[QuantLayer] = []
        self.results: dict[tuple[torch.dtype, bool], list[QuantizedWeight]] = {}

    def clear(self) -> None:
        self.results = {}

    def weight_of(self, layer: QuantLayer, dtype: torch.dtype) -> QuantizedWeight:
        key = dtype, torch.is_grad_enabled()
        if key not in self.results:
            self.results[key] = self._quantize(dtype)
        return next(weight for member, weight in zip(self.layers, self.results[key], strict=True) if member is layer)

    def _quantize(self, dtype: torch.dtype) -> list[QuantizedWeight]:
        if len(self.layers) == 1:
            return [self.layers[0].quantize_alone(dtype)]
        quantizers: list[Any] = [layer.weight_quantizer for layer in self.layers]
        latents = [layer.latent_weight() for layer in self.layers]
        sizes = [latent.shape[0] for latent in latents]
        settings = [quantizer.settings() for quantizer in quantizers]
        may_compare = not uses_triton(latents[0]) and host.is_readable(settings[0])
        if may_compare and all(torch.equal(settings[0], other) for other in settings):
            shared = settings[0]
        else:
            shared = torch.cat([own.expand(size, -1) for own, size in zip(settings, sizes, strict=True)])
        filters = torch.cat([filter_rows(latent) for latent in latents])
        stacked = quantize_weight(filters, shared, quantizers[0].how, dtype)
        parts = zip(stacked.value.split(sizes), stacked.codes.split(sizes), stacked.scale.split(sizes), strict=True)
        return [shaped_like(QuantizedWeight(*part), latent) for part, latent in zip(parts, latents, strict=True)]


def _holds_its_weight(layer: QuantLayer) -> bool:
    """Pruning, weight norm and the like make or change the weight when the layer is called, and no sooner."""
    return layer.weight_quantizer is not None and "weight" in layer._parameters and not layer._forward_pre_hooks


def _group_key(name: str, layer: QuantLayer) -> object:
    quantizer, weight = layer.weight_quantizer, layer.weight
    repays_copy = uses_triton(weight) or weight.numel() <= _LARGEST_STACKED_BY_REFERENCE
    if isinstance(quantizer, FilterQuantizer) and quantizer.batchable and repays_copy and layer.fit is None:
        return *quantizer.how, weight.shape[1:].numel(), weight.dtype, weight.device, weight.requires_grad
    return name


@contextmanager
def batched_weights(model: nn.Module) -> Iterator[None]:
    """Quantize each weight once for all forward passes inside, with one launch for each filter length.

    The weights must not change inside, and the passes must share one backward. Gradient checkpointing
    repeats a pass after this has ended, so do not combine the two.
    """
    layers = {name: layer for name, layer in quantized_layers(model).items() if _holds_its_weight(layer)}
    previous = [layer.weight_source for layer in layers.values()]
    groups: dict[object, _WeightGroup] = {}
    for name, layer in layers.items():
        group = groups.setdefault(_group_key(name, layer), _WeightGroup())
        group.layers.append(layer)
        layer.weight_source = group
    try:
        yield
    finally:
        for layer, source in zip(layers.values(), previous, strict=True):
            layer.weight_source = source
