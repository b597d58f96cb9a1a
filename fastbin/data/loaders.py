"""Loaders for training and evaluation. Each keeps small images on the device and streams the rest."""

import numpy as np
import torch

from fastbin.data.augmentation import Augmentation, DeviceStage
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.preprocessing import Preprocessing
from fastbin.data.resident import ResidentBatches
from fastbin.data.small import SmallImages, load_small
from fastbin.data.splits import Split
from fastbin.data.streamed import StreamedEvaluation, StreamedTraining
from fastbin.data.unreadable import SkippedImages, unreadable_in_evaluation

RESIDENT_BYTES = 2 << 30


def train_batches(
    split: Split,
    preprocessing: Preprocessing,
    augmentation: Augmentation,
    *,
    batch_size: int,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    device: torch.device | str = "cpu",
    workers: int | None = None,
) -> ResidentBatches | StreamedTraining:
    """Shuffled batches of one size. `batch_size` is the total over all ranks."""
    device = torch.device(device)
    stage = DeviceStage(preprocessing, augmentation, device)
    order = ShuffledOrder(len(split), batch_size, seed=seed, rank=rank, world_size=world_size)
    small = _load_if_small(split, None if augmentation.area else preprocessing, preprocessing.bit_depth)
    if small is None:
        return StreamedTraining(split, order, stage, device, workers)
    skipped = SkippedImages(len(split))
    skipped.add(small.unreadable, quietly=rank > 0)
    tensors = _tensors(split, small, device)
    if skipped:
        readable = torch.from_numpy(np.delete(np.arange(len(split)), list(small.unreadable))).to(device)
        tensors = {key: tensor[readable] for key, tensor in tensors.items()}
        order = ShuffledOrder(len(readable), batch_size, seed=seed, rank=rank, world_size=world_size)
    return ResidentBatches(tensors, order, stage, skipped)


def eval_batches(
    split: Split,
    preprocessing: Preprocessing,
    *,
    batch_size: int,
    rank: int = 0,
    world_size: int = 1,
    device: torch.device | str = "cpu",
    workers: int | None = None,
) -> ResidentBatches | StreamedEvaluation:
    """Each image once over all ranks, in order, exactly as `preprocessing.read` gives it."""
    device = torch.device(device)
    stage = DeviceStage(preprocessing, Augmentation(), device)
    order = SequentialOrder(len(split), batch_size, rank=rank, world_size=world_size)
    small = _load_if_small(split, preprocessing, preprocessing.bit_depth)
    if small is None:
        return StreamedEvaluation(split, order, stage, device, workers)
    if small.unreadable:
        raise unreadable_in_evaluation(next(iter(small.unreadable.values())))
    return ResidentBatches(_tensors(split, small, device), order, stage, SkippedImages(len(split)))


def _load_if_small(split: Split, fit: Preprocessing | None, bit_depth: int | None) -> SmallImages | None:
    if split.small_size is None:
        return None
    height, width = split.small_size
    if 3 * len(split) * max(height * width, fit.size**2 if fit else 0) > RESIDENT_BYTES:
        return None
    return load_small(split, split.small_size, fit, bit_depth)


def _tensors(split: Split, small: SmallImages, device: torch.device) -> dict[str, torch.Tensor]:
    tensors = {"images": small.pixels, "labels": split.labels, "indices": torch.arange(len(split))}
    return {key: tensor.to(device) for key, tensor in tensors.items()}
