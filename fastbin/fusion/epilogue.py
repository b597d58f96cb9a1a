"""The one place where a unit's modules become an `Epilogue`, for training and for the engines."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastbin.fusion.parts import (
    ActivatingNorm,
    EngineLayer,
    FoldedNorm,
    fusable_activation,
    quantizer_to_feed,
)
from fastbin.fusion.unit import Flow
from fastbin.layers.activation import RPReLU
from fastbin.layers.tracing import TracedWhole
from fastbin.ops.backend import uses_kernels, widened
from fastbin.ops.epilogue import Epilogue
from fastbin.ops.norm import Activation, Stem, batch_statistics, check_unit
from fastbin.quantizers import InputQuantizer


class Tail(NamedTuple):
    """The modules and tensors of a unit that its epilogue stands in for."""

    norm: nn.BatchNorm2d
    activation: nn.Module | None = None
    shortcut: Tensor | None = None
    gate: Tensor | None = None
    consumer: nn.Module | None = None
    """The layer that reads the result, and whose codes to make."""


def _epilogue(tail: Tail, statistics: Tensor, like: Tensor) -> tuple[Epilogue, InputQuantizer | None, nn.Module | None]:
    """The epilogue, the quantizer that it encodes for, and the activation if that is left to be called."""
    norm, activation, shortcut, gate, consumer = tail
    fused = fusable_activation(activation)
    if fused is None:
        return Epilogue(statistics, norm.weight, norm.bias, Activation(), shortcut, gate), None, activation
    bias: Tensor = norm.bias
    if isinstance(activation, RPReLU):
        folded = norm.shifted_bias if isinstance(norm, FoldedNorm) and not bias.is_cpu else None
        bias = bias + activation.shift if folded is None else folded
    quantizer = quantizer_to_feed(consumer)
    encoding = None if quantizer is None else quantizer.encoding(like)
    return Epilogue(statistics, norm.weight, bias, fused, shortcut, gate, encoding), quantizer, None


def uses_batch(norm: nn.Module) -> bool:
    return norm.training and not isinstance(norm, FoldedNorm)


def running_statistics(norm: nn.BatchNorm2d) -> Tensor:
    """[2, channels]: the running mean and the inverse of the running deviation."""
    if isinstance(norm, FoldedNorm) and not norm.statistics.is_cpu:  # there it saves launches
        return norm.statistics
    assert norm.running_mean is not None and norm.running_var is not None  # noqa: PT018
    return torch.stack([widened(norm.running_mean), (widened(norm.running_var) + norm.eps).rsqrt()])


def _batch_statistics(norm: nn.BatchNorm2d, x: Tensor, moments: Tensor | None) -> Tensor:
    assert norm.momentum is not None
    running = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    mean, variance, batches = running if norm.track_running_stats else (None, None, None)
    return batch_statistics(uses_kernels(x), x.detach(), moments, mean, variance, batches, norm.momentum, norm.eps)


def after_convolution(tail: Tail, x: Tensor, moments: Tensor | None = None, stem: Stem | None = None) -> Flow:
    """Run the tail in one pass over a convolution's output x. `moments` are parts of x's batch statistics."""
    norm = tail.norm
    check_unit(x.shape, norm.num_features, tail.shortcut)  # before the running statistics are touched
    from_batch = uses_batch(norm)
    statistics = _batch_statistics(norm, x, moments) if from_batch else running_statistics(norm)
    epilogue, quantizer, left = _epilogue(tail, statistics, x if stem is None else x[:, :, ::2, ::2])
    out, encoded = epilogue.apply(x, from_batch, stem)
    if quantizer is not None and encoded is not None and encoded.encoding.observe:
        quantizer.record(encoded.encoding, encoded.observed, encoded.codes.numel())
    return Flow(out if left is None else left(out), encoded)


def within_convolution(tail: Tail, layer: EngineLayer, flow: Flow, with_values: bool) -> Flow:
    """Run an engine's layer and the tail in one pass. Unless `with_values`, the result may be codes alone."""
    epilogue, _, left = _epilogue(tail, running_statistics(tail.norm), flow.like)
    flow = layer.run_unit(flow, epilogue, with_values or epilogue.encoding is None)
    return flow if left is None else Flow(left(flow.value))


class NormAct(TracedWhole, ActivatingNorm):
    """Where the kernels run, the norm and its activation take one pass, outside a unit too."""

    def forward(self, x: Tensor) -> Tensor:
        if self.suits_kernels and x.dim() == 4 and x.numel() > x.shape[1]:
            return after_convolution(Tail(self, self.act), x).value
        return super().forward(x)
