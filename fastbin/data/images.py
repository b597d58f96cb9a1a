"""The one place where image files become pixels."""

import io
import math
import os
import re
import sys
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

SATURATED = 65535  # hot pixels and "no data" marks, which say nothing of the scale
CLIPPED_SHARE = 0.01
_DEEP_COLOUR = re.compile("(RGB[AX]?|LA);16([BLN])")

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
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, IndexError) as error:
        raise UnreadableImageError(f"Cannot read {name}: {error}") from None


def is_deep(image: Image.Image) -> bool:
    """Whether an image that is not yet decoded stores integers of more than 8 bits."""
    return image.mode.startswith("I") or _deep_colour(image) is not None


def deep_values(image: Image.Image) -> np.ndarray:
    """The stored numbers of such an image, without alpha: (H, W) or (H, W, 3). EXIF orientation is not applied."""
    if (layout := _deep_colour(image)) is None:
        values = np.asarray(image)
        if values.min() < 0:
            raise ValueError("it has negative pixels, for which no black is defined; shift them to start at 0")
        return values
    # Pillow keeps only the upper byte of a colour. Told the opposite byte order, it keeps the lower.
    channels, order = layout.groups()
    is_big_endian = order == "B" or (order == "N" and sys.byteorder == "big")
    opposite = "RGBA" if channels == "LA" else f"{channels};16{'L' if is_big_endian else 'B'}"
    file = image.fp  # type: ignore[attr-defined]
    file.seek(0)
    with Image.open(io.BytesIO(file.read()), formats=FORMATS) as again:
        again.tile = [
            tile._replace(args=opposite if isinstance(tile.args, str) else (opposite, *(tile.args or ())[1:]))
            for tile in again.tile
        ]
        lower = np.asarray(again)[..., slice(1, 2) if channels == "LA" else slice(3)]
    return np.asarray(image)[..., :3].astype(np.uint16) << 8 | lower


def significant_bits(values: np.ndarray) -> int:
    """How many bits the brightest value needs; at least 8."""
    return max(int(values.max(where=values != SATURATED, initial=0)).bit_length(), 8)


def _deep_colour(image: Image.Image) -> re.Match[str] | None:
    if image.format not in ("PNG", "TIFF") or not (tiles := getattr(image, "tile", None)):
        return None
    arguments = tiles[0].args
    return _DEEP_COLOUR.fullmatch(arguments if isinstance(arguments, str) else arguments[0])


def _to_8_bits(values: np.ndarray, bit_depth: int | None) -> np.ndarray:
    if bit_depth is None:
        bit_depth = 16
        if (bits := significant_bits(values)) < bit_depth - 1 and values.any(where=values != SATURATED):
            raise ValueError(
                f"it fills only {bits} of its 16 bits, and no scale for such files came with the model. "
                "Save it with 8 bits, or give a bit_depth"
            )
    scaled = values >> (bit_depth - 8)
    if ((scaled > 255) & (values != SATURATED)).mean() > CLIPPED_SHARE:
        raise ValueError(f"it has {significant_bits(values)}-bit pixels, and the model's scale has {bit_depth}")
    return scaled.clip(max=255).astype(np.uint8)


def upright_rgb(image: Image.Image, bit_depth: int | None = None) -> Image.Image:
    """Decode to what a viewer shows: EXIF orientation applied, 8-bit RGB, transparency over white.

    In a file of more than 8 bits, the largest number of `bit_depth` bits is white.
    """
    scaled = Image.fromarray(_to_8_bits(deep_values(image), bit_depth)) if is_deep(image) else None
    image.load()
    turn = exif_turn(image)
    if scaled is not None:
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
        image = scaled
    if turn is not None:
        image = image.transpose(turn)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def exif_turn(image: Image.Image) -> Image.Transpose | None:
    return TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width that `upright_rgb` will give."""
    if image.format == "TIFF":  # Pillow turns these itself, and gives their upright size from the start
        return image.height, image.width
    # A PNG is decoded to find a late EXIF block, and that would lose the lower bytes of its colours.
    turn = None if _deep_colour(image) and "exif" not in image.info else exif_turn(image)
    return image.size if turn in SIDEWAYS else (image.height, image.width)


def decode_reduced(image: Image.Image, factor: float, bit_depth: int | None = None) -> Image.Image:
    """`upright_rgb`, but a JPEG is decoded at 1/2, 1/4 or 1/8 size if that shrinks it by at most `factor`."""
    if factor >= 2:
        image.draft(None, (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    return upright_rgb(image, bit_depth)


def to_pixels(image: Image.Image) -> Tensor:
    """An RGB image as uint8 (3, height, width), channels last in memory."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_image(file: ImageFile, name: str | None = None, bit_depth: int | None = None) -> Tensor:
    """A path, or a file's bytes, as upright RGB: uint8 (3, height, width).

    Args:
        name: What errors call the image.
        bit_depth: The bits in use in a 16-bit file. With None, a file that would come out dark is refused.
    """
    with opened(file, name) as image:
        return to_pixels(upright_rgb(image, bit_depth))
