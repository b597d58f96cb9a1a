"""The description of a unit, which training, the engines and the exports all read."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from torch import Tensor, nn

from fastbin.ops.quantize import Encoded
from fastbin.quantizers import InputQuantizer

Step = Callable[[Tensor], Tensor]
Source = Literal["block", "unit"]


class Shortcut(NamedTuple):
    """What is added to a unit's branch ahead of its activation: gate * steps(input)."""

    source: Source = "block"
    """Whether it starts from the input of the block or from that of this unit."""
    steps: "Sequence[Step | Unit]" = ()
    """What gives the input the branch's shape: a pool, a projection."""
    gate: Tensor | None = None
    """[channels]."""
    quantizer: InputQuantizer | None = None
    """The input quantizer of the block's first layer, if the shortcut is rounded to its grid too."""


class Unit(NamedTuple):
    """after(activation(before_sum(norm(before_norm(conv(x)))) + shortcut)), on [N, C, H, W].

    The fields are a block's own modules. A block is a list of units, each feeding the next.
    """

    conv: nn.Module
    norm: nn.Module
    activation: nn.Module | None = None
    shortcut: Shortcut | None = None
    before_norm: Sequence[Step] = ()
    """Such as VGG's max-pool."""
    before_sum: Sequence[Step] = ()
    """Such as a ResNet's squeeze-and-excite, or stochastic depth."""
    after: Sequence[Step] = ()
    """Such as the stem's max-pool, or anti-aliasing."""


class Flow(NamedTuple):
    """What passes from one unit to the next: floats, the next layer's codes of them, or both."""

    written: Tensor | None
    """None if an engine made the codes alone, since nothing reads the floats."""
    encoded: Encoded | None = None

    @property
    def value(self) -> Tensor:
        assert self.written is not None
        return self.written

    @property
    def like(self) -> Tensor:
        """A tensor of its shape and layout, in floats or in codes."""
        if self.written is not None:
            return self.written
        assert self.encoded is not None
        return self.encoded.codes


def reads_input(units: Sequence[Unit], index: int) -> bool:
    """Whether a shortcut of this block reads the input of the unit at `index`."""
    shortcut = units[index].shortcut
    if shortcut is not None and shortcut.source == "unit":
        return True
    return index == 0 and any(unit.shortcut is not None and unit.shortcut.source == "block" for unit in units)
