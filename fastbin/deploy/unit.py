"""The inference engine's BatchNorm, which runs in the epilogue of its unit's convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.deploy.frozen import WideBuffers
from fastbin.deploy.layers import Epilogue, PackedLayer, Product
from fastbin.fusion.blocks import OWN_INPUT, ResidualBlock
from fastbin.fusion.unit import Flow, FoldedNorm, fusable_activation, quantizer_to_feed
from fastbin.layers import QuantConv2d, RPReLU
from fastbin.models.nets.plain_unit import PlainUnit
from fastbin.ops.conv import Convolved
from fastbin.ops.norm import Activation, Stem, normalize


class PackedNorm(WideBuffers, FoldedNorm):
    statistics: Tensor
    shifted_bias: Tensor | None
    """The bias plus the shift of the RPReLU that follows."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (part.to(self.statistics.dtype) for part in (self.weight, self.bias))
        return F.batch_norm(x, self.running_mean, self.running_var, weight, bias, eps=self.eps)

    def convolve(self, flow: Flow, conv: QuantConv2d, for_shortcut: bool) -> Convolved:
        assert flow.value.is_floating_point() or not for_shortcut
        packed = isinstance(conv, PackedLayer) and conv.multiplies_integers
        if not (packed and conv.may_wait and conv.output_scale is None):
            return conv.convolve(flow.value, flow.encoded)
        return Convolved(conv.product(flow.value, flow.encoded), None, flow.value)  # type: ignore[arg-type, operator]

    def finish(
        self,
        convolved: Convolved,
        activation: nn.Module | None,
        shortcut: Tensor | None,
        gate: Tensor | None,
        consumer: nn.Module | None,
        stem: Stem | None,
    ) -> Flow:
        x: Tensor | Product = convolved.output
        fused = fusable_activation(activation)
        quantizer = None if fused is None else quantizer_to_feed(consumer)
        encoding = None if quantizer is None else quantizer.encoding(convolved.input)
        bias: Tensor = self.bias
        if fused is not None and isinstance(activation, RPReLU):
            bias = bias + activation.shift if self.shifted_bias is None else self.shifted_bias
        inner = Activation() if fused is None else fused
        if isinstance(x, Product):
            with_values = encoding is None or not _codes_suffice(consumer)
            out, encoded = x.run(
                Epilogue(self.statistics, self.weight, bias, shortcut, gate, inner, encoding, with_values)
            )
        else:
            out, encoded = normalize(
                x, self.statistics, self.weight, bias, from_batch=False, activation=inner,
                shortcut=shortcut, gate=gate, encoding=encoding, stem=stem,
            )  # fmt: skip
        return Flow(activation(out) if fused is None and activation is not None else out, encoded)


def _codes_suffice(consumer: nn.Module | None) -> bool:
    return isinstance(consumer, PackedLayer) and not (consumer.needs_values or consumer.taps)


def _fold(norm: Any, activation: nn.Module | None) -> None:
    norm.__class__ = PackedNorm
    statistics = torch.stack([norm.running_mean, (norm.running_var + norm.eps).rsqrt()])
    shifted = (norm.bias + activation.shift).detach() if isinstance(activation, RPReLU) else None
    norm.register_buffer("statistics", statistics, persistent=False)
    norm.register_buffer("shifted_bias", shifted, persistent=False)


def fold_units(model: nn.Module) -> None:
    """Freeze every plain BatchNorm, and tell each layer what its block reads around it."""
    block: Any
    for block in model.modules():
        for name, child in block.named_children():
            if type(child) is nn.BatchNorm2d and child.affine and child.running_mean is not None:
                _fold(child, getattr(block, name.replace("bn", "act"), None))
        if isinstance(block, ResidualBlock):
            for number, skip in enumerate(block.skips[1:], start=2):
                _mark(getattr(block, f"conv{number}"), needs_values=skip == OWN_INPUT)
        elif isinstance(block, PlainUnit):
            _mark(block.conv, needs_values=block.gate is not None, may_wait=block.pool is None)


def _mark(conv: nn.Module, needs_values: bool, may_wait: bool = True) -> None:
    if isinstance(conv, PackedLayer):
        conv.needs_values, conv.may_wait = needs_values, may_wait
