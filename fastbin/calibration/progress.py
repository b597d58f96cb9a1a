"""Calibration's progress bars."""

from collections.abc import Iterable
from typing import TypeVar

import torch.distributed as dist
from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], title: str, unit: str) -> Iterable[Item]:
    """Shown by the first process, once the work has taken a second."""
    is_quiet = dist.is_available() and dist.is_initialized() and dist.get_rank() > 0
    return tqdm(items, title, unit=unit, delay=1, mininterval=1, leave=False, disable=is_quiet)
