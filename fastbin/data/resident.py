"""Small data sets, held on the device as uint8."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from fastbin.data.augmentation import DeviceStage
from fastbin.data.batches import Batch
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.unreadable import SkippedImages


class ResidentBatches:
    """A batch is three gathers on the device; the host sends one index array an epoch."""

    def __init__(
        self,
        tensors: dict[str, Tensor],
        order: ShuffledOrder | SequentialOrder,
        stage: DeviceStage,
        skipped: SkippedImages,
    ) -> None:
        """`tensors` has "images" as (N, H, W, 3), "labels" and "indices", in the rows that `order` counts."""
        self.tensors, self.order, self.prepare, self.skipped = tensors, order, stage, skipped
        self.samples, self.batch_size = skipped.samples, order.batch_size

    def __len__(self) -> int:
        return len(self.order)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        batches = self.order.batches(epoch)[start:]
        if not batches:
            return
        all_rows = torch.from_numpy(np.concatenate(batches)).to(self.tensors["images"].device)
        for rows in all_rows.split(len(batches[0])):
            batch = {key: tensor.index_select(0, rows) for key, tensor in self.tensors.items()}
            yield batch | {"images": batch["images"].permute(0, 3, 1, 2)}
