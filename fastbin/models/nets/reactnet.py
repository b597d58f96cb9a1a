"""ReActNet-A: MobileNetV1's widths with dense convolutions, and a shortcut around each of them."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn

from fastbin.fusion.unit import Shortcut, Step, Unit
from fastbin.fusion.walk import Block, Stage
from fastbin.layers import RPReLU
from fastbin.models.conversion.block_forms import Formable, unit_gate
from fastbin.models.nets.plain_unit import PlainUnit
from fastbin.models.nets.registration import StagedNet, widened_channels
from fastbin.schemes import BlockForm

default_cfgs = generate_default_cfgs(
    {
        "reactnet_a": {
            "num_classes": 1000,
            "input_size": (3, 224, 224),
            "crop_pct": 0.875,
            "interpolation": "bilinear",
            "mean": IMAGENET_DEFAULT_MEAN,
            "std": IMAGENET_DEFAULT_STD,
            "first_conv": "stem.conv",
            "classifier": "fc",
        }
    }
)
_STAGE_DEPTHS = (1, 2, 2, 6, 2)  # each stage doubles the width


def halved(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False)


def doubled(x: Tensor) -> Tensor:
    return torch.cat([x, x], 1)


class ReactUnit(Block, Formable):
    """RPReLU(BatchNorm(conv(x)) + x), under every scheme.

    The paper doubles the width with two branches that share their input. They are one convolution here.
    """

    gate: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        self.act = RPReLU(outputs)
        self.gate = None

    def take_form(self, form: BlockForm) -> None:
        if form.shortcut == "gated":
            self.gate = unit_gate(self.conv)

    def units(self) -> list[Unit]:
        conv = self.conv
        steps: list[Step] = [] if conv.stride == (1, 1) else [halved]
        if conv.out_channels != conv.in_channels:
            steps.append(doubled)
        return [Unit(conv, self.bn, self.act, Shortcut("unit", steps, self.gate))]


class ReactNet(StagedNet):
    def __init__(
        self, num_classes: int = 1000, in_chans: int = 3, width: float = 1.0, global_pool: str = "avg"
    ) -> None:
        super().__init__()
        self.in_chans = in_chans
        channels = widened_channels(32, width)
        self.stem = PlainUnit(in_chans, channels, stride=2, activation=False)
        self.stages = Stage()
        self.feature_info = []
        for index, depth in enumerate(_STAGE_DEPTHS):
            units = [
                ReactUnit(channels, channels, 3, stride=2 if index else 1),
                ReactUnit(channels, 2 * channels, 1),
            ]
            channels *= 2
            units += [ReactUnit(channels, channels, size) for _ in range(depth - 1) for size in (3, 1)]
            self.stages.append(Stage(*units))
            self.feature_info.append({"num_chs": channels, "reduction": 2 ** (index + 1), "module": f"stages.{index}"})
        self.num_features = channels
        self.reset_classifier(num_classes, global_pool)


@register_model
def reactnet_a(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return build_model_with_cfg(ReactNet, "reactnet_a", pretrained, feature_cfg={"flatten_sequential": True}, **kwargs)
