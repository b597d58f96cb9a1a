"""Sign and round-clip quantization with their straight-through backward."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.errors import FastbinError
from fastbin.ops import host, rules
from fastbin.ops.backend import dual_op, refuse_second_derivative, uses_kernels, widened
from fastbin.ops.bits import apply_mask, pack_mask
from fastbin.ops.rules import KEEPS_INPUT, LEARNED_COLUMN


class Encoding(NamedTuple):
    """How to quantize a tensor, and whether to measure its range on the way."""

    grid: Tensor
    rule: str
    observe: bool = False

    @property
    def needs_mask(self) -> bool:
        return torch.is_grad_enabled() and self.rule not in KEEPS_INPUT


class Encoded(NamedTuple):
    """The codes of an [N, C, H, W] tensor. They carry no gradient: the tensor itself still does."""

    encoding: Encoding
    codes: Tensor
    """int8, channels-last."""
    passes: Tensor
    """Packed bits: where the gradient passes. Empty if backward does not need them."""
    scale: Tensor
    """The grid's scale, or NaN if the tensor held one."""
    observed: Tensor
    """Parts of the tensor's range, for `update_range`. Empty unless asked for."""


@dual_op("quantize")
def range_parts(x: Tensor) -> Tensor:
    """The range of x, [N, C, H, W], widened to hold 0, as [3, parts].

    The rows are each part's lowest value, highest value and share of the mean magnitude. Kernels give many parts.
    """
    if x.numel() == 0:
        return widened(x.new_zeros(3, 0))
    if x.stride(1) == 1:
        x = x.permute(0, 2, 3, 1)  # in memory order the reductions copy nothing
    low, high = widened(x.amin()), widened(x.amax())  # faster than aminmax on a CPU
    return torch.stack([low.clamp_(max=0), high.clamp_(min=0), x.abs().mean(dtype=low.dtype)]).view(3, 1)


def measure_range(x: Tensor) -> Tensor:
    """The parts of the range of any tensor, as `update_range` takes them."""
    return range_parts(uses_kernels(x), x.detach() if x.dim() == 4 else as_images(x.detach()))


def _holds_nan(x: Tensor) -> Tensor | bool:
    if x.numel() == 0:
        return False
    largest = x.amax(tuple(range(x.dim())))  # ONNX export needs the dimensions named
    return math.isnan(largest.item()) if host.is_readable(x) else largest.isnan()


@dual_op("quantize")
def encode(
    x: Tensor, grid: Tensor, rule: str, mask: bool, observe: bool, values: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The fields of `Encoded`; with `values`, dequantized values in place of the codes."""
    columns = rules.columns(grid)
    codes, passes = rules.quantize(x, columns, rule, mask)
    bits = x.new_empty(0) if passes is None else pack_mask(passes)
    observed = range_parts(False, x) if observe else x.new_empty(0)
    holds_nan = _holds_nan(observed if observe else x)
    if values:
        out = rules.dequantize_(codes, columns).to(x.dtype)
        return host.choose(holds_nan, lambda: x.where(x.isnan(), out), out), bits, x.new_empty(0), observed
    scale = grid[0, :1].clone()
    scale = host.choose(holds_nan, lambda: scale * torch.nan, scale)
    return codes.to(torch.int8, memory_format=torch.channels_last), bits, scale, observed


@dual_op("quantize")
def encode_backward(upstream: Tensor, kept: Tensor, grid: Tensor, rule: str, learns: bool) -> tuple[Tensor, Tensor]:
    """The gradient of the input, and per channel that of a learned scale or shift.

    `kept` is the input or its mask bits, as the rule demands.
    """
    if not kept.is_floating_point():
        return apply_mask(upstream, kept), grid.new_empty(0)
    gradient, shares = rules.gradients_from_input(widened(upstream), widened(kept), rules.columns(grid), rule)
    return gradient.to(upstream.dtype), shares.sum((0, 2, 3)) if learns else grid.new_empty(0)


def grid_gradient(learned: Tensor, grid: Tensor, rule: str) -> Tensor:
    """Put per-channel sums in the column of the grid that the rule learns."""
    index = LEARNED_COLUMN[rule]
    return F.pad(learned.view(grid.shape[0], -1).sum(1, keepdim=True), (index, grid.shape[1] - 1 - index))


def as_images(x: Tensor) -> Tensor:
    """Show features in the last dimension as [rows, features, 1, 1]."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1, 1, 1)


def encode_tensor(x: Tensor, encoding: Encoding) -> Encoded:
    """The codes of x, [N, C, H, W]."""
    grid, rule, observing = encoding
    rules.checked_rule(rule)
    outputs = encode(uses_kernels(x), x.detach(), grid.detach(), rule, encoding.needs_mask, observing, False)
    return Encoded(encoding, *outputs)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor, rule: str, mask: bool, observing: bool) -> tuple[Tensor, Tensor]:
        ctx.kernels, ctx.rule = uses_kernels(x), rule
        values, passes, _, observed = encode(ctx.kernels, x, grid, rule, mask, observing, True)
        ctx.save_for_backward(passes if mask else x, grid)
        ctx.mark_non_differentiable(observed)
        return values, observed

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        refuse_second_derivative()
        kept, grid = ctx.saved_tensors
        learns = ctx.needs_input_grad[1] and ctx.rule in LEARNED_COLUMN
        gradient, learned = encode_backward(ctx.kernels, upstream, kept, grid, ctx.rule, learns)
        return gradient, grid_gradient(learned, grid, ctx.rule) if learns else None, None, None, None


def fake_quantize_observing(x: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """`fake_quantize`, and the parts of the range if the encoding asks for them."""
    grid, rule, observing = encoding
    rules.checked_rule(rule)
    images = x if x.dim() == 4 else as_images(x)
    if grid.shape[0] not in (1, images.shape[1]):
        raise FastbinError(f"The grid has {grid.shape[0]} rows, but the tensor has {images.shape[1]} channels.")
    values, observed = _FakeQuantize.apply(images, widened(grid).contiguous(), rule, encoding.needs_mask, observing)
    return values if x.dim() == 4 else values.view(x.shape), observed


def fake_quantize(x: Tensor, grid: Tensor, rule: str) -> Tensor:
    """Quantize and dequantize x, with the rule's straight-through gradient.

    The rows of a per-channel grid follow dimension 1 of a 4-D tensor and the last dimension of any other.
    """
    return fake_quantize_observing(x, Encoding(grid, rule))[0]
