"""ResNet's blocks and trunk as units, with the attribute names and state keys of timm or torchvision."""

from typing import Any, ClassVar

from timm.models import resnet
from torch import Tensor, nn

from fastbin.fusion.parts import is_idle, present
from fastbin.fusion.unit import Shortcut, Source, Step, Unit
from fastbin.fusion.walk import Block, channels_last_inside, links, run_chain
from fastbin.layers.base import QuantLayer
from fastbin.layers.fusing import may_bypass
from fastbin.quantizers import InputQuantizer


class ResidualBlock(Block):
    """Unit i is `conv{i}`, `bn{i}`, a shortcut from `skips[i - 1]` (times `gate{i}`, if any) and `act{i}`."""

    depth: ClassVar[int]
    skips: tuple[Source | None, ...]
    downsample: nn.Module | None
    shortcut_pool: nn.Module | None
    output_quantizer: InputQuantizer | None
    quantizes_shortcut: bool

    def units(self) -> list[Unit]:
        parts: dict[str, Any] = self._modules  # several times faster than attributes
        units = []
        for number, skip in enumerate(self.skips, start=1):
            before_sum: list[Step] = []
            after: list[Step] = []
            if number == self.depth:
                before_sum, after = present(self, "se", "drop_path"), present(self, "output_quantizer")
            elif number == self.depth - 1:
                before_sum, after = present(self, "drop_block"), present(self, "aa")
                if skip is not None:  # anti-aliasing changes the size, so it goes before the sum
                    before_sum, after = before_sum + after, []
            shortcut = None if skip is None else self._shortcut(skip, self._parameters.get(f"gate{number}"))
            conv, norm, activation = parts[f"conv{number}"], parts[f"bn{number}"], parts[f"act{number}"]
            units.append(Unit(conv, norm, activation, shortcut, before_sum=before_sum, after=after))
        return units

    def _shortcut(self, source: Source, gate: Tensor | None) -> Shortcut:
        if source == "unit":
            return Shortcut(source, gate=gate)
        steps: list[Step | Unit] = [*present(self, "shortcut_pool")]
        downsample = self._modules.get("downsample")
        if type(downsample) is nn.Sequential and len(downsample) >= 2 and may_bypass(downsample):
            *pools, conv, norm = downsample
            steps += [*(pool for pool in pools if not is_idle(pool)), Unit(conv, norm)]
        elif downsample is not None:
            steps.append(downsample)
        rounds = self.quantizes_shortcut and not (
            downsample is not None and any(isinstance(part, QuantLayer) for part in downsample.modules())
        )
        return Shortcut(source, steps, gate, getattr(self.conv1, "input_quantizer", None) if rounds else None)


class BasicBlock(ResidualBlock, resnet.BasicBlock):
    depth = 2


class Bottleneck(ResidualBlock, resnet.Bottleneck):
    depth = 3


class ResNet(resnet.ResNet):
    """timm's ResNet with a fused stem, and a place for a BatchNorm ahead of the classifier."""

    head_norm: nn.BatchNorm1d | None
    layer1: nn.Module
    layer2: nn.Module
    layer3: nn.Module
    layer4: nn.Module

    def forward_features(self, x: Tensor) -> Tensor:
        if self.grad_checkpointing:
            return super().forward_features(x)
        return channels_last_inside(self, self._run_trunk, x)

    def _run_trunk(self, x: Tensor) -> Tensor:
        return run_chain(x, [[self.stem_unit()], *links([self.layer1, self.layer2, self.layer3, self.layer4])])

    def stem_unit(self) -> Unit:
        return Unit(self.conv1, self.bn1, self.act1, after=present(self, "maxpool"))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = super().forward_head(x, pre_logits=True)
        if self.head_norm is not None:
            x = self.head_norm(x) if x.dim() == 2 else self.head_norm(x.flatten(2)).view(x.shape)
        return x if pre_logits else self.fc(x)

    def reset_classifier(self, *args: Any, **kwargs: Any) -> None:
        super().reset_classifier(*args, **kwargs)
        if self.head_norm is not None and self.head_norm.num_features != self.head_hidden_size:
            self.add_head_norm()

    def add_head_norm(self) -> None:
        self.head_norm = nn.BatchNorm1d(self.head_hidden_size).to(next(self.parameters())).train(self.training)
