"""The one scale of a data set whose files have 16 bits: cameras and scanners fill only 8 to 14 of them."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from fastbin.data.images import UnreadableImageError, deep_values, is_deep, significant_bits
from fastbin.data.sources.base import ImageSource
from fastbin.data.survey import survey

PROBED_IMAGES = 256
SPARE_BITS = 2  # a model keeps its scale on darker data while 64 grey levels are left


def measure_bit_depth(source: ImageSource, rows: np.ndarray) -> int | None:
    """The bits that the brightest of these images needs. None if a sample of them has only 8-bit files."""
    probed = rows[:: len(rows) // PROBED_IMAGES + 1].tolist()
    if not any(_is_deep(source, row) for row in probed):
        return None
    return int(survey(source, rows, _bits, "depths").max()) or None


def deepest(bit_depths: Iterable[int | None]) -> int | None:
    return max(filter(None, bit_depths), default=None)


def bit_depth_to_train(saved: int | None, measured: int | None) -> int | None:
    """The scale that a model was trained with if it suits the new data, or else that of the data."""
    if saved is None or measured is None:
        return saved or measured
    return saved if measured <= saved <= measured + SPARE_BITS else measured


def _is_deep(source: ImageSource, row: int) -> bool:
    with suppress(UnreadableImageError), source.open(row) as image:
        return is_deep(image)
    return False


def _bits(source: ImageSource, row: int) -> tuple[int]:
    with suppress(UnreadableImageError), source.open(row) as image:
        if is_deep(image):
            return (significant_bits(deep_values(image)),)
    return (0,)
