"""ReCU (Xu et al., arXiv 2103.12369): weights in the tails get no gradient, so that none drifts out of reach."""

import math

import torch
from torch import Tensor, nn

from fastbin.quantizers import CodedWeight, Codes, QuantizerSpec, Sign, SignInput, register_quantizer
from fastbin.schemes.binary import DOUBLE_SKIP
from fastbin.schemes.names import register_scheme
from fastbin.schemes.scheme import Scheme

_EPSILON = 1e-5


@register_quantizer("recu")
class RecuWeight(CodedWeight):
    """alpha * sign of the standardised filter, clamped at the quantile tau of a Laplace fit. Tau rises over the run."""

    only_binary = True
    tau: Tensor

    def __init__(
        self,
        spec: QuantizerSpec,
        weight: Tensor,
        first_tau: float = 0.85,
        last_tau: float = 0.99,
        surrogate: str = "identity",
    ) -> None:
        super().__init__(spec, weight)
        self.sign, self.first_tau, self.last_tau = Sign(surrogate), first_tau, last_tau
        self.alpha = nn.Parameter(weight.abs().mean((1, 2, 3)))
        self.register_buffer("tau", torch.tensor(first_tau))

    def start_epoch(self, weight: Tensor, epoch: float, epochs: float) -> None:
        self.tau.fill_(self.first_tau + (self.last_tau - self.first_tau) * math.expm1(epoch / epochs) / math.expm1(1))

    def codes(self, weight: Tensor) -> Codes:
        centred = weight - weight.mean((1, 2, 3), keepdim=True)
        variance = centred.square().sum((1, 2, 3), keepdim=True) / max(weight[0].numel() - 1, 1)
        spread = centred * math.sqrt(8) / (variance + _EPSILON).sqrt()
        bound = -spread.detach().abs().mean() * torch.log(2 - 2 * self.tau)
        return Codes(self.sign(spread.clamp(-bound, bound)), scale=self.alpha)


@register_quantizer("recu")
class RecuInput(SignInput):
    """sign(x), whose surrogate sees each sample at a deviation of 1."""

    def __init__(self, spec: QuantizerSpec, channels: int, surrogate: str = "poly") -> None:
        super().__init__(spec, channels, surrogate)

    def for_backward(self, prepared: Tensor) -> Tensor:
        if not prepared.requires_grad or prepared[:1].numel() < 2:
            return super().for_backward(prepared)
        variance = prepared.var((1, 2, 3) if prepared.dim() == 4 else -1, keepdim=True)
        return super().for_backward(prepared / (variance + _EPSILON).sqrt())


register_scheme(Scheme("recu", QuantizerSpec("recu"), QuantizerSpec("recu"), DOUBLE_SKIP))
