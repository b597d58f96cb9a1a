"""What the training loop and the evaluators need from a loader."""

from collections.abc import Iterator
from typing import Any, Protocol

Batch = dict[str, Any]
"""Classification uses "images", "labels" and "indices" (each image's row in its split)."""


class Batches(Protocol):
    samples: int

    def __len__(self) -> int:
        """Batches an epoch. In training it is the same on every rank."""

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """This rank's share, from batch `start` on, with uint8 images on the device.

        A pure function of seed, epoch and position that draws nothing from the global generators.
        """

    def prepare(self, batch: Batch) -> Batch:
        """Augment and normalise on the device, with torch's global generator. CUDA graphs can capture it."""
