"""Feature maps at the strides a head wants, from any timm backbone built with `features_only`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import Format, PatchEmbed
from torch import Tensor, nn
from torch.nn import functional as F


class Pyramid(nn.Module):
    """Takes the backbone's last map of each stride, or resamples the nearest (ViTs have only one stride)."""

    def __init__(self, body: nn.Module, strides: Sequence[int]) -> None:
        super().__init__()
        self.body = body
        self.strides = tuple(strides)
        info: Any = body.feature_info
        reductions = info.reduction()
        self.taps = [
            min(reversed(range(len(reductions))), key=lambda tap: abs(math.log2(reductions[tap] / stride)))
            for stride in strides
        ]
        self.reductions = [reductions[tap] for tap in self.taps]
        self.channels = [info.channels()[tap] for tap in self.taps]
        embeddings = [module for module in body.modules() if isinstance(module, PatchEmbed)]
        self.patch = embeddings[0].patch_size if embeddings else (1, 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        size = list(images.shape[-2:])
        # ViTs take whole patches. Unlike padding, stretching keeps the maps in line with the image.
        whole = [math.ceil(side / patch) * patch for side, patch in zip(size, self.patch, strict=True)]
        images = images if whole == size else F.interpolate(images, whole, mode="bilinear")
        maps = self.body(images.contiguous(memory_format=torch.channels_last))
        if getattr(self.body, "output_fmt", None) == Format.NHWC:
            maps = [features.permute(0, 3, 1, 2) for features in maps]
        levels = []
        for tap, reduction, stride in zip(self.taps, self.reductions, self.strides, strict=True):
            level = maps[tap]
            if reduction != stride or whole != size:
                wanted = [math.ceil(side / stride) for side in size]
                level = F.interpolate(level, wanted, mode="bilinear" if reduction >= stride else "area")
            levels.append(level)
        return levels
