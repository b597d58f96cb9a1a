"""The two views of an activation that CMIM's heads see: its mean after quantization, and before."""

from typing import Any

import torch
from torch import Tensor

from fastbin.ops import rules
from fastbin.ops.backend import dual_op, refuse_second_derivative, uses_kernels, widened
from fastbin.ops.quantize import grid_gradient
from fastbin.ops.rules import KEEPS_INPUT, LEARNED_COLUMN, SCALE, ZERO


def pooled_views(x: Tensor, grid: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """The means of `fake_quantize(x, grid, rule)` and of x over height and width, in float32 or wider.

    The kernels read x once each way, and write nothing of its size but its gradient.
    """
    return _PooledViews.apply(x, widened(grid).contiguous(), rules.checked_rule(rule))


@dual_op("critic_views")
def pool_views(x: Tensor, grid: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """`pooled_views` without autograd: two `[N, C]` means of x, `[N, C, H, W]`."""
    codes, _ = rules.quantize(x, rules.columns(grid), rule, with_passes=False)
    dtype = torch.promote_types(x.dtype, torch.float32)
    return grid[:, SCALE] * (codes.mean((2, 3), dtype=dtype) - grid[:, ZERO]), x.mean((2, 3), dtype=dtype)


@dual_op("critic_views")
def pool_views_backward(
    by_quantized: Tensor, by_real: Tensor, x: Tensor, grid: Tensor, rule: str, masked: bool, learns: bool
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and per channel that of a learned scale or shift.

    `masked` rules pass a gradient whole or not at all.
    """
    upstream, direct = (each[:, :, None, None] / x.shape[2:].numel() for each in (by_quantized, by_real))
    learned = grid.new_empty(0)
    if masked:
        _, passes = rules.quantize(x, rules.columns(grid), rule, with_passes=True)
        assert passes is not None
        gradient = passes * upstream
    else:
        gradient, shares = rules.gradients_from_input(upstream.expand_as(x), widened(x), rules.columns(grid), rule)
        learned = shares.sum((0, 2, 3)) if learns else learned
    return torch.empty_like(x).copy_(gradient.add_(direct)), learned


class _PooledViews(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, grid: Tensor, rule: str) -> tuple[Tensor, Tensor]:
        ctx.kernels, ctx.rule = uses_kernels(x), rule
        ctx.save_for_backward(x, grid)
        return pool_views(ctx.kernels, x, grid, rule)

    @staticmethod
    def backward(ctx: Any, by_quantized: Tensor, by_real: Tensor) -> tuple[Tensor, Tensor | None, None]:  # type: ignore[override]
        refuse_second_derivative()
        x, grid = ctx.saved_tensors
        learns = ctx.needs_input_grad[1] and ctx.rule in LEARNED_COLUMN
        gradient, learned = pool_views_backward(
            ctx.kernels, by_quantized, by_real, x, grid, ctx.rule, ctx.rule not in KEEPS_INPUT, learns
        )
        return gradient, grid_gradient(learned, grid, ctx.rule) if learns else None, None
