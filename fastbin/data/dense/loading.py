"""From an image and its per-pixel target to a training crop or an evaluation pair."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastbin.data.dense.samples import VOID, DenseSample

PADDING_GREY = 116


def evaluation_sample(sample: DenseSample) -> dict[str, Any]:
    """Both at their own size: predictions are scaled to the target, never the reverse."""
    image, target = sample()
    return {"images": image, "targets": target}


@dataclass(frozen=True)
class TrainingCrop:
    """A random square of the image at a random zoom. Where it overhangs, the target is void or missing."""

    image_size: int | None
    """The short side at a zoom of 1; None keeps each image's own."""
    crop_size: int
    zoom: float
    mirror: bool

    def __call__(self, sample: DenseSample) -> dict[str, Any]:
        image, target = sample()
        zoom = math.exp(math.log(self.zoom) * (2 * torch.rand(()).item() - 1))
        scale = zoom * (self.image_size / min(target.shape) if self.image_size else 1)
        # Cutting first keeps the cost independent of the image's size.
        rows, columns = (_window(side, self.crop_size / scale) for side in target.shape)
        image, target = image[:, rows, columns], target[rows, columns]
        size = [min(max(round(side * scale), 1), self.crop_size) for side in target.shape]
        is_depth = target.is_floating_point()
        image = F.interpolate(image[None], size, mode="bilinear", antialias=True)[0]
        # Nearest, so that no class or depth is blended with another or with a gap.
        target = F.interpolate(target[None, None].float(), size, mode="nearest-exact")[0, 0].to(target.dtype)
        if is_depth:
            target = target / zoom  # what looks twice as large is half as far
        if self.mirror and torch.rand(()) < 0.5:
            image, target = image.flip(-1), target.flip(-1)
        return {
            "images": self._pad(image, PADDING_GREY),
            "targets": self._pad(target, 0 if is_depth else VOID),
        }

    def _pad(self, x: Tensor, value: int) -> Tensor:
        return F.pad(x, (0, self.crop_size - x.shape[-1], 0, self.crop_size - x.shape[-2]), value=value)


def _window(side: int, length: float) -> slice:
    whole = min(math.ceil(length), side)
    start = int(torch.randint(side - whole + 1, ()))
    return slice(start, start + whole)
