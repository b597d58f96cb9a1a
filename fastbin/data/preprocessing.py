"""The description of a model's input, saved with the model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from fastbin.data.images import ImageFile, opened, to_pixels, upright_rgb
from fastbin.errors import FastbinError, unknown_choice
from fastbin.models.conversion.convert import kind_of

INTERPOLATIONS = ("bilinear", "bicubic")
UNSTATED_BIT_DEPTH = 16
"""What a saved description without a bit depth means."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side to `size / crop`, take the central `size` square, scale to 0-1, normalise."""

    size: int = 224
    crop: float = 0.875
    interpolation: str = "bicubic"
    mean: tuple[float, ...] = IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = IMAGENET_DEFAULT_STD
    bit_depth: int | None = None
    """The bits in use in 16-bit files, such as 12. None if the model has seen no such files."""

    def __post_init__(self) -> None:
        if self.size < 1:
            raise FastbinError(f"The image size must be positive; got {self.size}.")
        if not 0 < self.crop <= 1:
            raise FastbinError(f"The central crop must be a share above 0 and at most 1; got {self.crop}.")
        if self.interpolation not in INTERPOLATIONS:
            raise unknown_choice("interpolation", self.interpolation, INTERPOLATIONS)
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise FastbinError(f"Need three means and three positive deviations; got {self.mean}, {self.std}.")
        if self.bit_depth is not None and self.bit_depth not in range(8, 33):
            raise FastbinError(f"The bit depth must be from 8 to 32; got {self.bit_depth}.")

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self) | {"mean": list(self.mean), "std": list(self.std)}
        return {name: value for name, value in fields.items() if (name, value) != ("bit_depth", UNSTATED_BIT_DEPTH)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        try:
            colours = {name: tuple(fields[name]) for name in ("mean", "std")}
            return cls(**{"bit_depth": UNSTATED_BIT_DEPTH, **fields, **colours})
        except (KeyError, TypeError):
            raise FastbinError(f"Not a description of preprocessing: {fields!r}.") from None

    @classmethod
    def for_model(cls, model: nn.Module) -> Self:
        """What was saved with the model, or else what timm lists for it."""
        if saved := getattr(model, "metadata", {}).get("preprocessing"):
            return cls.from_json(saved)
        listed = getattr(model, "pretrained_cfg", {})
        return cls(
            size=listed["input_size"][-1] if "input_size" in listed else cls.size,
            crop=min(listed.get("crop_pct", cls.crop), 1.0),
            interpolation="bilinear" if listed.get("interpolation") == "bilinear" else "bicubic",
            mean=tuple(listed.get("mean", cls.mean)),
            std=tuple(listed.get("std", cls.std)),
        )

    def resize(self, images: Tensor, height: int, width: int) -> Tensor:
        """Antialiased resize of uint8 (N, 3, H, W) on the CPU, where torch has a SIMD path for it."""
        if images.shape[-2:] == (height, width):
            return images
        return F.interpolate(images, (height, width), mode=self.interpolation, antialias=True)

    def fit(self, images: Tensor) -> Tensor:
        """Resize and centre-crop uint8 (N, 3, H, W) on the CPU."""
        height, width = images.shape[-2:]
        short, target = min(height, width), int(self.size / self.crop)
        # Resizing all of a very thin image would take memory without bound, for parts that are cut off.
        images = _centre(images, min(height, 8 * short), min(width, 8 * short))
        height, width = images.shape[-2:]
        images = self.resize(images, target * height // short, target * width // short)
        return _centre(images, self.size, self.size)

    def decode(self, image: Image.Image) -> Tensor:
        """An opened image as uint8 (3, size, size). Decoded in full, so that any library can reproduce it."""
        return self.fit(to_pixels(upright_rgb(image, self.bit_depth))[None])[0]

    def read(self, file: ImageFile) -> Tensor:
        """An image file as the model's input: float32 (3, size, size)."""
        with opened(file) as image:
            return Normalize(self)(self.decode(image)[None])[0]


def check_preprocessing_known(model: nn.Module, source: object) -> None:
    """A graph has no timm configuration for `Preprocessing.for_model` to fall back on."""
    if kind_of(model) == "onnx" and "preprocessing" not in getattr(model, "metadata", {}):
        raise FastbinError(f"{source} does not say how its images are prepared, so its answers could be wrong.")


def _centre(images: Tensor, height: int, width: int) -> Tensor:
    top, left = round((images.shape[-2] - height) / 2), round((images.shape[-1] - width) / 2)
    return images[..., top : top + height, left : left + width]


class Normalize:
    """Pixels from 0 to 255 to a model's input. The constants are on the device before any graph capture."""

    def __init__(self, preprocessing: Preprocessing, device: torch.device | str = "cpu") -> None:
        mean, std = torch.tensor([preprocessing.mean, preprocessing.std], device=device).view(2, 1, 3, 1, 1)
        self.scale, self.offset = 1 / (255 * std), -mean / std

    def __call__(self, pixels: Tensor) -> Tensor:
        if pixels.is_cpu and pixels.dtype == torch.uint8:  # mixed types would allocate a second float batch
            pixels = pixels.to(torch.float32, memory_format=torch.channels_last)
            return torch.addcmul(self.offset, pixels, self.scale, out=pixels)
        return torch.addcmul(self.offset, pixels, self.scale).contiguous(memory_format=torch.channels_last)
