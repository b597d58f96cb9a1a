"""A real-valued shortcut around one binary convolution, for nets that were not built for signs.

Without it a chain of binary convolutions, such as a MobileNet, passes on next to nothing of its input,
and its gradient grows severalfold with each layer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BRANCH_GAIN = 0.3  # of the convolution against the shortcut, at first


class Bypass(nn.Module):
    """scale * convolution + input, the input being pooled, and repeated or folded, to the output's shape."""

    unit: Tensor

    def __init__(self, channels: int, filter_norm: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(channels))
        self.register_buffer("unit", _BRANCH_GAIN / filter_norm.where(filter_norm > 0, 1))

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        channels = output.shape[-3]
        if x.shape[-2:] != output.shape[-2:]:
            x = F.adaptive_avg_pool2d(x, (output.shape[-2], output.shape[-1]))
        if x.shape[-3] < channels:
            x = torch.cat([x] * -(-channels // x.shape[-3]), -3)[..., :channels, :, :]
        elif x.shape[-3] > channels:
            if missing := -x.shape[-3] % channels:
                x = F.pad(x, (0, 0, 0, 0, 0, missing))
            x = x.unflatten(-3, (-1, channels)).mean(-4)
        scale = (self.scale * self.unit).to(output.dtype)
        return output * scale[:, None, None] + x.to(output.dtype)


def _run_bypass(layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor) -> Tensor:
    x = next(iter((*args, *kwargs.values())))
    bypass = layer.bypass
    if isinstance(layer, nn.Conv1d):
        return bypass(x.unsqueeze(-2), output.unsqueeze(-2)).squeeze(-2)
    return bypass(x, output)


def add_bypass(layer: Any) -> None:
    filters, quantizer = layer.latent_weight().detach().flatten(1), layer.weight_quantizer
    if quantizer is not None and not quantizer.follows_magnitude(quantizer.spec):
        filters = torch.ones_like(filters[:1])
    layer.bypass = layer.adopt(Bypass(layer.out_channels, filters.float().norm(dim=1).mean()))
    # As a hook it outlasts every change of the layer's class, and keeps the layer out of fused units.
    layer.register_forward_hook(_run_bypass, prepend=True, with_kwargs=True)


def remove_bypass(layer: nn.Module) -> None:
    """Undo `add_bypass`, if the layer has one."""
    for key in [key for key, hook in layer._forward_hooks.items() if hook is _run_bypass]:
        del layer._forward_hooks[key], layer._forward_hooks_with_kwargs[key], layer.bypass
