"""AdaBin (Tu et al., arXiv 2208.08084): the two binary values are centre ± distance, not ±1."""

import torch
from torch import Tensor, nn

from fastbin.quantizers import CodedInput, CodedWeight, Codes, QuantizerSpec, Sign, register_quantizer
from fastbin.schemes.names import register_scheme
from fastbin.schemes.scheme import BlockForm, Scheme


@register_quantizer("adabin")
class AdaBinWeight(CodedWeight):
    """Each filter's mean ± its deviation."""

    only_binary = True

    def __init__(self, spec: QuantizerSpec, weight: Tensor, surrogate: str = "ede") -> None:
        super().__init__(spec, weight)
        self.sign = Sign(surrogate)

    def codes(self, weight: Tensor) -> Codes:
        mean = weight.mean((1, 2, 3), keepdim=True)
        deviation = ((weight - mean).square().mean((1, 2, 3), keepdim=True) + 1e-12).sqrt()
        return Codes(self.sign((weight - mean) / deviation), scale=deviation, offset=mean)


@register_quantizer("adabin")
class AdaBinInput(CodedInput):
    """A centre and a distance that the layer learns."""

    only_binary = True
    undecayed = ("centre", "distance")

    def __init__(self, spec: QuantizerSpec, channels: int, surrogate: str = "poly") -> None:
        super().__init__(spec, channels)
        self.sign = Sign(surrogate)
        self.centre, self.distance = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.ones(1))

    def scale(self) -> Tensor:
        return self.distance.abs().clamp(min=1e-4)

    def offset(self) -> Tensor:
        return self.centre

    def codes(self, x: Tensor) -> Tensor:
        return self.sign((x - self.centre) / self.scale())


register_scheme(
    Scheme("adabin", QuantizerSpec("adabin"), QuantizerSpec("adabin"), BlockForm("conv", "rprelu", head_norm=True))
)
