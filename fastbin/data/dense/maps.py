"""Files that hold one number for each pixel."""

from pathlib import Path

import numpy as np
from PIL import Image

from fastbin.data.images import deep_values, exif_turn, is_deep, opened
from fastbin.data.paired import naming_file
from fastbin.errors import FastbinError


def read_map(file: Path) -> np.ndarray:
    """The stored numbers, (H, W): a colour palette's indices, not its colours. A 1-bit picture gives booleans."""
    if file.suffix.lower() == ".npy":
        with naming_file(file):
            values = np.load(file, allow_pickle=False)
    else:
        with opened(file, str(file)) as image:
            if image.format in ("JPEG", "MPO"):
                raise FastbinError(f"{file} is a JPEG, whose compression changes the values. Save it as PNG.")
            if is_deep(image) and image.mode.startswith("RGB"):
                image = Image.fromarray(_one_channel(deep_values(image), file))
            image.load()
            # PNG optimisers turn grey pictures into palettes of greys, in any order.
            plain = image.convert("L") if image.mode == "P" and not _colour_palette(image) else image
            turn = exif_turn(image)
            values = np.array(plain if turn is None else plain.transpose(turn))
            values = values[..., :-1] if image.mode.endswith("A") else values
    return _one_channel(values, file)


def _one_channel(values: np.ndarray, file: Path) -> np.ndarray:
    if values.ndim == 3 and (values == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise FastbinError(f"{file} must hold one number for each pixel, not a colour. Save it as a grey PNG.")
    return values != 0 if values.dtype == bool else values  # Pillow's True is the byte 255


def _colour_palette(image: Image.Image) -> bytes:
    """Empty if the image has none, or one of greys only. Trailing black entries are padding."""
    entries = bytes(image.getpalette() or ()) if image.mode == "P" else b""
    return b"" if entries[::3] == entries[1::3] == entries[2::3] else entries.rstrip(b"\0")


def require_one_palette(masks: list[Path]) -> None:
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
