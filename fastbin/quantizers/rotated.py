"""RBNN's weights: each filter is rotated towards a corner of the cube before its sign is taken."""

import math

import torch
from torch import Tensor, nn

from fastbin.ops.backend import widened
from fastbin.ops.rules import sign
from fastbin.ops.weights import QuantizedWeight
from fastbin.quantizers.sign import MagnitudeSignWeight
from fastbin.quantizers.spec import QuantizerSpec
from fastbin.quantizers.weights import rescaled

_ALTERNATIONS = 3
_FIRST_ANGLE = math.pi / 8  # at the paper's pi / 2, neither the weights nor the angle get any gradient


class RotatedWeight(MagnitudeSignWeight):
    """alpha * sign(X + abs(sin(angle)) * (left' X right - X)), for each standardised filter X as a matrix."""

    left: Tensor
    right: Tensor
    rotated_at: Tensor

    def __init__(
        self, spec: QuantizerSpec, weight: Tensor, angle: float = _FIRST_ANGLE, surrogate: str = "rbnn"
    ) -> None:
        super().__init__(spec, weight, surrogate)
        length = weight[0].numel()
        rows = next(size for size in range(math.isqrt(length), 0, -1) if length % size == 0)
        self.register_buffer("left", nn.init.orthogonal_(torch.empty(rows, rows)))
        self.register_buffer("right", nn.init.orthogonal_(torch.empty(length // rows, length // rows)))
        self.register_buffer("rotated_at", torch.tensor(-1.0))
        self.angle = nn.Parameter(torch.full((weight.shape[0],), float(angle)))
        self.alpha = nn.Parameter(weight.detach().abs().mean((1, 2, 3)))

    def _matrices(self, weight: Tensor) -> Tensor:
        filters = widened(weight).flatten(1)
        centred = filters - filters.mean(1, keepdim=True)
        variance = centred.square().sum(1, keepdim=True) / max(filters.shape[1] - 1, 1)
        return (centred * variance.where(variance > 1e-14, 1).rsqrt()).view(-1, len(self.left), len(self.right))

    def quantize(self, weight: Tensor, dtype: torch.dtype) -> QuantizedWeight:
        matrices = self._matrices(weight)
        with torch.autocast(weight.device.type, enabled=False):
            rotated = widened(self.left).T @ matrices.detach() @ widened(self.right)
        mixed = matrices + self.angle.sin().abs()[:, None, None] * (rotated - matrices)
        return rescaled(super().quantize(mixed.view(weight.shape), dtype), self.alpha)

    def start_epoch(self, weight: Tensor, epoch: float, epochs: float) -> None:
        super().start_epoch(weight, epoch, epochs)
        if self.rotated_at == epoch:  # a run resumed within this epoch
            return
        matrices, left, right = self._matrices(weight), widened(self.left), widened(self.right)
        for _ in range(_ALTERNATIONS):
            corners = sign(left.T @ matrices @ right)
            u, _, v_transposed = torch.linalg.svd(torch.einsum("nij,nkj->ik", corners @ right.T, matrices))
            left = (u @ v_transposed).T
            u, _, v_transposed = torch.linalg.svd(torch.einsum("nij,nik->jk", matrices, left @ corners))
            right = u @ v_transposed
        self.left.copy_(left)
        self.right.copy_(right)
        self.rotated_at.fill_(epoch)
