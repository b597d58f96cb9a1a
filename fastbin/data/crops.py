"""Random crops of whole batches, in tensor operations that a CUDA graph can capture."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

ASPECT_LIMIT = 4 / 3
ATTEMPTS = 10
DRAWS_PER_BOX = 2 * ATTEMPTS + 2


def random_box(draws: list[float], height: int, width: int, area: tuple[float, float]) -> tuple[int, ...]:
    """One row of `random_boxes` in plain Python, for workers: tensors would cost more than the arithmetic."""
    down, across = draws[-2:]
    for size_draw, aspect_draw in zip(draws[:ATTEMPTS], draws[ATTEMPTS:-2], strict=True):
        pixels = (area[0] + (area[1] - area[0]) * size_draw) * (height * width)
        aspect = ASPECT_LIMIT ** (2 * aspect_draw - 1)
        tall, wide = max(round(math.sqrt(pixels / aspect)), 1), max(round(math.sqrt(pixels * aspect)), 1)
        if tall <= height and wide <= width:
            return int(down * (height - tall + 1)), int(across * (width - wide + 1)), tall, wide
    tall, wide = min(height, round(width * ASPECT_LIMIT)), min(width, round(height * ASPECT_LIMIT))
    return (height - tall) // 2, (width - wide) // 2, tall, wide


def random_boxes(draws: Tensor, height: int, width: int, area: tuple[float, float]) -> Tensor:
    """Boxes (top, left, height, width) from uniform `draws` (N, DRAWS_PER_BOX).

    The distribution is that of torchvision's RandomResizedCrop: the first of ten attempts that fits, or
    else the largest central box of an allowed aspect.
    """
    pixels = (area[0] + (area[1] - area[0]) * draws[:, :ATTEMPTS]) * (height * width)
    aspect = ((2 * draws[:, ATTEMPTS:-2] - 1) * math.log(ASPECT_LIMIT)).exp()
    heights, widths = (
        (pixels / aspect).sqrt().round().clamp(min=1),
        (pixels * aspect).sqrt().round().clamp(min=1),
    )
    found, first = ((heights <= height) & (widths <= width)).max(dim=1)
    tall = torch.where(found, heights.gather(1, first[:, None])[:, 0], min(height, round(width * ASPECT_LIMIT)))
    wide = torch.where(found, widths.gather(1, first[:, None])[:, 0], min(width, round(height * ASPECT_LIMIT)))
    sizes = torch.stack([tall, wide], 1)
    room = torch.stack([height - tall, width - wide], 1)
    corners = torch.where(found[:, None], draws[:, -2:] * (room + 1), room / 2).floor()
    return torch.cat([corners, sizes], 1)


def resized_crops(images: Tensor, boxes: Tensor, size: int, interpolation: str) -> Tensor:
    """Each image's box as a float (3, size, size), antialiased as on the host. Meant for small images."""
    top, left, tall, wide = boxes.unbind(1)
    with torch.autocast(images.device.type, enabled=False):
        rows = _resampling_matrices(top, tall, images.shape[-2], size, interpolation)
        columns = _resampling_matrices(left, wide, images.shape[-1], size, interpolation)
        narrowed = torch.einsum("nchw,nxw->nchx", images.float(), columns)
        return torch.einsum("nchx,nyh->ncyx", narrowed, rows).clamp_(0, 255)


def _resampling_matrices(first: Tensor, length: Tensor, stored: int, size: int, interpolation: str) -> Tensor:
    """(N, size, stored): the weight of each stored pixel in each resized one, along one axis."""
    length = length[:, None, None]
    source = torch.arange(stored, device=first.device) + 0.5 - first[:, None, None]
    target = (torch.arange(size, device=first.device)[:, None] + 0.5) * (length / size)
    distance = (source - target).abs() / (length / size).clamp(min=1)
    if interpolation == "bilinear":
        weights = (1 - distance).clamp(min=0)
    else:  # Keys' cubic with a = -0.5, in factors; Pillow and torch's antialiased resize use it
        near = 1 + distance * (1 - 1.5 * distance)
        far = 0.5 * (2 - distance).clamp(min=0).square()
        weights = (1 - distance) * torch.where(distance < 1, near, far)
    weights = weights * ((source > 0) & (source < length))
    return weights / weights.sum(-1, keepdim=True)


def random_shifts(images: Tensor, most: int) -> Tensor:
    """Pad with `most` black pixels, then crop back to size at a random place."""
    count, _, height, width = images.shape
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, most, most, most, most))
    windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
    top, left = torch.randint(2 * most + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), top, left].permute(0, 3, 1, 2)


def random_flips(images: Tensor) -> Tensor:
    mirrored = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(mirrored, images.flip(-1), images)
