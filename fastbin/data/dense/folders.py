"""Plain folders: SPLIT/images beside SPLIT/masks or SPLIT/depth, paired by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastbin.data.dense.maps import read_map, require_one_palette
from fastbin.data.dense.masks import mask_classes
from fastbin.data.dense.samples import DenseDataset, DenseSample, measured_depth
from fastbin.data.images import IMAGE_SUFFIXES
from fastbin.data.notices import announce
from fastbin.data.paired import images_by_stem
from fastbin.errors import FastbinError

MILLIMETRES = 1000
Pairs = list[tuple[Path, Path]]


def read_mask_folders(folder: Path, train_split: str | None, val_split: str | None, void: int | None) -> DenseDataset:
    """Line i of classes.txt names mask value i. Without that file each value that occurs is a class."""
    train, val = _split_pairs(folder, train_split, val_split, "masks")
    masks = [mask for _, mask in train + val]
    require_one_palette(masks)
    classes = mask_classes(folder, masks, void)
    classes.require_two(mask for _, mask in train)
    return DenseDataset(_samples(train, classes.read), _samples(val, classes.read), classes.names)


def read_depth_folders(
    folder: Path, train_split: str | None, val_split: str | None, scale: float, max_depth: float | None
) -> DenseDataset:
    """Integer maps count `scale` steps a metre; floating-point maps are in metres."""
    if not scale > 0:
        raise FastbinError(f"The depth scale must be positive; got {scale}.")
    train, val = _split_pairs(folder, train_split, val_split, "depth")
    read = partial(_read_depth, scale, max_depth)
    return DenseDataset(_samples(train, read), _samples(val, read))


def _split_pairs(folder: Path, train_split: str | None, val_split: str | None, kind: str) -> tuple[Pairs, Pairs]:
    present = (name for name in ("val", "valid", "validation", "test") if (folder / name).is_dir())
    train, val = folder / (train_split or "train"), folder / (val_split or next(present, "val"))
    if train.resolve() == val.resolve():
        raise FastbinError(f"{train} cannot be both the training and the evaluation split.")
    announce(f"Training on {train.name}, scoring on {val.name}.")
    return _pairs(train, kind), _pairs(val, kind)


def _pairs(split: Path, kind: str) -> Pairs:
    if not (split / "images").is_dir() or not (split / kind).is_dir():
        raise FastbinError(f"Expected the folders {split / 'images'} and {split / kind}.")
    images, targets = (
        images_by_stem(split / "images"),
        images_by_stem(split / kind, (*IMAGE_SUFFIXES, ".npy")),
    )
    if not images:
        raise FastbinError(f"{split / 'images'} holds no images.")
    for files, others, place in ((images, targets, kind), (targets, images, "images")):
        if lone := sorted(files.keys() - others.keys()):
            raise FastbinError(
                f"{files[lone[0]]} has no file of the same name in {split / place} ({len(lone)} such in all)."
            )
    return [(image, targets[stem]) for stem, image in images.items()]


def _samples(pairs: Pairs, read_target: Callable[[Path], Tensor]) -> list[DenseSample]:
    return [DenseSample(image, partial(read_target, target), target) for image, target in pairs]


def _read_depth(scale: float, max_depth: float | None, file: Path) -> Tensor:
    values = read_map(file)
    if values.dtype.itemsize == 1 and scale == MILLIMETRES:
        raise FastbinError(f"{file} has 8 bits, which as millimetres end at 0.255 m. Give its --depth-scale.")
    metres = values.astype(np.float32) / (1 if values.dtype.kind == "f" else scale)
    return measured_depth(torch.from_numpy(metres), max_depth)
