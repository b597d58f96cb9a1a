"""ResNet's blocks and trunk as units, with the attribute names and state keys of timm or torchvision."""

from collections.abc import Iterator
from typing import Any, ClassVar

from timm.models import resnet
from torch import Tensor, nn
from torchvision.models import resnet as torchvision_resnet

from fastbin.fusion.parts import is_idle, present
from fastbin.fusion.unit import Shortcut, Source, Step, Unit
from fastbin.fusion.walk import Block, Link, links, run_modules
from fastbin.layers.base import QuantLayer
from fastbin.layers.fusing import may_bypass
from fastbin.layers.mixing import mix_in
from fastbin.layers.tracing import TracedWhole
from fastbin.quantizers import InputQuantizer


class ResidualBlock(Block):
    """Unit i is `conv{i}`, `bn{i}`, a shortcut from `skips[i - 1]` (times `gate{i}`, if any) and `act{i}`.

    torchvision's blocks have one `relu` for all units.
    """

    depth: ClassVar[int]
    skips: tuple[Source | None, ...]
    downsample: nn.Module | None
    shortcut_pool: nn.Module | None
    output_quantizer: InputQuantizer | None
    quantizes_shortcut: bool

    @property
    def traced_whole(self) -> bool:  # type: ignore[override]
        return self.quantizes_shortcut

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
            gate = getattr(self, f"gate{number}") if f"gate{number}" in self._parameters else None
            shortcut = None if skip is None else self._shortcut(skip, gate)
            conv, norm = parts[f"conv{number}"], parts[f"bn{number}"]
            activation = parts[f"act{number}" if f"act{number}" in parts else "relu"]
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


class TorchvisionBasicBlock(ResidualBlock, torchvision_resnet.BasicBlock):
    depth = 2


class TorchvisionBottleneck(ResidualBlock, torchvision_resnet.Bottleneck):
    depth = 3


class NormalizedPool(TracedWhole):
    """Mixed into a global pool. Its BatchNorm is its child, so that a ResNet's own children stay as they were."""

    head_norm: nn.BatchNorm1d

    def forward(self, x: Tensor) -> Tensor:
        x = super().forward(x)
        return self.head_norm(x) if x.dim() == 2 else self.head_norm(x.flatten(2)).view(x.shape)


def current_key(key: str, net: str) -> str:
    """A state key as it is now, for a ResNet whose keys begin with `net`. In 0.1.0 it held `head_norm` itself."""
    return f"{net}global_pool.{key.removeprefix(net)}" if key.startswith(f"{net}head_norm.") else key


class ResNet(resnet.ResNet):
    """timm's ResNet with a fused stem, and a place for a BatchNorm ahead of the classifier."""

    layer1: nn.Module
    layer2: nn.Module
    layer3: nn.Module
    layer4: nn.Module

    def forward_features(self, x: Tensor) -> Tensor:
        return super().forward_features(x) if self.grad_checkpointing else run_modules(self, self.trunk, x)

    def trunk(self) -> list[Link]:
        return [[self.stem_unit()], *links([self.layer1, self.layer2, self.layer3, self.layer4])]

    def stem_unit(self) -> Unit:
        return Unit(self.conv1, self.bn1, self.act1, after=present(self, "maxpool"))

    @property
    def head_norm(self) -> nn.BatchNorm1d | None:
        return getattr(self._modules.get("global_pool"), "head_norm", None)

    def reset_classifier(self, *args: Any, **kwargs: Any) -> None:
        norm = self.head_norm
        super().reset_classifier(*args, **kwargs)
        if norm is not None:
            self.add_head_norm(norm if norm.num_features == self.head_hidden_size else None)

    def add_head_norm(self, norm: nn.BatchNorm1d | None = None) -> None:
        if not isinstance(self.global_pool, nn.Sequential):  # which runs a new child by itself
            mix_in(self.global_pool, NormalizedPool)
        fresh = nn.BatchNorm1d(self.head_hidden_size).to(next(self.parameters())).train(self.training)
        self.global_pool.add_module("head_norm", fresh if norm is None else norm)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """The head's norm comes last. Saved optimizers know the parameters by their order, and have it there."""
        modules, norm = list(super().named_modules(*args, **kwargs)), self.head_norm
        yield from (pair for pair in modules if pair[1] is not norm)
        yield from (pair for pair in modules if pair[1] is norm)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in list(state_dict):
            state_dict[current_key(key, prefix)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
