"""Decoding a whole split of small images, once."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fastbin.data.cache import cache_path, load_arrays, save_arrays
from fastbin.data.images import UnreadableImageError, to_pixels, upright_rgb
from fastbin.data.preprocessing import Preprocessing
from fastbin.data.sources.base import ArrayImages, ImageSource, fingerprint
from fastbin.data.splits import Split

WORTH_CACHING = 5000
FIT_CHUNK = 1024


@dataclass(frozen=True)
class SmallImages:
    pixels: Tensor
    """uint8 (N, H, W, 3). Unreadable images are black."""
    unreadable: dict[int, str]


def load_small(
    split: Split, size: tuple[int, int], fit: Preprocessing | None, bit_depth: int | None
) -> SmallImages | None:
    """A split whose images are mostly of `size`, as stored or after `fit`. None if they do not stack."""
    stored, usual = _stored_pixels(split, size, bit_depth)
    pixels = torch.from_numpy(stored)
    if fit is not None and (size != (fit.size, fit.size) or fit.crop < 1):
        pixels = torch.empty(len(split), fit.size, fit.size, 3, dtype=torch.uint8)
        for fitted, chunk in zip(pixels.split(FIT_CHUNK), torch.from_numpy(stored).split(FIT_CHUNK), strict=True):
            fitted.copy_(fit.fit(chunk.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
    unreadable = {}
    for index in np.flatnonzero(~usual).tolist():
        try:
            with split.source.open(int(split.rows[index])) as image:
                odd = to_pixels(upright_rgb(image, bit_depth)) if fit is None else fit.decode(image)
        except UnreadableImageError as error:
            unreadable[index] = str(error)
            continue
        if fit is None:
            return None
        pixels[index] = odd.permute(1, 2, 0)
    return SmallImages(pixels, unreadable)


def _stored_pixels(split: Split, size: tuple[int, int], bit_depth: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The pixels, and which images were readable and of `size`. Large folders go through the cache."""
    source, rows = split.source, split.rows
    if isinstance(source, ArrayImages):
        return source.pixels[rows], np.ones(len(rows), bool)
    if source.location is None or len(source) < WORTH_CACHING:
        return _decode_rows(source, rows, size, bit_depth)
    path = cache_path(source.location, "pixels")
    is_small_part = 2 * len(rows) < len(source)
    if is_small_part and not path.exists():
        return _decode_rows(source, rows, size, bit_depth)
    stamp = f"{fingerprint(source.files())} {size} {bit_depth}"
    arrays = load_arrays(path, stamp)
    if arrays is None:
        if is_small_part:
            return _decode_rows(source, rows, size, bit_depth)
        pixels, usual = _decode_rows(source, np.arange(len(source)), size, bit_depth)
        arrays = {"pixels": pixels, "usual": usual}
        save_arrays(path, arrays, stamp)
    return arrays["pixels"][rows], arrays["usual"][rows]


def _decode_rows(
    source: ImageSource, rows: np.ndarray, size: tuple[int, int], bit_depth: int | None
) -> tuple[np.ndarray, np.ndarray]:
    pixels, usual = np.zeros((len(rows), *size, 3), np.uint8), np.zeros(len(rows), bool)
    for index, row in enumerate(rows.tolist()):
        try:
            with source.open(row) as image:
                if (rgb := upright_rgb(image, bit_depth)).size == size[::-1]:
                    pixels[index], usual[index] = np.asarray(rgb), True
        except UnreadableImageError:
            continue  # tried again on every run, so that a passing fault is not cached
    return pixels, usual
