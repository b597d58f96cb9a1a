"""The optional cache of shrunken training images. Entropy decoding is most of a JPEG's cost, and it
falls with the file's size."""

import hashlib
import io
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from fastbin.data.batches import Batch
from fastbin.data.cache import VERSION, cache_path, replacing
from fastbin.data.images import UnreadableImageError, decode_reduced, is_deep, opened
from fastbin.data.prefetch import Prefetcher
from fastbin.data.sources.base import ImageSource, fingerprint
from fastbin.data.splits import Split
from fastbin.errors import FastbinError

QUALITY = 90
IMAGES_PER_JOB = 64
STAMP_BYTES = 32


class ResizedImages(ImageSource):
    """The file is the JPEGs, then N + 1 little-endian int64 offsets, then the stamp of their source.

    An image that is absent (small already, of 16 bits, or unreadable) is read from its source. The file stays mapped,
    so another run that rebuilds it does not disturb this one.
    """

    def __init__(self, path: Path, original: ImageSource, rows: np.ndarray, stamp: bytes) -> None:
        self.path, self.original, self.rows, self.stamp = path, original, rows, stamp
        self.pack = np.asarray(np.memmap(path, np.uint8, "r"))
        if self.pack[-STAMP_BYTES:].tobytes() != stamp:
            raise ValueError(f"{path} was made from other images")
        self.offsets = self.pack[-STAMP_BYTES - 8 * (len(rows) + 1) : -STAMP_BYTES].view("<i8").copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.original, self.rows, self.stamp)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, row: int) -> str:
        return self.original.name(int(self.rows[row]))

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        jpeg = self.pack[self.offsets[row] : self.offsets[row + 1]].tobytes()
        if not jpeg:
            return self.original.open(int(self.rows[row]))
        return opened(jpeg, f"the copy of {self.name(row)} in {self.path}")


def with_resized_cache(split: Split, short_side: int, workers: int | None = None) -> Split:
    """The same split, read from a cache that is built now if it is missing or its source has changed."""
    source = split.source
    if short_side < 1:
        raise FastbinError(f"The cache's image size must be positive; got {short_side}.")
    if source.location is None or split.small_size:
        return split
    path = cache_path(source.location, f"resized-{short_side}-{len(split)}").with_suffix(".pack")
    stamp = hashlib.sha256(f"{VERSION} {fingerprint(source.files())}".encode() + split.rows.tobytes()).digest()
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with FileLock(path.with_suffix(".lock")):  # one rank builds; the others wait
            try:
                resized = ResizedImages(path, source, split.rows, stamp)
            except (FileNotFoundError, ValueError):
                _build(path, _Shrinker(source, short_side), split.rows, stamp, workers)
                resized = ResizedImages(path, source, split.rows, stamp)
    except OSError as error:
        raise FastbinError(f"Cannot write {path} ({error}). Set FASTBIN_CACHE to a folder with room.") from None
    return replace(split, source=resized, rows=np.arange(len(split)))


@dataclass(frozen=True)
class _Shrinker:
    source: ImageSource
    short_side: int

    def __call__(self, rows: Iterable[int]) -> Batch:
        return {"jpegs": [self._shrink(int(row)) for row in rows]}

    def _shrink(self, row: int) -> bytes:
        try:
            with self.source.open(row) as image:
                if min(image.size) <= self.short_side or is_deep(image):
                    return b""
                rgb = decode_reduced(image, min(image.size) / (2 * self.short_side))
                size = [side * self.short_side // min(rgb.size) for side in rgb.size]
                jpeg = io.BytesIO()
                rgb.resize((size[0], size[1]), Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=QUALITY)
                return jpeg.getvalue()
        except UnreadableImageError:
            return b""


def _build(path: Path, shrink: _Shrinker, rows: np.ndarray, stamp: bytes, workers: int | None) -> None:
    jobs = [rows[first : first + IMAGES_PER_JOB] for first in range(0, len(rows), IMAGES_PER_JOB)]
    for abandoned in path.parent.glob(f"{path.stem}.*.partial"):  # of a build that was killed
        abandoned.unlink()
    lengths = [0]
    progress = tqdm(total=len(rows), desc=f"Shrinking images into {path}", unit="image", disable=None)
    with progress, replacing(path) as partial, open(partial, "wb") as file:
        for batch in Prefetcher(shrink, torch.device("cpu"), workers)(jobs):
            lengths += map(file.write, batch["jpegs"])
            progress.update(len(batch["jpegs"]))
        file.write(np.cumsum(lengths).astype("<i8").tobytes() + stamp)
