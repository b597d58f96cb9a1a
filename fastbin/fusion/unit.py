"""The fused unit: convolution, BatchNorm, shortcut, activation and the next layer's codes.

It works on ordinary modules and gives their results. Wherever one of them has a hook, or is of a kind
that the kernels do not know, that module is simply called.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from fastbin.layers.activation import RPReLU
from fastbin.layers.fusing import is_fusing, may_bypass
from fastbin.layers.modules import QuantConv2d
from fastbin.ops.backend import uses_kernels, widened
from fastbin.ops.conv import Convolved
from fastbin.ops.norm import Activation, Stem, batch_statistics, check_unit, normalize
from fastbin.ops.quantize import Encoded
from fastbin.quantizers import InputQuantizer

_CURVES: dict[type, str] = {nn.SiLU: "silu", nn.Hardswish: "hardswish"}


class Flow(NamedTuple):
    """A tensor, and its codes if they were made for the layer that comes next."""

    value: Tensor
    encoded: Encoded | None = None


class FoldedNorm(nn.BatchNorm2d):
    """The inference engine's BatchNorm. It may put off its convolution, to run the whole unit at once."""

    def convolve(self, flow: Flow, conv: QuantConv2d, for_shortcut: bool) -> Convolved:
        raise NotImplementedError

    def finish(
        self, convolved: Convolved, activation: nn.Module | None, shortcut: Tensor | None,
        gate: Tensor | None, consumer: nn.Module | None, stem: Stem | None,
    ) -> Flow:  # fmt: skip
        raise NotImplementedError


class NormAct(BatchNormAct2d):
    """timm's BatchNorm with its activation built in. Where the kernels run, the two take one pass."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 4 and x.numel() > x.shape[1] and self.suits_kernels:
            return _normalized(Convolved(x, None, x), self, self.act).value
        return super().forward(x)

    @property
    def suits_kernels(self) -> bool:
        return _is_plain(self) and is_idle(self.drop) and repays_fusing(self.weight)


def is_idle(module: nn.Module | None) -> bool:
    return module is None or (type(module) is nn.Identity and may_bypass(module))


def repays_fusing(tensor: Tensor) -> bool:
    """Beyond ResNets, whose saved bytes they cut, the references are no gain over PyTorch's own modules."""
    return is_fusing() and uses_kernels(tensor)


def is_fusable_conv(conv: nn.Module | None) -> bool:
    return isinstance(conv, QuantConv2d) and conv.padding_mode == "zeros" and may_bypass(conv)


def _is_plain(norm: nn.BatchNorm2d) -> bool:
    return norm.affine and norm.running_mean is not None and norm.momentum is not None


def is_fusable_norm(norm: nn.Module) -> bool:
    if type(norm) is nn.BatchNorm2d:
        return _is_plain(norm) and may_bypass(norm)
    return (isinstance(norm, FoldedNorm) or (type(norm) is NormAct and norm.suits_kernels)) and may_bypass(norm)


def fusable_activation(module: nn.Module | None) -> Activation | None:
    if module is None or is_idle(module):
        return Activation()
    if not may_bypass(module):
        return None
    if type(module) in _CURVES:
        return Activation(curve=_CURVES[type(module)])
    if type(module) is nn.ReLU:
        return Activation(0.0, math.inf)
    if type(module) is nn.Hardtanh or type(module) is nn.ReLU6:
        return Activation(float(module.min_val), float(module.max_val))
    return Activation(slope=module.slope, offset=module.offset) if type(module) is RPReLU else None


def quantizer_to_feed(consumer: nn.Module | None) -> InputQuantizer | None:
    if not (isinstance(consumer, QuantConv2d) and is_fusable_conv(consumer)):
        return None
    quantizer = consumer.input_quantizer
    if quantizer is None or quantizer.needs_input or not (consumer.quantizes_input and consumer.quantizes_weight):
        return None
    return quantizer


def convolve(flow: Flow, conv: nn.Module, norm: nn.Module, for_shortcut: bool = False) -> Convolved:
    """The first half of a unit. With `for_shortcut`, take the shortcut from the result's `input`."""
    if isinstance(conv, QuantConv2d) and is_fusable_conv(conv):
        if isinstance(norm, FoldedNorm) and may_bypass(norm):
            return norm.convolve(flow, conv, for_shortcut)
        return conv.convolve(flow.value, flow.encoded, norm.training and is_fusable_norm(norm), for_shortcut)
    return Convolved(conv(flow.value), None, flow.value)


def finish(
    convolved: Convolved,
    norm: nn.Module,
    activation: nn.Module | None = None,
    *,
    between: Sequence[nn.Module] = (),
    shortcut: Tensor | None = None,
    gate: Tensor | None = None,
    consumer: nn.Module | None = None,
    stem: Stem | None = None,
) -> Flow:
    """The second half: activation(between(norm(x)) + gate * shortcut), with codes for the layer `consumer`."""
    if isinstance(norm, FoldedNorm) and may_bypass(norm) and not between:
        return norm.finish(convolved, activation, shortcut, gate, consumer, stem)
    x = convolved.output
    activates = type(norm) is NormAct and not is_idle(norm.act)
    comes_between = between or (activates and (shortcut is not None or activation is not None))
    if comes_between or not is_fusable_norm(norm) or x.numel() <= x.shape[1]:
        x = finish(convolved, norm).value if comes_between else norm(x)
        for module in between:
            x = module(x)
        if shortcut is not None:
            x = (x + (shortcut if gate is None else shortcut * gate[:, None, None])).to(x.dtype)
        return Flow(x if activation is None else activation(x))
    assert isinstance(norm, nn.BatchNorm2d)
    last = norm.get_submodule("act") if activates else activation
    return _normalized(convolved, norm, last, shortcut, gate, consumer, stem)


def _normalized(
    convolved: Convolved, norm: nn.BatchNorm2d, activation: nn.Module | None, shortcut: Tensor | None = None,
    gate: Tensor | None = None, consumer: nn.Module | None = None, stem: Stem | None = None,
) -> Flow:  # fmt: skip
    x = convolved.output
    check_unit(x.shape, norm.num_features, shortcut)  # before the running statistics are touched
    fused = fusable_activation(activation)
    quantizer = None if fused is None else quantizer_to_feed(consumer)
    sample = x if stem is None else x[:, :, ::2, ::2]
    out, encoded = normalize(
        x,
        _statistics(convolved, norm),
        norm.weight,
        norm.bias + activation.shift if fused is not None and isinstance(activation, RPReLU) else norm.bias,
        from_batch=norm.training,
        activation=Activation() if fused is None else fused,
        shortcut=shortcut,
        gate=gate,
        encoding=None if quantizer is None else quantizer.encoding(sample),
        stem=stem,
    )
    if quantizer is not None and encoded is not None and encoded.encoding.observe:
        quantizer.record(encoded.encoding, encoded.observed)
    return Flow(activation(out) if fused is None and activation is not None else out, encoded)


def _statistics(convolved: Convolved, norm: nn.BatchNorm2d) -> Tensor:
    assert norm.running_mean is not None and norm.running_var is not None and norm.momentum is not None  # noqa: PT018
    if not norm.training:
        return torch.stack([widened(norm.running_mean), (widened(norm.running_var) + norm.eps).rsqrt()])
    x = convolved.output.detach()
    running = (norm.running_mean, norm.running_var, norm.num_batches_tracked)
    mean, variance, batches = running if norm.track_running_stats else (None, None, None)
    return batch_statistics(uses_kernels(x), x, convolved.moments, mean, variance, batches, norm.momentum, norm.eps)
