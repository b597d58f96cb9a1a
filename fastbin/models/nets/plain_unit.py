"""A convolution, BatchNorm and activation as one block, for the stems and VGG layers of the papers' nets."""

from torch import nn

from fastbin.fusion.blocks import Chained
from fastbin.fusion.unit import Flow, convolve, finish
from fastbin.models.conversion.block_forms import Formable, formed_activation, unit_gate
from fastbin.ops.conv import Convolved
from fastbin.schemes import BlockForm


class PlainUnit(Chained, Formable):
    """With `pool`, a 2x2 max-pool precedes BatchNorm. A gated form adds a shortcut if the width is kept."""

    gate: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, stride: int = 1, pool: bool = False, activation: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.pool = nn.MaxPool2d(2) if pool else None
        self.bn = nn.BatchNorm2d(outputs)
        self.act: nn.Module | None = nn.ReLU() if activation else None
        self.gate = None

    @property
    def first_layer(self) -> nn.Module:
        return self.conv

    def take_form(self, form: BlockForm) -> None:
        if self.act is not None:
            self.act = formed_activation(form, self.act, self.conv)
        if form.shortcut == "gated" and self.conv.in_channels == self.conv.out_channels and self.conv.stride == (1, 1):
            self.gate = unit_gate(self.conv)

    def run(self, flow: Flow, consumer: nn.Module | None) -> Flow:
        convolved = convolve(flow, self.conv, self.bn, for_shortcut=self.gate is not None)
        shortcut = None if self.gate is None else convolved.input
        if self.pool is not None:
            convolved = Convolved(self.pool(convolved.output), None, convolved.input)
            shortcut = None if shortcut is None else self.pool(shortcut)
        return finish(convolved, self.bn, self.act, shortcut=shortcut, gate=self.gate, consumer=consumer)
