"""The one place where image files become pixels."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from fastbin.errors import FastbinError

MAX_PIXELS = 80_000_000
# Pillow knows more formats, but hands some of them (EPS) to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF", "JPEG2000", "AVIF")
# HEIC is listed although Pillow cannot decode it: such photos are then reported instead of overlooked.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for group in ("jpg jpeg jpe jfif png webp bmp gif", "ppm pgm pbm pnm tif tiff jp2 avif heic heif")
    for suffix in group.split()
)

ImageFile = str | os.PathLike[str] | bytes


class UnreadableImageError(FastbinError):
    """A file that is missing, damaged or not an image."""


@contextmanager
def opened(file: ImageFile, name: str) -> Iterator[Image.Image]:
    """An image with only its header read. A failure to decode it within the block names the file."""
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's, about damaged EXIF data and large images
            with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise FastbinError(too_large)
                yield image
    except FastbinError:
        raise
    except Image.DecompressionBombError:
        raise FastbinError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(f"Cannot read {name}: not an image in a supported format.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise UnreadableImageError(f"Cannot read {name}: {error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decode to what a viewer shows: EXIF orientation applied, 8-bit RGB, transparency over white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pixels(image: Image.Image) -> Tensor:
    """An RGB image as uint8 (3, height, width), channels last in memory."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_image(file: ImageFile, name: str | None = None) -> Tensor:
    """A path, or a file's bytes, as upright RGB: uint8 (3, height, width). Errors call it `name`."""
    with opened(file, name or ("the image" if isinstance(file, bytes) else os.fspath(file))) as image:
        return to_pixels(upright_rgb(image))
