"""Numbers that take a look at every file. For a large split, workers find them once and the cache keeps them."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from fastbin.data.batches import Batch
from fastbin.data.cache import cache_path, load_arrays, save_arrays
from fastbin.data.prefetch import Prefetcher, default_workers
from fastbin.data.sources.base import ImageSource, fingerprint

WORTH_CACHING = 5000
WORTH_WORKERS = 20_000
ROWS_PER_JOB = 1000

Measure = Callable[[ImageSource, int], tuple[int, ...]]


def survey(source: ImageSource, rows: np.ndarray, measure: Measure, kind: str) -> np.ndarray:
    """`measure(source, row)` of each of the (one or more) rows, as uint64 (N, K). `kind` names the cache."""
    reader = _Reader(source, measure)
    if source.location is None or len(source) < WORTH_CACHING or 2 * len(rows) < len(source):
        return _read(reader, rows, kind)
    path, stamp = cache_path(source.location, kind), fingerprint(source.files())
    with ExitStack() as held:
        with suppress(OSError):  # `save_arrays` reports a cache that cannot be written
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            held.enter_context(FileLock(path.with_suffix(".lock")))  # one rank reads; the others wait
        if (arrays := load_arrays(path, stamp)) is None:
            arrays = {kind: _read(reader, np.arange(len(source)), kind)}
            save_arrays(path, arrays, stamp)
    return arrays[kind][rows]


@dataclass(frozen=True)
class _Reader:
    source: ImageSource
    measure: Measure

    def __call__(self, rows: np.ndarray) -> Batch:
        return {"numbers": np.array([self.measure(self.source, row) for row in rows.tolist()], np.uint64)}


def _read(reader: _Reader, rows: np.ndarray, kind: str) -> np.ndarray:
    jobs = [rows[first : first + ROWS_PER_JOB] for first in range(0, len(rows), ROWS_PER_JOB)]
    has_workers = reader.source.location is not None and len(rows) >= WORTH_WORKERS
    workers = default_workers() + 1  # this process only waits
    batches = Prefetcher(reader, torch.device("cpu"), workers)(jobs) if has_workers else map(reader, jobs)
    shown = tqdm(batches, f"Reading {kind} of {len(rows):,} images", len(jobs), leave=False, disable=None, delay=2)
    return np.concatenate([batch["numbers"] for batch in shown])
