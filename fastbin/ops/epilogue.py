"""All that follows a unit's convolution and fits in one pass over its output."""

from typing import NamedTuple

from torch import Tensor

from fastbin.ops.norm import Activation, Stem, normalize
from fastbin.ops.quantize import Encoded, Encoding


class Epilogue(NamedTuple):
    """activation(BatchNorm(x) + gate * shortcut), and the codes of that for the next layer."""

    statistics: Tensor
    """[2, channels]: the mean and the inverse deviation."""
    weight: Tensor
    bias: Tensor
    """BatchNorm's, plus the shift of an RPReLU that follows."""
    activation: Activation = Activation()
    shortcut: Tensor | None = None
    """Of the output's shape."""
    gate: Tensor | None = None
    """[channels]."""
    encoding: Encoding | None = None
    """How the next layer quantizes its input, or None for no codes."""

    def apply(self, x: Tensor, from_batch: bool = False, stem: Stem | None = None) -> tuple[Tensor, Encoded | None]:
        """The result for a convolution's output x, and its codes. `normalize` explains the arguments."""
        return normalize(
            x,
            self.statistics,
            self.weight,
            self.bias,
            from_batch=from_batch,
            activation=self.activation,
            shortcut=self.shortcut,
            gate=self.gate,
            encoding=self.encoding,
            stem=stem,
        )
