"""VGG-small, the six-convolution net of the binary literature."""

from typing import Any

from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from fastbin.fusion.walk import Stage
from fastbin.models.nets.plain_unit import PlainUnit
from fastbin.models.nets.registration import CIFAR_CONFIG, StagedNet, widened_channels

default_cfgs = generate_default_cfgs({"vgg_small": {**CIFAR_CONFIG, "first_conv": "stem.conv"}})
_HEAD_SIDE = 4  # of the last feature map at 32 px; other sizes are pooled to it


class VggSmall(StagedNet):
    def __init__(self, num_classes: int = 10, in_chans: int = 3, width: float = 1.0) -> None:
        super().__init__()
        self.in_chans = in_chans
        narrow, middle, wide = (widened_channels(count, width) for count in (128, 256, 512))
        self.stem = PlainUnit(in_chans, narrow)
        self.stages = Stage(
            Stage(PlainUnit(narrow, narrow, pool=True)),
            Stage(PlainUnit(narrow, middle), PlainUnit(middle, middle, pool=True)),
            Stage(PlainUnit(middle, wide), PlainUnit(wide, wide, pool=True)),
        )
        self.feature_info = [
            {"num_chs": channels, "reduction": 2 ** (index + 1), "module": f"stages.{index}"}
            for index, channels in enumerate((narrow, middle, wide))
        ]
        self.num_features, self.head_hidden_size = wide, wide * _HEAD_SIDE**2
        self.global_pool = nn.Sequential(nn.AdaptiveAvgPool2d(_HEAD_SIDE), nn.Flatten())
        self.reset_classifier(num_classes)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.fc = nn.Linear(self.head_hidden_size, num_classes) if num_classes else nn.Identity()
        self.fc.to(next(self.parameters()))


@register_model
def vgg_small(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    features = {"out_indices": (0, 1, 2), "flatten_sequential": True}
    return build_model_with_cfg(VggSmall, "vgg_small", pretrained, feature_cfg=features, **kwargs)
