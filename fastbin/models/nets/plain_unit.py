"""A convolution, BatchNorm and activation as one block, for the stems and VGG layers of the papers' nets."""

from torch import nn

from fastbin.fusion.unit import Shortcut, Unit
from fastbin.fusion.walk import Block
from fastbin.models.conversion.block_forms import Formable, formed_activation, unit_gate
from fastbin.schemes import BlockForm


class PlainUnit(Block, Formable):
    """With `pool`, a 2x2 max-pool precedes BatchNorm. A gated form adds a shortcut if the width is kept."""

    gate: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, stride: int = 1, pool: bool = False, activation: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.pool = nn.MaxPool2d(2) if pool else None
        self.bn = nn.BatchNorm2d(outputs)
        self.act: nn.Module | None = nn.ReLU() if activation else None
        self.gate = None

    def take_form(self, form: BlockForm) -> None:
        if self.act is not None:
            self.act = formed_activation(form, self.act, self.conv)
        if form.shortcut == "gated" and self.conv.in_channels == self.conv.out_channels and self.conv.stride == (1, 1):
            self.gate = unit_gate(self.conv)

    def units(self) -> list[Unit]:
        pool = () if self.pool is None else (self.pool,)
        shortcut = None if self.gate is None else Shortcut("unit", pool, self.gate)
        return [Unit(self.conv, self.bn, self.act, shortcut, before_norm=pool)]
