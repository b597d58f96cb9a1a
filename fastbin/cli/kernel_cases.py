"""Small computations that between them launch every kernel, each judged beside its reference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fastbin.deploy import freeze
from fastbin.fusion.unit import Flow, Shortcut, Unit
from fastbin.fusion.walk import run_block
from fastbin.layers import QuantConv2d, RPReLU
from fastbin.ops.backend import Backend, use_backend, without_tf32
from fastbin.ops.critic import CriticForm, contrastive_loss
from fastbin.ops.critic_views import pooled_views
from fastbin.ops.quantize import fake_quantize
from fastbin.ops.rules import make_grid
from fastbin.schemes import get_scheme

Case = Callable[[Tensor], tuple[Tensor, nn.Module | None]]
"""From images [N, 32, H, W] to an output, and the module whose parameters' gradients count too."""

CHANNELS = 32
_FLOOR = 1e-3  # float32 sums in another order can flip a mask at its bound


def _layer(scheme: str, x: Tensor, size: int = 3, **options: int) -> QuantConv2d:
    chosen = get_scheme(scheme)
    layer = QuantConv2d(
        CHANNELS, CHANNELS, size, padding=size // 2, bias=False, weight=chosen.weight, activation=chosen.activation,
        **options,
    )  # fmt: skip
    return layer.to(x.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _rounding(x: Tensor) -> tuple[Tensor, None]:
    return fake_quantize(x, make_grid(torch.full((1,), 0.25, device=x.device), 0, -8, 7), "round"), None


def _convolution(scheme: str, x: Tensor, **options: int) -> tuple[Tensor, nn.Module]:
    layer = _layer(scheme, x, **options)
    return layer(x), layer


def _unit(scheme: str, activation: Callable[[], nn.Module], x: Tensor) -> tuple[Tensor, nn.Module]:
    parts = nn.ModuleList([_layer(scheme, x), nn.BatchNorm2d(CHANNELS), activation()]).to(x.device)
    conv, norm, act = parts
    return run_block(Flow(x), [Unit(conv, norm, act, Shortcut("unit"))], [Unit(conv, norm)]).value, parts


def _stem(x: Tensor) -> tuple[Tensor, nn.Module]:
    parts = nn.ModuleList([nn.Conv2d(3, CHANNELS, 7, 2, 3, bias=False), nn.BatchNorm2d(CHANNELS)]).to(x.device)
    images = x[:, :3].contiguous(memory_format=torch.channels_last)
    return run_block(Flow(images), [Unit(parts[0], parts[1], nn.ReLU(), after=[nn.MaxPool2d(3, 2, 1)])]).value, parts


def _views(x: Tensor) -> tuple[Tensor, None]:
    return torch.cat(pooled_views(x, make_grid(torch.ones(1, device=x.device)), "sign_ede")), None


def _critic(form: CriticForm, x: Tensor) -> tuple[Tensor, None]:
    rows = nn.functional.normalize(x.movedim(1, -1).flatten(0, 2).float(), dim=1)
    anchors, positives, keys = rows.tensor_split(4)[:3]
    return contrastive_loss(anchors, positives, keys, temperature=0.2, form=form), None


def _packed(x: Tensor) -> tuple[Tensor, None]:
    engine = freeze(nn.Sequential(_layer("bireal", x))).to(x.device)
    return engine(x.detach()) + 0 * x, None


CASES: dict[str, Case] = {
    "round-clip": _rounding,
    "binary convolution, stride 2": partial(_convolution, "bnn", stride=2),
    "8-bit matmul": partial(_convolution, "w8a8", size=1),
    "4-bit depthwise convolution": partial(_convolution, "w4a4", groups=CHANNELS),
    "LSQ convolution": partial(_convolution, "lsq-w4a4"),
    "IR-Net unit": partial(_unit, "irnet", nn.Hardtanh),
    "ReActNet unit": partial(_unit, "reactnet", partial(RPReLU, CHANNELS)),
    "BBG unit": partial(_unit, "bbg", nn.Identity),
    "4-bit unit": partial(_unit, "w4a4", nn.SiLU),
    "stem": _stem,
    "CMIM's views": _views,
    "critic, NCE": partial(_critic, "nce"),
    "critic, softmax": partial(_critic, "softmax"),
    "packed layer": _packed,
}


def _results(case: Case, images: Tensor, dtype: torch.dtype, backend: Backend) -> list[Tensor]:
    x = images.to(dtype).detach().requires_grad_()
    with torch.random.fork_rng(devices=[]), use_backend(backend), without_tf32():
        torch.default_generator.manual_seed(0)
        with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
            output, module = case(x)
        output.backward(torch.randn(output.shape).to(output))
    weights = [] if module is None else [weight.grad for weight in module.parameters() if weight.numel() > 1]
    return [result.detach().float() for result in (output, x.grad, *weights) if result is not None]


def relative_error(
    case: Case, shape: tuple[int, int], device: torch.device, dtype: torch.dtype, backend: Backend
) -> float:
    """The worst error of the output and the gradients, as a share of what is allowed: up to 1 is right.

    Allowed is twice the error that the references have in `dtype`, both measured from the references in float32.
    `shape` is the number of images and their side.
    """
    count, side = shape
    noise = torch.randn(count, side, side, CHANNELS, generator=torch.Generator().manual_seed(0))
    images = (noise * 16).round().div(16).movedim(-1, 1).to(device)  # every dtype holds these, so codes agree
    runs = (torch.float32, "torch"), (dtype, "torch"), (dtype, backend)
    shares = [
        (own - exact).norm() / (2 * (plain - exact).norm() + _FLOOR * exact.norm() + 1e-30)
        for exact, plain, own in zip(*(_results(case, images, *run) for run in runs), strict=True)  # type: ignore[arg-type]
    ]
    return torch.stack(shares).max().item()
