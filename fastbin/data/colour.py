"""Colour jitter, greying and blur for a whole batch, with parameters drawn per image on its device.

Images are floats in [0, 1], shaped (batch, 3, height, width). Nothing here reads a value on the host or
copies one from it, so all of it can be captured in a CUDA graph.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
BLUR_RADIUS = 6  # three standard deviations of the widest blur


class Jitter(NamedTuple):
    """Per image, in torchvision's convention."""

    factors: Tensor
    """(batch, 4): the brightness, contrast and saturation factors, and the turn of the hue."""
    order: Tensor
    """(batch, 4): the four adjustments in the order in which they apply."""


def chosen(count: int, probability: float, device: torch.device) -> Tensor:
    """An independent coin for each image."""
    return torch.rand(count, device=device) < probability


def draw_jitter(count: int, strength: float, hue: float, probability: float, device: torch.device) -> Jitter:
    """The draws of `RandomApply([ColorJitter(strength, strength, strength, hue)], probability)`."""
    offsets = (torch.rand(count, 4, device=device) * 2 - 1) * chosen(count, probability, device)[:, None]
    factors = torch.cat([1 + offsets[:, :HUE] * strength, offsets[:, HUE:] * hue], dim=1)
    return Jitter(factors, torch.rand(count, 4, device=device).argsort(1))


def jitter_colours(images: Tensor, jitter: Jitter) -> Tensor:
    """Apply each image's four adjustments in its own order.

    The hue costs far more than the three blends, so it runs once, between three slots for the blends that
    precede it and three for those that follow. A slot that an image does not use has the factor 1.
    """
    factors = jitter.factors.gather(1, jitter.order)
    past_hue = (jitter.order == HUE).cumsum(1) > 0
    before = torch.where(past_hue, 1, factors)
    after = torch.where(past_hue & (jitter.order != HUE), factors, 1)
    for slot in range(3):
        images = _blend(images, jitter.order[:, slot], before[:, slot])
    images = _turn_hue(images, jitter.factors[:, HUE])
    for slot in range(1, 4):
        images = _blend(images, jitter.order[:, slot], after[:, slot])
    return images


def grey(images: Tensor) -> Tensor:
    """The luma of ITU-R 601, as one channel."""
    red, green, blue = images.split(1, dim=1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def gaussian_blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Blur each image with its own standard deviation, in pixels; 0 leaves it as it is."""
    count, channels, height, width = images.shape
    radius = min(BLUR_RADIUS, height - 1, width - 1)
    offsets = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    taps = (-0.5 * (offsets / sigmas[:, None].clamp(min=1e-3)) ** 2).softmax(1)
    taps = taps[:, None].expand(-1, channels, -1).reshape(count * channels, 1, 1, -1)
    planes = F.pad(images.reshape(1, count * channels, height, width), [radius] * 4, mode="reflect")
    with torch.autocast(images.device.type, enabled=False):
        planes = F.conv2d(F.conv2d(planes, taps, groups=len(taps)), taps.mT, groups=len(taps))
    return planes.reshape(images.shape)


def _blend(images: Tensor, kinds: Tensor, factors: Tensor) -> Tensor:
    """Move each image away from black (brightness), its mean grey (contrast) or its greys (saturation)."""
    kinds, factors = kinds.view(-1, 1, 1, 1), factors.view(-1, 1, 1, 1)
    greys = grey(images)
    mean = greys.mean((2, 3), keepdim=True)
    anchor = greys.mul_((1 - factors) * (kinds == SATURATION)).add_(mean * (1 - factors) * (kinds == CONTRAST))
    return torch.addcmul(anchor, images, factors).clamp_(0, 1)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    # The hue in sixths of a turn, times the chroma: the largest channel picks a third of the wheel.
    hue = torch.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == value, green - blue, hue)
    hue = hue.div_(chroma.clamp(min=1e-12)).add_(6 * turns.view(-1, 1, 1, 1))
    primaries = torch.arange(0, 6, 2, device=images.device, dtype=images.dtype).view(1, 3, 1, 1)
    away = hue - primaries
    distance = away.sub_((away / 6).round_(), alpha=6).abs_()
    return torch.addcmul(value, chroma, distance.sub_(1).clamp_(0, 1), value=-1)
