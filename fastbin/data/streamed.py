"""Data sets too large for the device: workers decode and crop them as they are needed."""

from collections.abc import Iterator

import torch

from fastbin.data.augmentation import DeviceStage
from fastbin.data.batches import Batch
from fastbin.data.decoding import EvaluationReader, TrainingReader
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.prefetch import Prefetcher
from fastbin.data.splits import Split
from fastbin.data.unreadable import SkippedImages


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
        for step, batch in enumerate(self.prefetch(jobs), start):
            self.skipped.add(batch.pop("unreadable"))
            if step == len(self) - 1:
                self.skipped.merge_ranks(self.order.world_size)
            yield batch
