"""Surrogate gradients in plain PyTorch: the slopes that stand in for that of sign."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.ops import rules
from fastbin.ops.backend import widened
from fastbin.quantizers.registry import Registry

Surrogate = Callable[[Tensor, Tensor], Tensor]
KERNEL_SURROGATES = ("identity", "clip", "poly", "ede", "rbnn")
FIRST_SHARPNESS, LAST_SHARPNESS = 0.01, 10.0


def scheduled_sharpness(progress: Any, first: float = FIRST_SHARPNESS) -> Any:
    """The sharpness of "ede" and "rbnn", which rises geometrically over a run."""
    return first * (LAST_SHARPNESS / first) ** progress


def _built_in_slope(name: str, x: Tensor, progress: Tensor) -> Tensor:
    sharpness = scheduled_sharpness(progress)
    return rules.through_surrogate(torch.ones_like(x), x, sharpness, (1 / sharpness).clamp(min=1), f"sign_{name}")


SURROGATES: Registry[Surrogate] = Registry(
    "surrogate", {name: partial(_built_in_slope, name) for name in KERNEL_SURROGATES}
)


def register_surrogate(name: str, slope: Surrogate) -> None:
    """Name a surrogate gradient, for `Scheme.with_surrogate` and `Sign`.

    Args:
        slope: `slope(x, progress)` returns what stands in for the derivative of sign at each element of x.
            x is float32 or wider. `progress` is a 0-d tensor on its device, which `fastbin.start_epoch`
            moves from 0 to 1.
    """
    x = torch.linspace(-2, 2, 6).view(2, 3)
    try:
        torch.as_tensor(slope(x, torch.tensor(0.5))).expand_as(x)
    except (TypeError, RuntimeError) as error:
        raise FastbinError(
            f"The surrogate {name!r} must map the tensors (x, progress) to a slope for each element of x: {error}"
        ) from error
    SURROGATES.add(name, slope)


class _WithSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, progress: Tensor, slope: Surrogate) -> Tensor:
        ctx.save_for_backward(x, progress)
        ctx.slope = slope
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        x, progress = ctx.saved_tensors
        # Copies, since a slope may work in place.
        slope = ctx.slope(widened(x).clone(), widened(progress).clone())
        return (upstream * slope).to(upstream.dtype), None, None


class Sign(nn.Module):
    """+1 for x >= 0 and otherwise -1, in the shape and dtype of x, with the named surrogate as its gradient."""

    progress: Tensor

    def __init__(self, surrogate: str = "clip") -> None:
        super().__init__()
        SURROGATES.find(surrogate)
        self.surrogate = surrogate
        self.register_buffer("progress", torch.zeros(()))

    def with_slope(self, x: Tensor) -> Tensor:
        """x itself, whose gradient is multiplied by the surrogate."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return x
        return _WithSlope.apply(x, self.progress, SURROGATES.find(self.surrogate))

    def forward(self, x: Tensor) -> Tensor:
        signs = rules.sign(x).where(~x.isnan(), x.detach())
        return with_gradient_of(signs, self.with_slope(x).nan_to_num()) if x.requires_grad else signs


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """Exactly `value` forward, and `source` backward."""
    return value.detach() + (source - source.detach())
