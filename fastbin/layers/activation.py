"""ReActNet's activation."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RPReLU(nn.Module):
    """PReLU(x + shift) + offset, all learned per channel, on [N, channels, H, W]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(channels))
        self.slope = nn.Parameter(torch.full((channels,), 0.25))
        self.offset = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        shifted = (x + self.shift[:, None, None]).to(x.dtype)
        return (F.prelu(shifted, self.slope.to(x.dtype)) + self.offset[:, None, None]).to(x.dtype)
