"""From a stored image to the uint8 pixels that go to the device."""

import numpy as np
import torch
from torch import Tensor

from fastbin.data.crops import random_boxes
from fastbin.data.images import to_pixels, upright_rgb
from fastbin.data.preprocessing import Preprocessing
from fastbin.data.sources.base import ImageSource


def decode(source: ImageSource, row: int) -> Tensor:
    """uint8 (1, 3, H, W)."""
    with source.open(row) as image:
        return to_pixels(upright_rgb(image))[None]


def decode_boxes(
    source: ImageSource, row: int, preprocessing: Preprocessing, area: tuple[float, float], draws: np.ndarray
) -> list[Tensor]:
    """One random resized crop, uint8 (1, 3, size, size), for each row of uniform `draws`."""
    pixels, size = decode(source, row), preprocessing.size
    boxes = random_boxes(torch.from_numpy(draws), *pixels.shape[-2:], area).int().tolist()
    return [preprocessing.resize(pixels[..., y : y + h, x : x + w], size, size) for y, x, h, w in boxes]
