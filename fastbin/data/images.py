"""The one place where image files become pixels."""

import io
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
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

# By EXIF orientation. Pillow's exif_transpose also rewrites the EXIF block, and fails on odd ones.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = frozenset(TURNS[orientation] for orientation in (5, 6, 7, 8))

ImageFile = str | os.PathLike[str] | bytes


class UnreadableImageError(FastbinError):
    """A file that is missing, damaged or not an image."""


@contextmanager
def opened(file: ImageFile, name: str | None = None) -> Iterator[Image.Image]:
    """An image with only its header read. A failure to decode it within the block names the file."""
    name = name or ("the image" if isinstance(file, bytes) else os.fspath(file))
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink or remove it."
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # Pillow's, about damaged EXIF data and large images
            Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise FastbinError(too_large)
            yield image
    except FastbinError:
        raise
    except Image.DecompressionBombError:
        raise FastbinError(too_large) from None
    except UnidentifiedImageError:
        raise UnreadableImageError(f"Cannot read {name}: not an image in a supported format.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        raise UnreadableImageError(f"Cannot read {name}: {error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """Decode to what a viewer shows: EXIF orientation applied, 8-bit RGB, transparency over white."""
    image.load()
    if (turn := exif_turn(image)) is not None:
        image = image.transpose(turn)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit values at 255
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width that `upright_rgb` will give."""
    if image.format == "TIFF":  # Pillow turns these itself as it loads them, and then drops the tag
        image.load()
    return image.size if exif_turn(image) in SIDEWAYS else (image.height, image.width)


def decode_reduced(image: Image.Image, factor: float) -> Image.Image:
    """`upright_rgb`, but a JPEG is decoded at 1/2, 1/4 or 1/8 size if that shrinks it by at most `factor`."""
    if factor >= 2:
        image.draft(None, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    return upright_rgb(image)


def to_pixels(image: Image.Image) -> Tensor:
    """An RGB image as uint8 (3, height, width), channels last in memory."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_image(file: ImageFile, name: str | None = None) -> Tensor:
    """A path, or a file's bytes, as upright RGB: uint8 (3, height, width). Errors call it `name`."""
    with opened(file, name) as image:
        return to_pixels(upright_rgb(image))
