"""The contrastive critic: each anchor against its positive and a shared set of negatives."""

from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.errors import FastbinError, unknown_choice
from fastbin.ops.backend import compute_dtype, dual_op, refuse_second_derivative, uses_kernels, uses_triton, widened

CriticForm = Literal["nce", "softmax"]
MAX_KERNEL_FEATURES = 512


def contrastive_loss(
    anchors: Tensor,
    positives: Tensor,
    keys: Tensor,
    *,
    temperature: float,
    form: CriticForm = "softmax",
    ids: tuple[Tensor, Tensor] | None = None,
    rows: Tensor | None = None,
    log_partition: float = 0.0,
) -> Tensor:
    """One loss per anchor, `(..., B)`, in float32 or wider. The kernels make no B x N tensor.

    With u = <anchor, key> / temperature, u+ for the positive and u- for an anchor's n negatives:

    - "softmax" (InfoNCE): log(exp(u+) + sum exp(u-)) - u+
    - "nce": softplus(c - u+) + sum softplus(u- - c), where c = log_partition + log(n)

    Args:
        anchors: `(..., B, D)`. Leading dimensions are independent problems, solved in one launch.
        positives: `(..., B, D)`, the match of each anchor.
        keys: `(..., M, D)`, the negatives. Keys that need no gradient are not kept for the backward
            pass, so a bank or queue may be overwritten as soon as this returns.
        ids: `(B,)` for the anchors and `(M,)` for the keys, integers that fit 32 bits. A key is left
            out for the anchors that share its id: pass classes, or sample numbers.
        rows: `(N,)`, the keys to use, if not all.
        log_partition: log of the mean of exp(u) over unrelated pairs.

    Nothing is normalised here. Products with the keys run in the autocast dtype.
    """
    _check(anchors, positives, keys, temperature, form, ids)
    anchor_ids, key_ids = ids or (None, None)
    if rows is not None and key_ids is not None:
        key_ids = key_ids[rows]
    if rows is not None and keys.requires_grad:
        keys, rows = keys.index_select(-2, rows), None
    kernels = uses_kernels(anchors)
    if uses_triton(anchors) and anchors.shape[-1] > MAX_KERNEL_FEATURES:
        raise FastbinError(
            f"The critic's kernels take up to {MAX_KERNEL_FEATURES} features, not {anchors.shape[-1]}. "
            "Use a narrower embedding, or backend torch."
        )
    groups = anchors.shape[:-2].numel()
    grouped = [tensor.reshape(groups, *tensor.shape[-2:]) for tensor in (anchors, positives, keys)]
    options = (1 / temperature, form == "nce", compute_dtype(anchors))
    losses = _Critic.apply(*grouped, rows, anchor_ids, key_ids, log_partition, options, kernels)
    return losses.view(anchors.shape[:-1])


def score_losses(
    positive: Tensor, negatives: Tensor, left_out: Tensor | None, nce: bool, log_partition: float
) -> tuple[Tensor, Tensor]:
    """The losses of `contrastive_loss` from scores u+ `(..., B)` and u- `(..., B, N)`, and their shift.

    The shift is c in the NCE form and the log of the denominator in the softmax form.
    """
    count = torch.full_like(positive, negatives.shape[-1])
    if left_out is not None:
        negatives = negatives.masked_fill(left_out, -torch.inf)
        count = count - left_out.sum(-1)
    if nce:
        shift = log_partition + count.clamp(min=1).log()
        return -F.logsigmoid(positive - shift) - F.logsigmoid(shift[..., None] - negatives).sum(-1), shift
    shift = torch.cat([positive[..., None], negatives], -1).logsumexp(-1)
    return shift - positive, shift


def _check(
    anchors: Tensor,
    positives: Tensor,
    keys: Tensor,
    temperature: float,
    form: str,
    ids: tuple[Tensor, Tensor] | None,
) -> None:
    if form not in get_args(CriticForm):
        raise unknown_choice("critic", form, get_args(CriticForm))
    if not temperature > 0:
        raise FastbinError(f"The temperature must be positive, not {temperature}.")
    if (
        not 2 <= anchors.ndim == keys.ndim
        or positives.shape != anchors.shape
        or (*keys.shape[:-2], keys.shape[-1]) != (*anchors.shape[:-2], anchors.shape[-1])
    ):
        raise FastbinError(
            "The critic takes anchors and positives of shape (..., B, D) and keys of shape (..., M, D), "
            f"not {tuple(anchors.shape)}, {tuple(positives.shape)} and {tuple(keys.shape)}."
        )
    if ids is not None and (ids[0].shape != anchors.shape[-2:-1] or ids[1].shape != keys.shape[-2:-1]):
        raise FastbinError(
            f"The critic takes one id for each of {anchors.shape[-2]} anchors and {keys.shape[-2]} keys, "
            f"not {tuple(ids[0].shape)} and {tuple(ids[1].shape)}."
        )


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return widened(left.to(dtype) @ right.to(dtype))


def _left_out(anchor_ids: Tensor | None, key_ids: Tensor | None) -> Tensor | None:
    return None if anchor_ids is None or key_ids is None else anchor_ids[:, None] == key_ids


def _negative_slopes(scores: Tensor, shift: Tensor, left_out: Tensor | None, nce: bool) -> Tensor:
    """The derivative of each anchor's loss by each negative's score."""
    shifted = scores - shift[..., None]
    slopes = shifted.sigmoid_() if nce else shifted.exp_()
    return slopes if left_out is None else slopes.masked_fill_(left_out, 0)


@dual_op("critic")
def critic_forward(
    anchors: Tensor,
    positives: Tensor,
    keys: Tensor,
    rows: Tensor | None,
    anchor_ids: Tensor | None,
    key_ids: Tensor | None,
    log_partition: float,
    scale: float,
    nce: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Losses, their gradients by the anchors, their slopes by <anchor, positive>, and their shifts."""
    keys = (keys if rows is None else keys.index_select(1, rows)).to(dtype)
    left_out = _left_out(anchor_ids, key_ids)
    scores = _product(anchors, keys.mT, dtype).mul_(scale)
    positive = (widened(anchors) * widened(positives)).sum(-1) * scale
    losses, shift = score_losses(positive, scores, left_out, nce, log_partition)
    positive_slopes = scale * (-(shift - positive).sigmoid() if nce else (positive - shift).expm1())
    slopes = _negative_slopes(scores, shift, left_out, nce)
    # No loss scale protects a forward pass, and slopes near 1 / N would underflow in float16.
    pushes = _product(slopes, keys, slopes.dtype if dtype == torch.float16 else dtype)
    return losses, scale * pushes + positive_slopes[..., None] * positives, positive_slopes, shift


@dual_op("critic")
def critic_key_gradient(
    loss_gradient: Tensor,
    anchors: Tensor,
    keys: Tensor,
    shift: Tensor,
    anchor_ids: Tensor | None,
    key_ids: Tensor | None,
    scale: float,
    nce: bool,
    dtype: torch.dtype,
) -> Tensor:
    """The gradient by the keys, from scores computed afresh."""
    scores = _product(anchors, keys.mT, dtype).mul_(scale)
    slopes = _negative_slopes(scores, shift, _left_out(anchor_ids, key_ids), nce)
    return _product(slopes.mul_(scale * loss_gradient[..., None]).mT, anchors, dtype)


class _Critic(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        anchors: Tensor,
        positives: Tensor,
        keys: Tensor,
        rows: Tensor | None,
        anchor_ids: Tensor | None,
        key_ids: Tensor | None,
        log_partition: float,
        options: tuple[float, bool, torch.dtype],
        kernels: int,
    ) -> Tensor:
        losses, by_anchors, positive_slopes, shift = critic_forward(
            kernels, anchors, positives, keys, rows, anchor_ids, key_ids, log_partition, *options
        )
        for_keys = (keys, shift, anchor_ids, key_ids) if ctx.needs_input_grad[2] else ()
        ctx.save_for_backward(by_anchors, positive_slopes, anchors, *for_keys)
        ctx.options, ctx.kernels = options, kernels
        return losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        by_anchors, positive_slopes, anchors, *for_keys = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        return (
            gradient[..., None] * by_anchors if wanted[0] else None,
            (gradient * positive_slopes)[..., None] * anchors if wanted[1] else None,
            critic_key_gradient(ctx.kernels, gradient, anchors, *for_keys, *ctx.options) if wanted[2] else None,
            *(None,) * 6,
        )
