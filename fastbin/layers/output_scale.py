"""XNOR++'s learned scale on a layer's output."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class OutputScale(nn.Module):
    """The outer product of a factor per channel, per row and per column. Other sizes interpolate them."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.channels = nn.Parameter(torch.ones(channels))
        self.rows = nn.Parameter(torch.ones(height))
        self.columns = nn.Parameter(torch.ones(width))

    def factors(self, height: int, width: int) -> Tensor:
        rows, columns = (
            factor if len(factor) == size else F.interpolate(factor[None, None], size, mode="linear")[0, 0]
            for factor, size in ((self.rows, height), (self.columns, width))
        )
        return (rows[:, None, None] * columns[:, None] * self.channels).permute(2, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factors(x.shape[2], x.shape[3]).to(x.dtype)
