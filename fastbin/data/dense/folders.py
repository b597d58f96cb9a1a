"""Plain folders: SPLIT/images beside SPLIT/masks or SPLIT/depth, paired by name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastbin.data.dense.samples import VOID, DenseDataset, DenseSample, measured_depth
from fastbin.data.images import IMAGE_SUFFIXES, exif_turn, opened, read_image
from fastbin.data.notices import announce
from fastbin.data.paired import images_by_stem, naming_file
from fastbin.errors import FastbinError

MASK_VALUES = 1 << 16
MOST_CLASSES = 4096
Pairs = list[tuple[Path, Path]]


def read_mask_folders(folder: Path, train_split: str | None, val_split: str | None, void: int | None) -> DenseDataset:
    """Line i of classes.txt names mask value i. Without that file each value that occurs is a class."""
    train, val = _split_pairs(folder, train_split, val_split, "masks")
    _require_one_palette([mask for _, mask in train + val])
    if not _holds_two_classes(train, void):
        raise FastbinError(
            f"The training masks of {folder} hold fewer than 2 classes besides the void label {void}. If {void} marks "
            "a class, as in black and white masks, pass --void-label None and remove any classes.txt."
        )
    listing = folder / "classes.txt"
    if listing.exists():
        with naming_file(listing):
            lines = listing.read_text(encoding="utf-8-sig").rstrip().splitlines()
        names = {value: line.strip() or str(value) for value, line in enumerate(lines) if value != void}
    else:
        values = {value for _, mask in train + val for value in np.unique(_mask_values(mask)).tolist()}
        names = {value: str(value) for value in sorted(values - {void})}
        announce(f"The masks hold {len(names)} classes besides the void label, which is {void} (--void-label).")
    if not 2 <= len(names) <= MOST_CLASSES:
        raise FastbinError(f"Segmentation needs 2 to {MOST_CLASSES} classes, and {folder} has {len(names)}.")
    classes = np.full(MASK_VALUES, VOID - 1, dtype=np.int16)
    classes[list(names)] = range(len(names))
    if void is not None:
        if not 0 <= void < MASK_VALUES:
            raise FastbinError(f"The void label must be from 0 to {MASK_VALUES - 1}; got {void}.")
        classes[void] = VOID
    read = partial(_read_mask, classes)
    return DenseDataset(_samples(train, read), _samples(val, read), tuple(names.values()))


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
    return [partial(_read_pair, image, target, read_target) for image, target in pairs]


def _read_pair(image_file: Path, target_file: Path, read_target: Callable[[Path], Tensor]) -> tuple[Tensor, Tensor]:
    image, target = read_image(image_file), read_target(target_file)
    if image.shape[1:] != target.shape:
        raise FastbinError(
            f"{target_file} has {target.shape[1]}x{target.shape[0]} pixels, but {image_file} has "
            f"{image.shape[2]}x{image.shape[1]}."
        )
    return image, target


def _read_mask(classes: np.ndarray, file: Path) -> Tensor:
    values = _mask_values(file)
    mask = classes[values]
    if (mask < VOID).any():
        raise FastbinError(
            f"{file} holds the value {values[mask < VOID][0]}, which is neither a line of classes.txt "
            "(counted from 0) nor the void label (--void-label)."
        )
    return torch.from_numpy(mask)


def _mask_values(file: Path) -> np.ndarray:
    values = _one_channel(file)
    if not ((values >= 0) & (values < np.int32(MASK_VALUES)) & (values % 1 == 0)).all():
        raise FastbinError(f"{file} must hold whole numbers from 0 to {MASK_VALUES - 1}.")
    return values.astype(np.uint16)


def _read_depth(scale: float, max_depth: float | None, file: Path) -> Tensor:
    values = _one_channel(file)
    metres = values.astype(np.float32) / (1 if values.dtype.kind == "f" else scale)
    return measured_depth(torch.from_numpy(metres), max_depth)


def _colour_palette(image: Image.Image) -> bytes:
    """Empty if the image has none, or one of greys only. Trailing black entries are padding."""
    entries = bytes(image.getpalette() or ()) if image.mode == "P" else b""
    return b"" if entries[::3] == entries[1::3] == entries[2::3] else entries.rstrip(b"\0")


def _require_one_palette(masks: list[Path]) -> None:
    """With a palette for each file, an index would stand for another class in each."""
    longest, its_file = b"", masks[0]
    for file in masks:
        if file.suffix.lower() == ".npy":
            continue
        with opened(file, str(file)) as image:
            palette = _colour_palette(image)
        if not (longest.startswith(palette) or palette.startswith(longest)):
            raise FastbinError(f"{file} and {its_file} have different palettes. Save all masks with the same one.")
        if len(palette) > len(longest):
            longest, its_file = palette, file


def _holds_two_classes(pairs: Pairs, void: int | None) -> bool:
    seen: set[int] = set()
    for _, mask in pairs:
        seen.update(np.unique(_mask_values(mask)).tolist())
        if len(seen - {void}) > 1:
            return True
    return False


def _one_channel(file: Path) -> np.ndarray:
    """The stored numbers: a colour palette's indices, not its colours."""
    if file.suffix.lower() == ".npy":
        with naming_file(file):
            values = np.load(file, allow_pickle=False)
    else:
        with opened(file, str(file)) as image:
            if image.format in ("JPEG", "MPO"):
                raise FastbinError(f"{file} is a JPEG, whose compression changes the values. Save it as PNG.")
            image.load()
            # PNG optimisers turn grey pictures into palettes of greys, in any order.
            plain = image.convert("L") if image.mode == "P" and not _colour_palette(image) else image
            turn = exif_turn(image)
            values = np.array(plain if turn is None else plain.transpose(turn))
            values = values[..., :-1] if image.mode.endswith("A") else values
    if values.ndim == 3 and (values == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise FastbinError(f"{file} must hold one number for each pixel, not a colour. Save it as a grey PNG.")
    # A 1-bit picture's white is stored as the byte 255, which must not pass for the void label.
    return np.where(values, 1, 0) if values.dtype == bool else values
