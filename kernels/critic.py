"""The contrastive critic, streamed over the negatives as attention is over its keys.

A program holds a tile of anchors and walks one span of the keys, summing its loss terms and the anchors'
gradient together. A second kernel merges the spans in a fixed order and adds the positive.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastbin.kernels.critic_tiles import (
    DTYPES,
    LN_2,
    LOG2_E,
    load_ids,
    load_rows,
    softplus_and_sigmoid,
    split_stream,
    store_rows,
    tile_sizes,
)
from fastbin.kernels.launch import ceil_div, launch, tile

# Slopes are at most 1 and often near 1 / N: this keeps them clear of float16's subnormal numbers.
_SLOPE_GAIN = tl.constexpr(2.0**15)
# Finite, so that a span in which every key is left out never subtracts one infinity from another.
_LOWEST = tl.constexpr(-1e30)


@triton.jit
def _count_kernel(
    counts: tl.tensor,
    anchor_ids: tl.tensor,
    key_ids: tl.tensor,
    batch: tl.tensor,
    negatives: tl.tensor,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
) -> None:
    held = tl.program_id(0) * HELD + tl.arange(0, HELD)
    own = load_ids(anchor_ids, held, held < batch)
    kept = tl.zeros((HELD, STREAMED), tl.int32)
    for start in range(0, negatives, STREAMED):
        drawn = start + tl.arange(0, STREAMED)
        present = drawn < negatives
        kept += (present[None, :] & (own[:, None] != load_ids(key_ids, drawn, present)[None, :])).to(tl.int32)
    tl.store(counts + held, tl.sum(kept, 1), held < batch)


@triton.jit
def _nce_shift(
    counts: tl.tensor, anchor: tl.tensor, present: tl.tensor, negatives: tl.tensor, log_partition: tl.tensor
) -> tl.tensor:
    if counts is not None:
        negatives = tl.load(counts + anchor, present, other=1)
    return tl.cast(log_partition, tl.float32) + tl.log(tl.maximum(negatives, 1).to(tl.float32))


@triton.jit
def _stream_kernel(
    anchors: tl.tensor,
    keys: tl.tensor,
    rows: tl.tensor,
    anchor_ids: tl.tensor,
    key_ids: tl.tensor,
    counts: tl.tensor,
    span_sums: tl.tensor,
    span_peaks: tl.tensor,
    span_pushes: tl.tensor,
    batch: tl.tensor,
    bank_size: tl.tensor,
    negatives: tl.tensor,
    span: tl.tensor,
    log_partition: tl.tensor,
    scale: tl.tensor,
    NCE: tl.constexpr,
    DTYPE: tl.constexpr,
    FEATURES: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    group, split = tl.program_id(2).to(tl.int64), tl.program_id(1)
    held = tl.program_id(0) * HELD + tl.arange(0, HELD)
    in_batch = held < batch
    anchor = load_rows(anchors, group * batch + held, in_batch, FEATURES, WIDTH).to(DTYPE)
    keys += group * bank_size * FEATURES
    scale = tl.cast(scale, tl.float32) * LOG2_E
    if anchor_ids is not None:
        own = load_ids(anchor_ids, held, in_batch)
    if NCE:
        shift = tl.zeros((HELD,), tl.float32) + _nce_shift(counts, held, in_batch, negatives, log_partition)
        shift *= LOG2_E

    total = tl.zeros((HELD,), tl.float32)
    peak = tl.full((HELD,), _LOWEST, tl.float32)
    push = tl.zeros((HELD, WIDTH), tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, negatives), STREAMED):
        drawn = start + tl.arange(0, STREAMED)
        present = drawn < negatives
        row = drawn if rows is None else tl.load(rows + drawn, present, other=0)
        key = load_rows(keys, row, present, FEATURES, WIDTH).to(DTYPE)
        kept = present[None, :]
        if anchor_ids is not None:
            kept = kept & (own[:, None] != load_ids(key_ids, drawn, present)[None, :])
        scores = tl.dot(anchor, tl.trans(key), input_precision="ieee") * scale
        if NCE:
            terms, slopes = softplus_and_sigmoid(tl.where(kept, scores - shift[:, None], -float("inf")))
            total += tl.sum(terms, 1)
        else:
            scores = tl.where(kept, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            decay = tl.exp2(peak - new_peak)
            slopes = tl.exp2(scores - new_peak[:, None])
            total = total * decay + tl.sum(slopes, 1)
            push *= decay[:, None]
            peak = new_peak
        if tl.float16 == DTYPE:
            slopes *= _SLOPE_GAIN
        push = tl.dot(slopes.to(DTYPE), key, push, input_precision="ieee")

    if tl.float16 == DTYPE:
        push *= 1 / _SLOPE_GAIN
    slot = (group * batch + held) * tl.num_programs(1) + split
    tl.store(span_sums + slot, total, in_batch)
    if not NCE:
        tl.store(span_peaks + slot, peak, in_batch)
    store_rows(span_pushes, slot, in_batch, push, FEATURES, WIDTH)


@triton.jit
def _merge_kernel(
    anchors: tl.tensor,
    positives: tl.tensor,
    counts: tl.tensor,
    span_sums: tl.tensor,
    span_peaks: tl.tensor,
    span_pushes: tl.tensor,
    losses: tl.tensor,
    gradients: tl.tensor,
    positive_slopes: tl.tensor,
    shifts: tl.tensor,
    batch: tl.tensor,
    every_anchor: tl.tensor,
    splits: tl.tensor,
    negatives: tl.tensor,
    log_partition: tl.tensor,
    scale: tl.tensor,
    NCE: tl.constexpr,
    FEATURES: tl.constexpr,
    HELD: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    held = tl.program_id(0).to(tl.int64) * HELD + tl.arange(0, HELD)
    present = held < every_anchor
    scale = tl.cast(scale, tl.float32)
    positive = load_rows(positives, held, present, FEATURES, WIDTH).to(tl.float32)
    score = tl.sum(load_rows(anchors, held, present, FEATURES, WIDTH).to(tl.float32) * positive, 1) * scale

    slots = held[:, None] * splits + tl.arange(0, SPLITS)[None, :]
    filled = present[:, None] & (tl.arange(0, SPLITS) < splits)[None, :]
    sums = tl.load(span_sums + slots, filled, other=0.0)
    columns = tl.arange(0, WIDTH)[None, None, :]
    pushes = tl.load(
        span_pushes + slots[:, :, None] * FEATURES + columns,
        filled[:, :, None] & (columns < FEATURES),
        other=0.0,
    )
    if NCE:
        shift = tl.zeros_like(score) + _nce_shift(counts, held % batch, present, negatives, log_partition)
        loss, pull = softplus_and_sigmoid((shift - score) * LOG2_E)
        loss += tl.sum(sums, 1)
        push = tl.sum(pushes, 1)
    else:
        score *= LOG2_E
        peaks = tl.load(span_peaks + slots, filled, other=_LOWEST)
        peak = tl.maximum(tl.max(peaks, 1), score)
        decays = tl.exp2(peaks - peak[:, None])
        negative_sum = tl.sum(sums * decays, 1)
        total = negative_sum + tl.exp2(score - peak)
        shift = peak * LN_2 + tl.log(total)
        loss = (peak - score) * LN_2 + tl.log(total)
        pull = negative_sum / total
        push = tl.sum(pushes * decays[:, :, None], 1) / total[:, None]
    tl.store(losses + held, loss, present)
    tl.store(shifts + held, shift, present)
    tl.store(positive_slopes + held, -scale * pull, present)
    store_rows(gradients, held, present, scale * (push - pull[:, None] * positive), FEATURES, WIDTH)


@triton.jit
def _key_gradient_kernel(
    loss_gradient: tl.tensor,
    anchors: tl.tensor,
    keys: tl.tensor,
    shifts: tl.tensor,
    anchor_ids: tl.tensor,
    key_ids: tl.tensor,
    span_gradients: tl.tensor,
    batch: tl.tensor,
    negatives: tl.tensor,
    span: tl.tensor,
    group_stride: tl.tensor,
    anchor_stride: tl.tensor,
    scale: tl.tensor,
    NCE: tl.constexpr,
    DTYPE: tl.constexpr,
    FEATURES: tl.constexpr,
    HELD: tl.constexpr,
    STREAMED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    group, split = tl.program_id(2).to(tl.int64), tl.program_id(1)
    held = tl.program_id(0) * HELD + tl.arange(0, HELD)
    present = held < negatives
    key = load_rows(keys, group * negatives + held, present, FEATURES, WIDTH).to(DTYPE)
    scale = tl.cast(scale, tl.float32)
    if key_ids is not None:
        own = load_ids(key_ids, held, present)

    gradient = tl.zeros((HELD, WIDTH), tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, batch), STREAMED):
        row = start + tl.arange(0, STREAMED)
        in_batch = row < batch
        anchor = load_rows(anchors, group * batch + row, in_batch, FEATURES, WIDTH).to(DTYPE)
        shift = tl.load(shifts + group * batch + row, in_batch, other=0.0)
        weight = tl.load(loss_gradient + group * group_stride + row * anchor_stride, in_batch, other=0.0)
        scores = (tl.dot(key, tl.trans(anchor), input_precision="ieee") * scale - shift[None, :]) * LOG2_E
        kept = present[:, None]
        if key_ids is not None:
            kept = kept & (own[:, None] != load_ids(anchor_ids, row, in_batch)[None, :])
        scores = tl.where(kept, scores, -float("inf"))
        slopes = softplus_and_sigmoid(scores)[1] if NCE else tl.exp2(scores)
        slopes *= (scale * weight)[None, :]
        gradient = tl.dot(slopes.to(DTYPE), anchor, gradient, input_precision="ieee")
    slot = (split * tl.num_programs(2) + group) * negatives + held
    store_rows(span_gradients, slot, present, gradient, FEATURES, WIDTH)


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _count_negatives(anchor_ids: Tensor, key_ids: Tensor) -> Tensor:
    batch = len(anchor_ids)
    counts = anchor_ids.new_empty(batch, dtype=torch.int32)
    held = tile(batch // 256, 1, 16)
    launch(
        _count_kernel, (ceil_div(batch, held),), counts, *_dense(anchor_ids, key_ids), batch, len(key_ids),
        HELD=held, STREAMED=tile(len(key_ids), 256, min(4096, 16384 // held)), num_warps=8,
    )  # fmt: skip
    return counts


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
    groups, batch, features = anchors.shape
    negatives = keys.shape[1] if rows is None else rows.shape[0]
    anchors = anchors.contiguous()
    counts = None
    if nce and anchor_ids is not None and key_ids is not None:
        counts = _count_negatives(anchor_ids, key_ids)

    def empty(*shape: int) -> Tensor:
        return anchors.new_empty((groups, batch, *shape), dtype=torch.float32)

    sizes = tile_sizes(groups * batch, keys, dtype)
    tiles = ceil_div(batch, sizes["HELD"])
    splits, span = split_stream(negatives, groups * tiles, sizes["STREAMED"])
    spans = empty(splits), None if nce else empty(splits), empty(splits, features)
    launch(
        _stream_kernel, (tiles, splits, groups), anchors, *_dense(keys, rows, anchor_ids, key_ids),
        counts, *spans, batch, keys.shape[1], negatives, span, log_partition, scale,
        NCE=nce, DTYPE=DTYPES[dtype], FEATURES=features, **sizes,
    )  # fmt: skip

    results = empty(), empty(features), empty(), empty()
    padded_splits = tile(splits, 1, 2 * splits)
    held = tile(4096 // (padded_splits * sizes["WIDTH"]), 1, 16)
    launch(
        _merge_kernel, (ceil_div(groups * batch, held),), anchors, positives.contiguous(),
        counts, *spans, *results, batch, groups * batch, splits, negatives, log_partition, scale,
        NCE=nce, FEATURES=features, HELD=held, SPLITS=padded_splits, WIDTH=sizes["WIDTH"], num_warps=8,
    )  # fmt: skip
    return results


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
    groups, negatives, features = keys.shape
    batch = anchors.shape[1]
    sizes = tile_sizes(groups * negatives, anchors, dtype)
    tiles = ceil_div(negatives, sizes["HELD"])
    splits, span = split_stream(batch, groups * tiles, sizes["STREAMED"])
    gradients = keys.new_empty((splits, groups, negatives, features), dtype=torch.float32)
    launch(
        _key_gradient_kernel, (tiles, splits, groups), loss_gradient,
        *_dense(anchors, keys, shift, anchor_ids, key_ids), gradients,
        batch, negatives, span, *loss_gradient.stride(), scale,
        NCE=nce, DTYPE=DTYPES[dtype], FEATURES=features, **sizes,
    )  # fmt: skip
    return gradients[0] if splits == 1 else gradients.sum(0)
