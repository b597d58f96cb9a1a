import torch

from fastbin.ops import rules
from fastbin.ops.backend import use_backend

LAYOUTS = (torch.contiguous_format, torch.channels_last)


def on_both_backends(function):
    """The results of `function()` from the references and from the kernels."""
    results = []
    for backend in ("torch", "triton"):
        with use_backend(backend):
            results.append(function())
    return results


def grid_for(rule, bits=4, channels=1, zero=None, scale=0.25):
    """A grid of the kind that quantizers pair with this rule."""
    scales = torch.linspace(scale, 1.7 * scale, channels)
    if rules.is_sign(rule):
        shift = torch.linspace(-0.3, 0.4, channels) if rule == "sign_shifted" else 0.0
        return rules.make_grid(torch.ones(channels), sharpness=0.7, gain=1.4, shift=shift)
    if rule == "round_open":
        return rules.make_grid(torch.ones(channels), low=0.0)
    half = 2 ** (bits - 1)
    return rules.make_grid(scales, -(half // 2) if zero is None else zero, -half, half - 1)


def leaf(tensor, device, dtype=None):
    return tensor.detach().to(device, dtype).clone().requires_grad_()


def error(value, exact):
    """The root mean square of the difference, relative to that of the exact value."""
    exact = exact.double().cpu()
    return ((value.double().cpu() - exact).norm() / exact.norm().clamp(min=1e-30)).item()
