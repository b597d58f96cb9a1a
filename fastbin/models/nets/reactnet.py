"""ReActNet-A: MobileNetV1's widths with dense convolutions, and a shortcut around each of them."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn

from fastbin.fusion.blocks import Chained, Stage
from fastbin.fusion.unit import Flow, convolve, finish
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


class ReactUnit(Chained, Formable):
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

    @property
    def first_layer(self) -> nn.Module:
        return self.conv

    def take_form(self, form: BlockForm) -> None:
        if form.shortcut == "gated":
            self.gate = unit_gate(self.conv)

    def run(self, flow: Flow, consumer: nn.Module | None) -> Flow:
        convolved = convolve(flow, self.conv, self.bn, for_shortcut=True)
        shortcut = convolved.input
        if self.conv.stride != (1, 1):
            shortcut = F.avg_pool2d(shortcut, 2, ceil_mode=True, count_include_pad=False)
        if self.conv.out_channels != self.conv.in_channels:
            shortcut = torch.cat([shortcut, shortcut], 1)
        return finish(convolved, self.bn, self.act, shortcut=shortcut, gate=self.gate, consumer=consumer)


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
