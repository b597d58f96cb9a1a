"""Data sets too large for the device: workers decode and crop them as they are needed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastbin.data.augmentation import DeviceStage
from fastbin.data.batches import Batch
from fastbin.data.crops import DRAWS_PER_BOX
from fastbin.data.decoding import decode, decode_boxes
from fastbin.data.images import UnreadableImageError
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.prefetch import Prefetcher
from fastbin.data.preprocessing import Preprocessing
from fastbin.data.splits import Split
from fastbin.data.unreadable import TOLERATED_SHARE, SkippedImages, unreadable_in_evaluation


@dataclass(frozen=True)
class EvaluationReader:
    split: Split
    preprocessing: Preprocessing

    def __call__(self, indices: np.ndarray) -> Batch:
        images = _empty_images(len(indices), 1, self.preprocessing.size)
        for slot, row in zip(images, self.split.rows[indices].tolist(), strict=True):
            try:
                slot.copy_(self.preprocessing.fit(decode(self.split.source, row)))
            except UnreadableImageError as error:
                raise unreadable_in_evaluation(str(error)) from None
        return _batch(self.split, images[:, 0], indices)


@dataclass(frozen=True)
class TrainingReader:
    split: Split
    preprocessing: Preprocessing
    area: tuple[float, float] | None
    views: int
    share: slice

    def __call__(self, job: tuple[list[int], np.ndarray]) -> Batch:
        """`job` is the step's seed and the indices of all ranks, so crops do not depend on their number."""
        seed, whole_batch = job
        random = np.random.default_rng(seed)
        draws = random.random((len(whole_batch), self.views, DRAWS_PER_BOX))[self.share]
        indices = whole_batch[self.share].copy()
        images = _empty_images(len(indices), self.views if self.area else 1, self.preprocessing.size)
        stand_ins, unreadable = self._stand_ins(whole_batch, random), {}
        for place, slots in enumerate(images):
            while len(unreadable) <= TOLERATED_SHARE * len(self.split):  # past that, the run ends anyway
                try:
                    self._fill(slots, int(self.split.rows[indices[place]]), draws[place])
                    break
                except UnreadableImageError as error:
                    unreadable[int(indices[place])] = str(error)
                    indices[place] = next(stand_ins)
        return _batch(self.split, images if self.area else images[:, 0], indices) | {"unreadable": unreadable}

    def _fill(self, slots: Tensor, row: int, draws: np.ndarray) -> None:
        source, preprocessing = self.split.source, self.preprocessing
        if self.area is None:
            slots.copy_(preprocessing.fit(decode(source, row)))
            return
        for slot, view in zip(slots, decode_boxes(source, row, preprocessing, self.area, draws), strict=True):
            slot.copy_(view[0])

    def _stand_ins(self, whole_batch: np.ndarray, random: np.random.Generator) -> Iterator[int]:
        """Random images to take an unreadable one's place: first those that are not in the batch."""
        taken = set(whole_batch.tolist())
        random = random.spawn(self.share.start + 1)[-1]
        while True:
            index = int(random.integers(len(self.split)))
            if index not in taken or len(taken) == len(self.split):
                taken.add(index)
                yield index


def _empty_images(count: int, views: int, size: int) -> Tensor:
    return torch.empty(count, views, size, size, 3, dtype=torch.uint8).permute(0, 1, 4, 2, 3)


def _batch(split: Split, images: Tensor, indices: np.ndarray) -> Batch:
    rows = torch.tensor(indices)
    return {"images": images, "labels": split.labels[rows], "indices": rows}


class StreamedEvaluation:
    def __init__(
        self,
        split: Split,
        order: SequentialOrder,
        stage: DeviceStage,
        device: torch.device,
        workers: int | None,
    ) -> None:
        self.samples, self.batch_size, self.order, self.prepare = len(split), order.batch_size, order, stage
        self.prefetch = Prefetcher(EvaluationReader(split, stage.preprocessing), device, workers)

    def __len__(self) -> int:
        return len(self.order)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        return self.prefetch(self.order.batches(epoch)[start:])


class StreamedTraining:
    def __init__(
        self,
        split: Split,
        order: ShuffledOrder,
        stage: DeviceStage,
        device: torch.device,
        workers: int | None,
    ) -> None:
        self.samples, self.batch_size, self.order, self.prepare = len(split), order.batch_size, order, stage
        self.skipped = SkippedImages(len(split))
        area, views = stage.augmentation.area, stage.augmentation.views
        reader = TrainingReader(split, stage.preprocessing, area, views, order.share)
        self.prefetch = Prefetcher(reader, device, workers)

    def __len__(self) -> int:
        return len(self.order)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        batches = self.order.whole_batches(epoch)
        # NumPy ignores a seed's trailing zeros, so step 0 would share the stream that shuffled the epoch.
        jobs = (([self.order.seed, epoch, step + 1], batches[step]) for step in range(start, len(self)))
        for batch in self.prefetch(jobs):
            self.skipped.add(batch.pop("unreadable"))
            yield batch
