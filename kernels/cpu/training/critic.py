"""The critic's noise-contrastive form: the vendor's two products, and one pass over the scores between them."""

import torch
import torch.nn.functional as F
from numba.core.types import float32
from torch import Tensor

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.tracing import Memory, Value
from fastbin.kernels.cpu.training.launch import Variable, traced
from fastbin.kernels.cpu.training.layout import FLOATS, WIDTH, Spot, along_row, covers


def _log1p(x: Value) -> Value:
    """log(1 + x) for x from 0 to 1, as 2 atanh(x / (x + 2))."""
    ratio = x / (x + 2.0)
    series = v.splat(v.scalar(2 / 13, float32), WIDTH)
    for odd in (11, 9, 7, 5, 3, 1):
        series = v.fma(series, ratio * ratio, 2 / odd)
    return series * ratio


@traced
def _negatives(
    row: Value, scores: Memory, anchors: Value, keys: Value, anchor_ids: Memory | None, key_ids: Memory | None,
    scale: Value, shifts: Memory, losses: Memory, *, whole: bool,
) -> None:  # fmt: skip
    """Sum one anchor's softplus terms, and replace its scores by their slopes."""

    def counts(spot: Spot) -> Value:
        if anchor_ids is None:
            return spot.inside
        return spot.inside & (
            v.load(key_ids, spot.channel, WIDTH, spot.lanes_left) != v.read(anchor_ids, row % anchors)
        )

    total, shift = Variable(v.zeros(float32, WIDTH)), v.read(shifts, row % anchors)
    for spot in along_row(row, keys, whole):
        shifted = spot.read(scores) * scale - shift
        decay = v.exp(-v.absolute(shifted))
        total.value += v.select(counts(spot), v.maximum(shifted, 0.0) + _log1p(decay), 0.0)
        spot.write(scores, v.select(counts(spot), v.select(shifted >= 0.0, 1.0, decay) / (1.0 + decay), 0.0))
    v.write(losses, row, v.total(total.value))


def _negative_counts(anchors: int, keys: int, anchor_ids: Tensor | None, key_ids: Tensor | None) -> Tensor:
    if anchor_ids is None or key_ids is None:
        return torch.full((anchors,), keys, device="cpu")
    return (anchor_ids[:, None] != key_ids).sum(1, dtype=torch.int32)


def critic_forward(
    anchors: Tensor, positives: Tensor, keys: Tensor, rows: Tensor | None, anchor_ids: Tensor | None,
    key_ids: Tensor | None, log_partition: float, scale: float, nce: bool, dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:  # fmt: skip
    if not (nce and dtype in FLOATS and covers(anchors, positives, keys) and (rows is None or len(rows))):
        return None
    keys = (keys if rows is None else keys.index_select(1, rows)).to(dtype)
    ids = [None if each is None else each.long().contiguous() for each in (anchor_ids, key_ids)]
    (groups, count, _), key_count = anchors.shape, keys.shape[1]
    shift = log_partition + _negative_counts(count, key_count, *ids).clamp(min=1).float().log()
    losses = shift.new_empty((groups, count))
    with torch.autocast("cpu", enabled=False):
        scores = (anchors.to(dtype) @ keys.mT).contiguous()
        _negatives(
            groups * count, scores, count, key_count, *ids, float(scale), shift, losses, whole=key_count % WIDTH == 0
        )
        pushes = (scores @ keys).float()
    margin = shift - (anchors.float() * positives.float()).sum(-1) * scale
    slopes = -scale * margin.sigmoid()
    return losses + F.softplus(margin), scale * pushes + slopes[..., None] * positives, slopes, shift.repeat(groups, 1)
