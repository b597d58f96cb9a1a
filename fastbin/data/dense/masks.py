"""From the values in a set of masks to its classes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastbin.data.dense.class_list import are_grey_levels, read_class_list
from fastbin.data.dense.maps import read_map
from fastbin.data.dense.samples import VOID
from fastbin.data.notices import announce
from fastbin.errors import FastbinError

MASK_VALUES = 1 << 16
MOST_CLASSES = 4096
WHITE = 255
NEARLY_WHITE = range(200, WHITE + 1)  # a thin shape that was shrunk no longer reaches white
UNLISTED = VOID - 1
SAMPLED_MASKS = 500  # where classes.txt names the classes; any other value is refused when its mask is read
# Of CamVid's edge pixels 1-5% lie between their neighbours' values, and 25-43% after a smooth resize.
BLENDED_SHARE, LEAST_STEPS = 0.15, 200
LEAST_BLENDS = 3  # one or two thin values between others may be outlines that somebody drew


@dataclass(frozen=True)
class MaskClasses:
    names: tuple[str, ...]
    table: np.ndarray
    """For each mask value: its class, VOID or UNLISTED."""
    white: int
    """The value that a 1-bit picture's white stands for."""

    def read(self, file: Path) -> Tensor:
        """The class of each pixel: int16 (H, W)."""
        values = self._values(file)
        mask = self.table[values]
        if (mask == UNLISTED).any():
            raise FastbinError(
                f"{file} holds the value {values[mask == UNLISTED][0]}, which is neither a line of classes.txt "
                "(counted from 0) nor the void label (--void-label)."
            )
        return torch.from_numpy(mask)

    def require_two(self, files: Iterable[Path]) -> None:
        seen = set()
        for file in files:
            seen.update(self.table[np.unique(self._values(file))].tolist())
            if len(seen - {VOID}) > 1:
                return
        raise FastbinError(f"The training masks, such as {file}, hold fewer than 2 classes besides the void label.")

    def _values(self, file: Path) -> np.ndarray:
        values = _mask_values(file)
        return values * np.uint16(self.white) if values.dtype == bool else values


def mask_classes(folder: Path, masks: Sequence[Path], void: int | None) -> MaskClasses:
    """The classes that classes.txt names, or else one for each value in the masks."""
    if void is not None and not 0 <= void < MASK_VALUES:
        raise FastbinError(f"The void label must be from 0 to {MASK_VALUES - 1}; got {void}.")
    listing = folder / "classes.txt"
    found = _Census()
    for file in masks[:: len(masks) // SAMPLED_MASKS + 1 if listing.exists() else 1]:
        found.add(file)
    if found.blended and not (found.solid <= {0, WHITE} and max(found.values) in NEARLY_WHITE):
        raise FastbinError(
            f"{found.blended} has blended values along its edges, which would pass for other classes. "
            "Resize masks from their originals with nearest-neighbour interpolation, and never save them as JPEG."
        )
    values = {0, WHITE} if found.blended else found.values
    white = WHITE if values - {0} == {WHITE} else 1
    values = values | ({0, white} if found.has_bilevel else set())
    if void == WHITE and values == {0, 1, WHITE} and not found.has_one_with_white and not listing.exists():
        raise FastbinError(
            f"Some masks of {folder} hold 0 and 1, and others 0 and 255, so 255 may be the object or void. "
            "Save them all alike. If 255 is void, name the values 0 and 1 in a classes.txt."
        )
    keeps_white = void == WHITE and _white_is_a_class(values)
    values = values if keeps_white else values - {void}
    names = read_class_list(listing, values) if listing.exists() else {value: str(value) for value in sorted(values)}
    if void == WHITE and WHITE in names and (keeps_white or WHITE + 1 in names):
        void = None
    names = {value: name for value, name in names.items() if value != void}
    if not 2 <= len(names) <= MOST_CLASSES:
        raise FastbinError(f"Segmentation needs 2 to {MOST_CLASSES} classes, and {folder} has {len(names)}.")
    announce(f"The masks hold {len(names)} classes; the void label is {void} (--void-label).")
    table = np.full(MASK_VALUES, UNLISTED, np.int16)
    table[list(names)] = range(len(names))
    if found.blended:
        table[: WHITE + 1] = np.repeat(table[[0, WHITE]], (WHITE + 1) // 2)
    if void is not None:
        table[void] = VOID
    return MaskClasses(tuple(names.values()), table, white)


def _white_is_a_class(values: set[int]) -> bool:
    """255 is void only beside classes that are counted from 0 and end below it."""
    return WHITE in values and (are_grey_levels(values) or {WHITE - 1, WHITE + 1} <= values)


@dataclass
class _Census:
    """What a set of masks holds."""

    values: set[int] = field(default_factory=set)
    solid: set[int] = field(default_factory=set)
    """The values that fill areas."""
    with_new_values: Path | None = None
    """A mask whose edges hold many values that fill no area."""
    steps: Counter[int] = field(default_factory=Counter)
    """For each value, its pixels that lie strictly between two neighbours."""
    edges: int = 0
    last: Path | None = None
    has_bilevel: bool = False
    has_one_with_white: bool = False

    @property
    def blended(self) -> Path | None:
        """A mask that was resized as photos are. Between classes 1 and 9, the blends pass for classes 2 to 8."""
        steps = self.steps.total()
        is_spread = sum(count > steps / 20 for count in self.steps.values()) >= LEAST_BLENDS
        is_usual = steps > max(BLENDED_SHARE * self.edges, LEAST_STEPS) and is_spread
        return self.with_new_values or (self.last if is_usual else None)

    def add(self, file: Path) -> None:
        mask = _mask_values(file)
        if mask.dtype == bool:
            self.has_bilevel = True
            return
        present = np.flatnonzero(np.bincount(mask.ravel()))
        self.values.update(present.tolist())
        self.has_one_with_white |= 1 in present and WHITE in present
        inner, around = mask[1:-1, 1:-1], (mask[:-2, 1:-1], mask[2:, 1:-1], mask[1:-1, :-2], mask[1:-1, 2:])
        is_flat = np.logical_and.reduce([inner == neighbour for neighbour in around])
        is_step = _between(inner, *around[:2]) | _between(inner, *around[2:])
        count, flat, steps = (
            np.bincount(pixels, minlength=present[-1] + 1) for pixels in (inner.ravel(), inner[is_flat], inner[is_step])
        )
        self.solid.update(np.flatnonzero(2 * flat > count).tolist())
        if flat.sum() <= inner.size / 20:  # noise is no blend
            return
        blends = np.count_nonzero((2 * steps > count) & (10 * flat < count))
        if blends >= max(LEAST_BLENDS, len(present) / 2):
            self.with_new_values = self.with_new_values or file
        self.steps.update(dict(zip(present.tolist(), steps[present].tolist(), strict=True)))
        self.edges, self.last = self.edges + inner.size - int(flat.sum()), file


def _between(values: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (np.minimum(before, after) < values) & (values < np.maximum(before, after))


def _mask_values(file: Path) -> np.ndarray:
    """uint16, or booleans for a 1-bit picture."""
    values = read_map(file)
    if values.dtype == bool:
        return values
    if values.dtype != np.uint8 and not ((values >= 0) & (values < np.int32(MASK_VALUES)) & (values % 1 == 0)).all():
        raise FastbinError(f"{file} must hold whole numbers from 0 to {MASK_VALUES - 1}.")
    return values.astype(np.uint16)
