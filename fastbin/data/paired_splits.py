"""Gives detection and dense data what classification data has: separate splits, their record, and one scale."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from fastbin.data.held_out import Separation
from fastbin.data.record import Earlier
from fastbin.data.sources.base import FileImages, ImageSource
from fastbin.data.splits import UNLABELLED, Dataset, Split
from fastbin.errors import FastbinError

Paired = TypeVar("Paired", bound=Any)
"""A `DetectionDataset` or a `DenseDataset`."""


def kept_apart(dataset: Paired, folder: Path | None, earlier: Earlier | None) -> Paired:
    """The data set without images on both sides, or in validation that an `earlier` model trained on."""
    name = str(folder or "digits")
    train, val = _split(dataset.train, name, "train"), _split(dataset.val, name, "val")
    images = Separation(earlier or {}).with_own_validation(Dataset(name, dataset.classes, train, val))
    assert images.val is not None
    apart = replace(
        dataset,
        train=[dataset.train[row] for row in images.train.rows],
        val=[dataset.val[row] for row in images.val.rows],
        split_metadata=images.split_metadata,
    )
    return with_bit_depth(apart, images.bit_depth) if isinstance(train.source, FileImages) else apart


def with_bit_depth(dataset: Paired, bit_depth: int | None) -> Paired:
    """The data set with its 16-bit files read on this scale."""
    train, val = ([replace(sample, bit_depth=bit_depth) for sample in part] for part in (dataset.train, dataset.val))
    return replace(dataset, train=train, val=val)


class _DecodedImages(ImageSource):
    """The images of samples that have no file of their own."""

    def __init__(self, title: str, samples: Sequence[Any]) -> None:
        self.title, self.samples = title, samples

    def __len__(self) -> int:
        return len(self.samples)

    def name(self, row: int) -> str:
        return f"image {row} of {self.title}"

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        return nullcontext(Image.fromarray(self.samples[row].pixels().permute(1, 2, 0).numpy()))


def _split(samples: Sequence[Any], folder: str, role: str) -> Split:
    source: ImageSource = _DecodedImages(f"{folder} ({role})", samples)
    if not samples:
        raise FastbinError(f"The {role} split of {folder} has no images.")
    if isinstance(samples[0].image, Path):
        source = FileImages(folder, (os.path.relpath(sample.image, folder) for sample in samples))
        source.location = f"{source.location}:{role}"
    return Split.of(source, np.full(len(samples), UNLABELLED))
