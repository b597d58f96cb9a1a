"""Which samples make up each batch of each rank."""

import numpy as np

from fastbin.data.notices import announce
from fastbin.errors import FastbinError


class ShuffledOrder:
    """Training order: every sample in every epoch, in batches of one size with no sample twice in a batch.

    The last batch is filled up from the first, so one CUDA graph serves all steps. A set smaller than a
    batch makes the batch smaller. Together the ranks see the same batches whatever their number.
    """

    def __init__(self, samples: int, batch_size: int, *, seed: int = 0, rank: int = 0, world_size: int = 1) -> None:
        if batch_size < 1 or batch_size % world_size:
            raise FastbinError(
                f"The batch size ({batch_size}) must be a positive multiple of the number of processes ({world_size})."
            )
        if samples < world_size:
            raise FastbinError(f"{samples} training images are too few for {world_size} processes.")
        if seed < 0:
            raise FastbinError(f"The seed must not be negative; got {seed}.")
        if samples < batch_size:
            batch_size = samples - samples % world_size
            announce(f"The training set has only {samples} images, so a batch holds {batch_size}.")
        self.samples, self.batch_size, self.seed, self.world_size = samples, batch_size, seed, world_size
        per_rank = batch_size // world_size
        self.share = slice(rank * per_rank, (rank + 1) * per_rank)

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def whole_batches(self, epoch: int) -> np.ndarray:
        """Rows of all ranks together, (batches, batch size). This rank's columns are `share`."""
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.samples)
        return np.resize(shuffled, (len(self), self.batch_size))

    def batches(self, epoch: int) -> list[np.ndarray]:
        return list(self.whole_batches(epoch)[:, self.share])


class SequentialOrder:
    """Evaluation order: each sample goes to exactly one rank, so a rank may have a batch fewer, or none."""

    def __init__(self, samples: int, batch_size: int, *, rank: int = 0, world_size: int = 1) -> None:
        if batch_size < 1:
            raise FastbinError(f"The batch size must be positive; got {batch_size}.")
        self.batch_size = batch_size
        self.rows = np.arange(samples * rank // world_size, samples * (rank + 1) // world_size)
        self.per_rank = max(batch_size // world_size, 1)

    def __len__(self) -> int:
        return -(-len(self.rows) // self.per_rank)

    def batches(self, epoch: int) -> list[np.ndarray]:
        return [self.rows[first : first + self.per_rank] for first in range(0, len(self.rows), self.per_rank)]
