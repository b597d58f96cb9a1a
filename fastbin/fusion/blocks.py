"""ResNet's blocks, stages and trunk as chains of fused units, with timm's attribute names and state keys."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from timm.models import resnet
from torch import Tensor, nn

from fastbin.fusion.stem import run_stem
from fastbin.fusion.unit import Flow, convolve, finish, repays_fusing
from fastbin.layers.base import QuantLayer
from fastbin.layers.fusing import may_bypass
from fastbin.ops.quantize import fake_quantize
from fastbin.quantizers import InputQuantizer

BLOCK_INPUT, OWN_INPUT = "block input", "own input"


class Chained(nn.Module):
    """A module that can take its input's codes from the module before it, and emit those of the next."""

    @property
    def first_layer(self) -> nn.Module | None:
        """The layer whose codes `run` accepts."""
        raise NotImplementedError

    def run(self, flow: Flow, consumer: nn.Module | None) -> Flow:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.run(Flow(x), None).value


def first_layer(module: nn.Module | None) -> nn.Module | None:
    return module.first_layer if isinstance(module, Chained) and may_bypass(module) else None


def run_chain(flow: Flow, modules: list[nn.Module], consumer: nn.Module | None) -> Flow:
    for index, module in enumerate(modules):
        if isinstance(module, Chained) and may_bypass(module):
            flow = module.run(flow, first_layer(modules[index + 1]) if index + 1 < len(modules) else consumer)
        else:
            flow = Flow(module(flow.value))
    return flow


def _channels_last_inside(chain: nn.Module, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The kernels load whole vectors only from channels-last tensors. Unless a hook could tell, a chain uses those."""
    if x.dim() != 4 or x.stride(1) == 1 or not repays_fusing(x) or not all(map(may_bypass, chain.modules())):
        return run(x)
    return run(x.clone(memory_format=torch.channels_last)).contiguous()


class Stage(Chained, nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return _channels_last_inside(self, super().forward, x)

    @property
    def first_layer(self) -> nn.Module | None:
        return first_layer(self[0]) if len(self) else None

    def run(self, flow: Flow, consumer: nn.Module | None) -> Flow:
        return run_chain(flow, list(self), consumer)


class _Unit(NamedTuple):
    conv: nn.Module
    norm: nn.Module
    between: list[nn.Module]
    activation: nn.Module
    after: list[nn.Module]
    gate: Tensor | None


class ResidualBlock(Chained):
    """Unit i is `conv{i}`, `bn{i}`, the shortcut `skips[i - 1]` (times `gate{i}`, if any) and `act{i}`."""

    depth: ClassVar[int]
    skips: tuple[str | None, ...]
    downsample: nn.Module | None
    shortcut_pool: nn.Module | None
    output_quantizer: InputQuantizer | None
    quantizes_shortcut: bool

    @property
    def first_layer(self) -> nn.Module | None:
        return self.get_submodule("conv1")

    def _present(self, *names: str) -> list[nn.Module]:
        modules = [getattr(self, name) for name in names]
        return [module for module in modules if module is not None and type(module) is not nn.Identity]

    def _unit(self, number: int) -> _Unit:
        between, after = [], []
        if number == self.depth:
            between = self._present("se", "drop_path")
        elif number == self.depth - 1:
            between, after = self._present("drop_block"), self._present("aa")
        if self.skips[number - 1] is not None:  # anti-aliasing changes the size, so it goes before the sum
            between, after = between + after, []
        conv, norm, activation = (getattr(self, f"{part}{number}") for part in ("conv", "bn", "act"))
        return _Unit(conv, norm, between, activation, after, getattr(self, f"gate{number}", None))

    def _project(self, x: Tensor, grid: Tensor | None) -> Tensor:
        """The block's input, in the shape of its output."""
        quantizes_itself = self.downsample is not None and any(
            isinstance(m, QuantLayer) for m in self.downsample.modules()
        )
        if grid is not None and not quantizes_itself:
            x = fake_quantize(x, grid, self._input_quantizer().rule)
        if self.shortcut_pool is not None:
            x = self.shortcut_pool(x)
        if type(self.downsample) is not nn.Sequential or len(self.downsample) < 2 or not may_bypass(self.downsample):
            return x if self.downsample is None else self.downsample(x)
        *pools, conv, norm = self.downsample
        for pool in pools:
            x = pool(x)
        return finish(convolve(Flow(x), conv, norm), norm).value

    def _input_quantizer(self) -> Any:
        return getattr(self.conv1, "input_quantizer", None)

    def _shortcut_grid(self, flow: Flow) -> Tensor | None:
        quantizer = self._input_quantizer() if self.quantizes_shortcut else None
        if quantizer is None or not quantizer.enabled:
            return None
        return (quantizer.encoding(flow.value) if flow.encoded is None else flow.encoded.encoding).grid

    def run(self, flow: Flow, consumer: nn.Module | None) -> Flow:
        units = [self._unit(number) for number in range(1, self.depth + 1)]
        consumers = [*(unit.conv for unit in units[1:]), consumer if self.output_quantizer is None else None]
        grid = self._shortcut_grid(flow)
        block_input = flow.value
        for index, (unit, skip) in enumerate(zip(units, self.skips, strict=True)):
            convolved = convolve(flow, unit.conv, unit.norm, for_shortcut=index == 0 or skip == OWN_INPUT)
            if index == 0:
                block_input = convolved.input
            shortcut = None
            if skip is not None:
                shortcut = convolved.input if skip == OWN_INPUT else self._project(block_input, grid)
            flow = finish(
                convolved,
                unit.norm,
                unit.activation,
                between=unit.between,
                shortcut=shortcut,
                gate=unit.gate,
                consumer=None if unit.after else consumers[index],
            )
            for module in unit.after:
                flow = Flow(module(flow.value))
        return flow if self.output_quantizer is None else Flow(self.output_quantizer(flow.value))


class BasicBlock(ResidualBlock, resnet.BasicBlock):
    depth = 2


class Bottleneck(ResidualBlock, resnet.Bottleneck):
    depth = 3


class ResNet(resnet.ResNet):
    """timm's ResNet with a fused stem, and a place for a BatchNorm ahead of the classifier."""

    head_norm: nn.BatchNorm1d | None

    def forward_features(self, x: Tensor) -> Tensor:
        if self.grad_checkpointing:
            return super().forward_features(x)
        return _channels_last_inside(self, self._run_trunk, x)

    def _run_trunk(self, x: Tensor) -> Tensor:
        stages: list[Any] = [self.layer1, self.layer2, self.layer3, self.layer4]
        flow = run_stem(x, self.conv1, self.bn1, self.act1, self.maxpool, first_layer(stages[0]))
        return run_chain(flow, stages, None).value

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
