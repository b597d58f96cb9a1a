"""The rule for training images that cannot be read."""

import torch.distributed as dist

from fastbin.data.notices import logger
from fastbin.errors import FastbinError

TOLERATED_SHARE = 0.01


class SkippedImages:
    """Names each one once, counts them, and ends the run past 1% of the split."""

    def __init__(self, samples: int) -> None:
        self.samples = samples
        self.reasons: dict[int, str] = {}

    def __len__(self) -> int:
        return len(self.reasons)

    def add(self, reasons: dict[int, str], quietly: bool = False) -> None:
        for index, reason in reasons.items():
            if index in self.reasons:
                continue
            self.reasons[index] = reason
            if len(self) > TOLERATED_SHARE * self.samples:
                raise FastbinError(
                    f"More than {TOLERATED_SHARE:.0%} of the {self.samples} training images are unreadable "
                    f"({len(self)} so far). Repair or remove them. The last: {reason}"
                )
            if not quietly:
                logger.warning("Skipping a training image (%d so far). %s", len(self), reason)

    def merge_ranks(self, world_size: int) -> None:
        """Each rank meets only its share of the images, but the limit is on all of them. A collective."""
        if world_size > 1 and dist.is_initialized():
            gathered: list[dict[int, str]] = [{}] * dist.get_world_size()
            dist.all_gather_object(gathered, self.reasons)
            for reasons in gathered:
                self.add(reasons, quietly=True)


def unreadable_in_evaluation(reason: str) -> FastbinError:
    return FastbinError(f"{reason} Repair or remove it: a score that leaves out images would be wrong.")
