"""A network's outputs on a split, computed once and then used in place of its images."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fastbin.data import Augmentation, Batch, Batches, Split, train_batches
from fastbin.data.order import ShuffledOrder
from fastbin.objectives import ranks
from fastbin.training.image_task import ImageTask


def plain_batches(task: ImageTask, split: Split, whole: bool = False) -> Batches:
    """Training images prepared as for evaluation: this rank's share, or on every rank the `whole` split.

    As in training, and unlike in evaluation, an unreadable image is skipped, and a few come twice.
    """
    process = task.process
    share = max(task.config.batch_size // task.config.accumulate // process.world_size, 1)
    whole = whole or len(split) < process.world_size
    rank, world_size = (0, 1) if whole else (process.rank, process.world_size)
    return train_batches(
        split,
        task.preprocessing,
        Augmentation(),
        batch_size=min(share, len(split) // world_size) * world_size,
        rank=rank,
        world_size=world_size,
        device=process.device,
        workers=task.config.workers,
    )


class Outputs:
    """`Batches` whose "images" are what `network` made of this rank's images."""

    @torch.no_grad()
    def __init__(self, network: Callable[[Tensor], Tensor], source: Batches) -> None:
        self.samples = source.samples
        prepared = map(source.prepare, source.epoch(0))
        self.batches = [batch | {"images": network(batch["images"])} for batch in prepared]

    def __len__(self) -> int:
        return len(self.batches)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        return iter(self.batches[start:])

    def prepare(self, batch: Batch) -> Batch:
        return batch

    def of_all_ranks(self, device: torch.device) -> Batch:
        """One batch that holds each image once, in the order of the split."""
        own = [{name: tensor.cpu() for name, tensor in batch.items()} for batch in self.batches]
        batches = [batch for share in ranks.gather_objects(own) for batch in share]
        indices, order = torch.cat([batch["indices"] for batch in batches]).sort(stable=True)
        firsts = order[indices.diff(prepend=indices[:1] - 1) > 0]
        return {name: torch.cat([batch[name] for batch in batches])[firsts].to(device) for name in batches[0]}


class ShuffledOutputs:
    """Training `Batches` drawn from the outputs of all ranks."""

    def __init__(self, outputs: Outputs, task: ImageTask) -> None:
        config, process = task.config, task.process
        self.rows = outputs.of_all_ranks(process.device)
        self.samples = len(self.rows["labels"])
        self.order = ShuffledOrder(
            self.samples,
            config.batch_size,
            seed=config.seed,
            rank=process.rank,
            world_size=process.world_size,
        )

    def __len__(self) -> int:
        return len(self.order)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        chosen = torch.from_numpy(self.order.whole_batches(epoch)[start:, self.order.share])
        for rows in chosen.to(self.rows["labels"].device):
            yield {name: tensor[rows] for name, tensor in self.rows.items()}

    def prepare(self, batch: Batch) -> Batch:
        return batch
