"""What stands between a backbone and torchvision's detection heads.

Every neck returns fp32 maps, because torchvision makes its anchors in the maps' dtype and bf16 cannot
count pixels past 256.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, cast

import torch
from timm.models import FeatureDictNet
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import FeaturePyramidNetwork
from torchvision.ops.feature_pyramid_network import LastLevelMaxPool

from fastbin.errors import FastbinError
from fastbin.tasks.downstream.pyramid import Pyramid


class SsdNeck(nn.Module):
    """SSD's six maps: the backbone's from stride 8 on, then float extra layers that each halve the size."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        config: Any = body.pretrained_cfg
        is_vgg = config.get("architecture", "").startswith("vgg") and config["input_size"][-1] >= 224
        self.pyramid = Pyramid(body, (8, 16) if is_vgg else (8, 16, 32))
        channels = self.pyramid.channels
        self.adapters = _level_norms(channels)
        if is_vgg:
            self.adapters = nn.ModuleList([_Rescale(channels[0]), _atrous_classifier(channels[1], 4 * width)])
            channels = [channels[0], 4 * width]
        extra_channels = [2 * width, width, width, width][: 6 - len(channels)]
        self.extras = nn.ModuleList(_extra_layer(*pair) for pair in pairwise([channels[-1], *extra_channels]))
        self.out_channels = [*channels, *extra_channels]
        for module in (*self.adapters.modules(), *self.extras.modules()):
            if isinstance(module, nn.Conv2d):
                nn.init.xavier_uniform_(module.weight)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = [adapt(level) for adapt, level in zip(self.adapters, self.pyramid(images), strict=True)]
        for layer in self.extras:
            maps.append(layer(maps[-1]))
        return _numbered(maps)


class FpnNeck(nn.Module):
    """A feature pyramid over strides 4 to 32, and a pooled level at 64 for the proposals."""

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.pyramid = Pyramid(body, (4, 8, 16, 32))
        self.norms = _level_norms(self.pyramid.channels)
        self.fpn = FeaturePyramidNetwork(self.pyramid.channels, width, extra_blocks=LastLevelMaxPool())
        self.out_channels = width

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = {str(level): self.norms[level](features) for level, features in enumerate(self.pyramid(images))}
        return _numbered(self.fpn(maps).values())


class C4Neck(nn.Module):
    """The backbone cut before its last stage, which then runs on each region as the box head."""

    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        info: Any = body.feature_info
        in_sequence = isinstance(body, FeatureDictNet) and body.output_fmt == "NCHW"
        if not in_sequence or len(info.channels()) < 2:
            raise FastbinError(
                "A C4 detector cuts the backbone before its last stage, and this one is not a plain sequence "
                "of convolutional stages. Use --detector faster-rcnn-fpn."
            )
        self.body = cast(FeatureDictNet, body)
        self.cut = list(self.body).index(list(self.body.return_layers)[-2]) + 1
        self.stride = info.reduction()[-2]
        self.out_channels, self.region_channels = info.channels()[-2:]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return _numbered([self._run(slice(self.cut), images)])

    def describe_regions(self, regions: Tensor) -> Tensor:
        return self._run(slice(self.cut, None), regions).mean(dim=(2, 3))

    def _run(self, stages: slice, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        for stage in list(self.body.values())[stages]:
            x = stage(x)
        return x


class _Rescale(nn.Module):
    """VGG's conv4_3 is far larger than its later maps: SSD gives each position a learned length."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.length = nn.Parameter(torch.full((channels,), 20.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.length[:, None, None] * F.normalize(x.float())


def _level_norms(channels: Iterable[int]) -> nn.ModuleList:
    """The heads expect maps of about unit size. A binary ResNet's are sums over all its layers, and far larger."""
    return nn.ModuleList(nn.BatchNorm2d(count) for count in channels)


def _atrous_classifier(in_channels: int, width: int) -> nn.Module:
    """VGG's last pooling, fc6 and fc7 as layers that keep the stride at 16."""
    return nn.Sequential(
        nn.MaxPool2d(3, stride=1, padding=1),
        nn.Conv2d(in_channels, width, 3, padding=6, dilation=6),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 1),
        nn.ReLU(inplace=True),
    )


def _extra_layer(in_channels: int, out_channels: int) -> nn.Module:
    """Padded, unlike SSD300's last two, so that any image size works."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels // 2, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(out_channels // 2, out_channels, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
    )


def _numbered(maps: Iterable[Tensor]) -> dict[str, Tensor]:
    return {str(level): features.float() for level, features in enumerate(maps)}
