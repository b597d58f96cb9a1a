"""The two random views of each image that self-supervised methods compare."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastbin.data.augmentation import Augmentation
from fastbin.data.colour import chosen, draw_jitter, gaussian_blur, grey, jitter_colours

BLUR_SIGMAS = (0.1, 2.0)


@dataclass(frozen=True)
class ViewEffects:
    """Colour jitter, greying and blur, each applied to an image with the probability given."""

    jitter: float = 0.8
    grey: float = 0.2
    blur: float = 0.5
    strength: float = 0.4
    """Of the brightness, contrast and saturation; the hue turns by up to a quarter of this."""

    def __call__(self, images: Tensor) -> Tensor:
        count, device = len(images), images.device
        images = jitter_colours(images, draw_jitter(count, self.strength, self.strength / 4, self.jitter, device))
        images = torch.where(chosen(count, self.grey, device).view(-1, 1, 1, 1), grey(images), images)
        if self.blur:
            sigmas = images.new_empty(count).uniform_(*BLUR_SIGMAS)
            images = gaussian_blur(images, sigmas * chosen(count, self.blur, device))
        return images


def two_views(*, blur: bool, smallest_area: float = 0.2, flip: bool = True) -> Augmentation:
    """SimSiam's views. A prepared batch holds the first view of every image, then the second."""
    return Augmentation(area=(smallest_area, 1.0), flip=flip, effects=ViewEffects(blur=0.5 * blur), views=2)
