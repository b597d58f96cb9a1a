"""Labelled images, and the ways to take a part of them."""

import hashlib
import os
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fastbin.data.augmentation import Augmentation
from fastbin.data.bit_depth import deepest, measure_bit_depth
from fastbin.data.images import UnreadableImageError
from fastbin.data.notices import announce
from fastbin.data.preprocessing import Preprocessing
from fastbin.data.sources.base import ImageSource
from fastbin.errors import FastbinError

UNLABELLED = -1
SMALL_SIDE = 96
PROBED_IMAGES = 33
TRAINED_BEFORE, NEW, COPY_OF_HELD, HELD_BEFORE = range(4)
"""What earlier runs did with an image, in rising order of its claim to be held out."""


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a source. A batch's "indices" count from 0 to len(split), and index `labels`."""

    source: ImageSource
    rows: np.ndarray
    labels: Tensor

    @classmethod
    def of(cls, source: ImageSource, labels: Sequence[int] | np.ndarray | Tensor) -> Self:
        return cls(source, np.arange(len(source)), torch.as_tensor(labels, dtype=torch.int64))

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return self.source.name(int(self.rows[index]))

    def digest(self) -> str:
        """Says which images these are. It stays the same when the data is moved, copied or put in a tar file."""
        tails = ("/".join(self.source.key(row).split("/")[-2:]) for row in self.rows.tolist())
        return hashlib.sha256(os.fsencode(unicodedata.normalize("NFC", "\0".join(tails)))).hexdigest()[:16]

    @cached_property
    def small_size(self) -> tuple[int, int] | None:
        """Height and width, if most of a sample of the images are small and of one size."""
        sizes = []
        for index in np.unique(np.linspace(0, len(self) - 1, PROBED_IMAGES).astype(int)):
            with suppress(UnreadableImageError), self.source.open(int(self.rows[index])) as image:
                sizes.append((image.height, image.width))
        usual = max(sizes, key=sizes.count, default=None)
        return usual if usual and max(usual) <= SMALL_SIDE and 2 * sizes.count(usual) > len(sizes) else None

    @cached_property
    def bit_depth(self) -> int | None:
        """The bits that the brightest image needs, if the files have more than 8."""
        return measure_bit_depth(self.source, self.rows)

    def take(self, indices: Sequence[int] | np.ndarray | Tensor) -> Self:
        """These images, in the order that they have here."""
        indices = np.sort(np.asarray(indices, np.int64))
        return replace(self, rows=self.rows[indices], labels=self.labels[torch.from_numpy(indices)])

    def limit(self, count: int | None, seed: int = 0) -> Self:
        """At most `count` images, equally many of each class as far as the classes have them."""
        if count is None or count >= len(self):
            return self
        if count < 1:
            raise FastbinError(f"A limit on the number of images must be positive; got {count}.")
        shuffled, place, _ = self._shuffle_within_classes(seed)
        return self.take(shuffled[np.argsort(place, kind="stable")[:count]])

    def fraction(self, share: float, seed: int = 0) -> Self:
        """This share of every class, and at least one image of it. Smaller shares are subsets of larger."""
        if not 0 < share <= 1:
            raise FastbinError(f"A fraction of the data must be above 0 and at most 1; got {share}.")
        shuffled, place, class_size = self._shuffle_within_classes(seed)
        return self.take(shuffled[place < np.rint(share * class_size).clip(min=1)])

    def hold_out(self, share: float, seed: int = 0, pasts: np.ndarray | None = None) -> tuple[Self, Self]:
        """The rest, and this share of every class. Where it can, a class keeps an image in the rest.

        By `pasts`, the images HELD_BEFORE are taken first, and those TRAINED_BEFORE never.
        """
        if not 0 < share < 1:
            raise FastbinError(f"The held-out share must be between 0 and 1; got {share}.")
        pasts = np.full(len(self), NEW) if pasts is None else pasts
        shuffled, place, class_size = self._shuffle_within_classes(seed, pasts)
        held = class_size - place <= np.minimum(np.rint(share * class_size).clip(min=1), class_size - 1)
        if len(self) < 2:
            raise FastbinError("One image cannot be split into a training and a validation part.")
        if not held.any():
            announce("Every class has a single image: the held-out ones are of classes that are never trained.")
            count = min(max(round(share * len(self)), 1), len(self) - 1)
            held[np.argsort(-pasts[shuffled], kind="stable")[:count]] = True
        held &= pasts[shuffled] != TRAINED_BEFORE
        return self.take(shuffled[~held]), self.take(shuffled[held])

    def _shuffle_within_classes(self, seed: int, sort_by: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        """Shuffled indices; and for each, how many of its class come before it, and its class's size."""
        shuffled = np.random.default_rng(seed).permutation(len(self))
        if sort_by is not None:
            shuffled = shuffled[np.argsort(sort_by[shuffled], kind="stable")]
        labels = self.labels.numpy()[shuffled] - UNLABELLED
        sizes = np.bincount(labels)
        place = np.empty_like(shuffled)
        place[np.argsort(labels, kind="stable")] = np.arange(len(self)) - (sizes.cumsum() - sizes).repeat(sizes)
        return shuffled, place, sizes[labels]


@dataclass(frozen=True)
class Dataset:
    """A training and a validation split of labelled images."""

    name: str
    classes: tuple[str, ...]
    """Label i is classes[i]. Empty for unlabelled images, whose labels are -1."""
    train: Split
    val: Split | None
    """None only where `open_dataset` was told that none is needed."""
    mirror: bool = True
    """Whether a mirrored image still shows its class. Digits and letters do not."""
    split_metadata: dict[str, Any] = field(default_factory=dict)
    """For the model file: the record of both splits' images."""

    @property
    def bit_depth(self) -> int | None:
        """The one scale that suits both splits. None for 8-bit files."""
        return deepest(split.bit_depth for split in (self.train, self.val) if split)

    def preprocessing(self, size: int | None = None, model: nn.Module | None = None) -> Preprocessing:
        """The model's own, except that small images are not cropped and keep their size by default.

        A saved model keeps the size and the scale of 16-bit files that it was trained with.
        """
        chosen = Preprocessing() if model is None else Preprocessing.for_model(model)
        if self.train.small_size and "preprocessing" not in getattr(model, "metadata", {}):
            chosen = replace(chosen, size=min(self.train.small_size), crop=1.0)
        return replace(chosen, size=chosen.size if size is None else size, bit_depth=chosen.bit_depth or self.bit_depth)

    def augmentation(self, size: int) -> Augmentation:
        """The usual one for training at `size`: pad and crop for small images, else a random resized crop."""
        if not self.mirror:
            return Augmentation(shift=size // 16)
        if self.train.small_size:
            return Augmentation(shift=size // 8, flip=True)
        return Augmentation(area=(0.08, 1.0), flip=True)
