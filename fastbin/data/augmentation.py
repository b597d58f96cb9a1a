"""How training images vary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fastbin.data.batches import Batch
from fastbin.data.crops import DRAWS_PER_BOX, random_boxes, random_flips, random_shifts, resized_crops
from fastbin.data.preprocessing import Normalize, Preprocessing
from fastbin.errors import FastbinError


@dataclass(frozen=True)
class Augmentation:
    """The steps, in this order. With none of them an image is treated as in evaluation."""

    area: tuple[float, float] | None = None
    """Resize a random box with this share of the image's area, instead of taking the centre."""
    shift: int = 0
    """Move the image by up to this many pixels (pad and crop)."""
    flip: bool = False
    effects: Callable[[Tensor], Tensor] | None = None
    """Runs on the device, from and to float (N, 3, size, size) between 0 and 1: jitter, blur, erasing."""
    views: int = 1
    """Independent views of each image. Prepared images are (views * batch, 3, size, size), view by view."""

    def __post_init__(self) -> None:
        if self.area is not None and not 0 < self.area[0] <= self.area[1] <= 1:
            raise FastbinError(f"A crop's area must be a range above 0 and at most 1; got {self.area}.")
        if self.shift < 0 or self.views < 1:
            raise FastbinError(f"Need shift >= 0 and views >= 1; got {self.shift} and {self.views}.")


class DeviceStage:
    """The part of an augmentation that runs on the device, and the normalisation after it.

    Raw images are (N, 3, H, W), or (N, views, 3, size, size) if the host has cut the random boxes.
    """

    def __init__(self, preprocessing: Preprocessing, augmentation: Augmentation, device: torch.device) -> None:
        self.preprocessing, self.augmentation = preprocessing, augmentation
        self.normalize = Normalize(preprocessing, device)

    def __call__(self, batch: Batch) -> Batch:
        augmentation = self.augmentation
        images = self._views(batch["images"])
        if augmentation.shift:
            images = random_shifts(images, augmentation.shift)
        if augmentation.flip:
            images = random_flips(images)
        if augmentation.effects is not None:
            images = augmentation.effects(images / 255) * 255
        return {**batch, "images": self.normalize(images)}

    def _views(self, images: Tensor) -> Tensor:
        views, area = self.augmentation.views, self.augmentation.area
        if images.ndim == 5:
            return images.permute(1, 0, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
        if views > 1:
            images = torch.cat([images] * views)
        if area is None:
            return images
        draws = torch.rand(len(images), DRAWS_PER_BOX, device=images.device)
        boxes = random_boxes(draws, images.shape[-2], images.shape[-1], area)
        return resized_crops(images, boxes, self.preprocessing.size, self.preprocessing.interpolation)
