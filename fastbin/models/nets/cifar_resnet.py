"""ResNets for 32 px images: timm's own class, with a 3x3 stem and no max-pool."""

from typing import Any

import torch.nn.functional as F
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn

from fastbin.models.nets.registration import CIFAR_CONFIG, widened_channels

default_cfgs = generate_default_cfgs(
    {f"resnet{depth}_cifar": {**CIFAR_CONFIG, "first_conv": "conv1"} for depth in (18, 20, 34, 50)}
)


class PaddedShortcut(nn.Module):
    """ResNet-20's shortcut without parameters: every other pixel, between channels of zeros."""

    def __init__(self, stride: int, added_channels: int) -> None:
        super().__init__()
        self.stride, self.added_channels = stride, added_channels

    def forward(self, x: Tensor) -> Tensor:
        before = self.added_channels // 2
        return F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, before, self.added_channels - before))


def _cifar_resnet(
    block: Any,
    layers: tuple[int, ...],
    channels: tuple[int, ...],
    width: float = 1.0,
    in_chans: int = 3,
    **kwargs: Any,
) -> ResNet:
    widths = tuple(widened_channels(count, width) for count in channels)
    # A deep stem is the only one whose width timm lets us choose. It is replaced at once.
    kwargs = {"zero_init_last": False, "stem_type": "deep", "stem_width": widths[0] // 2, **kwargs}
    model: Any = ResNet(block, layers, in_chans=in_chans, channels=widths, **kwargs)
    model.conv1 = nn.Conv2d(in_chans, widths[0], 3, padding=1, bias=False).to(model.bn1.weight)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    model.maxpool = nn.Identity()
    for index, feature in enumerate(model.feature_info):
        feature["reduction"] //= 4 if index else 2
    if len(layers) == 3:
        model.layer4 = nn.Sequential()
        for first in (model.layer2[0], model.layer3[0]):
            first.downsample = PaddedShortcut(first.stride, first.conv2.out_channels - first.conv1.in_channels)
    return model


def _create(name: str, pretrained: bool, **kwargs: Any) -> nn.Module:
    features = {"out_indices": tuple(range(len(kwargs["layers"]) + 1))}
    return build_model_with_cfg(_cifar_resnet, name, pretrained, feature_cfg=features, **kwargs)


_WIDE = (64, 128, 256, 512)


@register_model
def resnet20_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create("resnet20_cifar", pretrained, block=BasicBlock, layers=(3, 3, 3), channels=(16, 32, 64), **kwargs)


@register_model
def resnet18_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create("resnet18_cifar", pretrained, block=BasicBlock, layers=(2, 2, 2, 2), channels=_WIDE, **kwargs)


@register_model
def resnet34_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create("resnet34_cifar", pretrained, block=BasicBlock, layers=(3, 4, 6, 3), channels=_WIDE, **kwargs)


@register_model
def resnet50_cifar(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create("resnet50_cifar", pretrained, block=Bottleneck, layers=(3, 4, 6, 3), channels=_WIDE, **kwargs)
