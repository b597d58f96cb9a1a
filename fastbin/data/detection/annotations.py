"""What every detection reader produces."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pycocotools import mask as rle
from torch import Tensor

from fastbin.data.images import opened, read_image, upright_size
from fastbin.errors import FastbinError

Outline = list[list[float]] | dict[str, Any]  # COCO's polygons or run lengths
RunLengths = dict[str, Any]
FRACTION_SLACK = 0.02


class Box(NamedTuple):
    """One object as its file gives it."""

    name: str
    corners: tuple[float, float, float, float]
    ignored: bool = False
    outline: Outline | None = None


@dataclass(frozen=True)
class AnnotatedImage:
    image: Path | Tensor
    annotation: Path | None
    size: tuple[int, int] | None
    """Height and width, if the annotation states them."""
    boxes: np.ndarray
    """Left, top, right and bottom edges; the image's corner is at 0, 0."""
    labels: np.ndarray
    """From 1; 0 is the background."""
    ignored: np.ndarray
    """VOC's difficult objects and COCO's crowds."""
    outlines: Sequence[Outline] = ()
    skipped_boxes: int = 0
    bit_depth: int | None = None

    def pixels(self) -> Tensor:
        """Upright RGB: uint8 (3, H, W)."""
        pixels = self.image if isinstance(self.image, Tensor) else read_image(self.image, bit_depth=self.bit_depth)
        height, width = pixels.shape[1:]
        if self.size not in (None, (height, width)):
            assert self.size is not None
            raise FastbinError(
                f"{self.annotation} describes an image of {self.size[1]}x{self.size[0]} pixels, but "
                f"{self.image} has {width}x{height}. Was it resized or rotated after it was labelled?"
            )
        return pixels

    def run_lengths(self) -> list[RunLengths]:
        """Each object's mask in pycocotools' compressed form."""
        assert self.size is not None
        return [_compress(outline, *self.size) for outline in self.outlines]


@dataclass(frozen=True)
class DetectionDataset:
    train: list[AnnotatedImage]
    val: list[AnnotatedImage]
    classes: tuple[str, ...]
    benchmark: Literal["voc", "coco"]
    """Whose rules score the detections."""
    mirror: bool = True
    """Whether a mirrored object keeps its class."""
    split_metadata: dict[str, Any] = field(default_factory=dict)
    """For the model file: the record of both splits' images."""

    @property
    def skipped_boxes(self) -> int:
        return sum(image.skipped_boxes for image in self.train + self.val)


def stated_size(height: Any, width: Any) -> tuple[int, int] | None:
    """None for the placeholders that converters write: nothing, 0 or -1."""
    size = int(float(height or 0)), int(float(width or 0))
    return size if min(size) > 0 else None


def stored_size(image: Path) -> tuple[int, int]:
    """Height and width, from the file's header."""
    with opened(image) as picture:
        return upright_size(picture)


def are_fractions(boxes: Sequence[Box]) -> bool:
    """Whether one image's boxes are shares of its sides. As pixels they would all lie in its first two."""
    corners = [corner for box in boxes for corner in box.corners]
    return all(-1 < corner < 2 for corner in corners) and any(corner % 1 for corner in corners)


def in_pixels(box: Box, height: int, width: int) -> Box:
    """A box given as fractions, with its polygons if they are too."""
    left, top, right, bottom = box.corners
    if max(box.corners) > 1 + FRACTION_SLACK:
        raise ValueError(
            f"a {box.name!r} box is in fractions of the image and reaches to {max(box.corners):.2f}. "
            "If it gives the centre, as YOLO does, convert it to the top left corner"
        )
    outline = box.outline
    if isinstance(outline, list) and all(abs(value) < 2 for polygon in outline for value in polygon):
        outline = [(np.reshape(polygon, (-1, 2)) * (width, height)).ravel().tolist() for polygon in outline]
    return box._replace(corners=(left * width, top * height, right * width, bottom * height), outline=outline)


def in_order(left: float, top: float, right: float, bottom: float) -> tuple[float, float, float, float]:
    """Some tools save a box from where the drag began."""
    if left > right:
        left, right = right, left
    return (left, bottom, right, top) if top > bottom else (left, top, right, bottom)


def annotate(
    image: Path | Tensor,
    annotation: Path | None,
    size: tuple[int, int] | None,
    boxes: Sequence[Box],
    labels: Mapping[str, int],
) -> AnnotatedImage:
    """Leaves out, and counts, the boxes that cover no part of the image."""
    for box in boxes:
        if not all(map(math.isfinite, box.corners)):
            raise FastbinError(f"Cannot read {annotation}: a {box.name!r} box has the corners {box.corners}.")
    kept = [box for box in boxes if _has_area(box, *(size or (math.inf, math.inf)))]
    return AnnotatedImage(
        image,
        annotation,
        size,
        boxes=np.array([box.corners for box in kept], dtype=np.float64).reshape(-1, 4),
        labels=np.array([labels[box.name] for box in kept], dtype=np.int64),
        ignored=np.array([box.ignored for box in kept], dtype=bool),
        outlines=[box.outline for box in kept if box.outline is not None],
        skipped_boxes=len(boxes) - len(kept),
    )


def encode_mask(mask: np.ndarray) -> RunLengths:
    return rle.encode(np.asfortranarray(mask, dtype=np.uint8))


def _has_area(box: Box, height: float, width: float) -> bool:
    left, top, right, bottom = box.corners
    return min(right, width) > max(left, 0) and min(bottom, height) > max(top, 0)


def _compress(outline: Outline, height: int, width: int) -> RunLengths:
    if isinstance(outline, dict):
        return rle.frPyObjects(outline, height, width) if isinstance(outline["counts"], list) else outline
    if not outline:
        return encode_mask(np.zeros((height, width)))
    return rle.merge(rle.frPyObjects(outline, height, width))


@dataclass(frozen=True)
class Detections:
    """What a detector found in one image, in the coordinates and labels of `AnnotatedImage`."""

    boxes: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    masks: Sequence[RunLengths] | None = None
