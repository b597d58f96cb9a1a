"""What the detection and dense loaders share: images paired with annotation files, augmented in workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fastbin.data.batches import Batch
from fastbin.data.images import IMAGE_SUFFIXES
from fastbin.data.order import SequentialOrder, ShuffledOrder
from fastbin.data.prefetch import Prefetcher
from fastbin.data.sources.folders import walk
from fastbin.errors import FastbinError


@contextmanager
def naming_file(file: Path | None, place: str = "") -> Iterator[None]:
    """Turn whatever goes wrong while a file is parsed into an error that names it."""
    try:
        yield
    except FastbinError:
        raise
    except (
        OSError,
        ParseError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        EOFError,
    ) as error:
        reason = f"{error.args[0]!r} is missing" if isinstance(error, KeyError) else str(error)
        raise FastbinError(f"Cannot read {file}{place and f' ({place})'}: {reason}.") from None


def images_by_stem(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> dict[str, Path]:
    """The files under a folder by their relative names without suffix, which is what pairs them."""
    files: dict[str, Path] = {}
    for name in walk(folder):
        if name.lower().endswith(suffixes):
            stem = name.rpartition(".")[0]
            if stem in files:
                raise FastbinError(f"{files[stem]} and {folder / name} differ only in suffix. Remove one.")
            files[stem] = folder / name
    return files


class PairedBatches:
    """`Batches` of samples that `load` turns into dicts. Fields of unlike shapes stay lists.

    `load` may draw from torch's generator, as torchvision's transforms do: it is seeded for each sample and
    epoch, and restored afterwards. Images stay uint8, because the downstream models normalise them.
    """

    def __init__(
        self,
        samples: Sequence[Any],
        load: Callable[[Any], dict[str, Any]],
        order: ShuffledOrder | SequentialOrder,
        *,
        stack: bool = False,
        device: torch.device | str = "cpu",
        workers: int | None = None,
    ) -> None:
        self.samples, self.batch_size, self.order = len(samples), order.batch_size, order
        self.device = torch.device(device)
        seed = order.seed if isinstance(order, ShuffledOrder) else 0
        self.prefetch = Prefetcher(_Reader(samples, load, seed, stack), self.device, workers)

    def __len__(self) -> int:
        return len(self.order)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        for batch in self.prefetch((epoch, rows) for rows in self.order.batches(epoch)[start:]):
            yield tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), batch)

    def prepare(self, batch: Batch) -> Batch:
        return batch


@dataclass(frozen=True)
class _Reader:
    samples: Sequence[Any]
    load: Callable[[Any], dict[str, Any]]
    seed: int
    stack: bool

    def __call__(self, job: tuple[int, np.ndarray]) -> Batch:
        epoch, rows = job
        loaded = []
        with torch.random.fork_rng(devices=[]):
            for row in rows.tolist():
                seed = np.random.SeedSequence([self.seed, epoch, row + 1]).generate_state(1)
                torch.default_generator.manual_seed(int(seed[0]))
                loaded.append(self.load(self.samples[row]))
        join: Callable[[list[Tensor]], Any] = torch.stack if self.stack else list
        return {key: join([sample[key] for sample in loaded]) for key in loaded[0]}
