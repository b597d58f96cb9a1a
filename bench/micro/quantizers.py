"""Quantizers of activations, and of all the weights of a network."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

import fastbin
from bench.micro.case import Case, Work, random_images, with_compiled
from bench.peers import irnet
from bench.peers.libraries import installed_libraries
from bench.peers.minmax import Rounding, RunningQuantizer
from bench.peers.ssql import quantize_weight
from bench.tasks import OURS, Settings
from fastbin.layers import batched_weights, quantized_layers
from fastbin.models import start_epoch
from fastbin.quantizers import QuantizerSpec, input_quantizer

BITS = 4
Contenders = dict[str, Any]


class _PeerSign(nn.Module):
    one: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sharpness", torch.ones(()))
        self.register_buffer("peak", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return irnet.Sign.apply(x, self.sharpness, self.peak)


def sign_contenders(channels: int) -> Contenders:
    spec = QuantizerSpec("sign", options={"surrogate": "ede", "first_sharpness": 1.0})
    return {OURS: partial(input_quantizer, spec, channels), "eager": _PeerSign}


def round_contenders(channels: int) -> Contenders:
    peers = {"eager": Rounding, **installed_libraries(nn.Conv2d)}
    return {OURS: partial(input_quantizer, QuantizerSpec("minmax", BITS), channels)} | {
        name: lambda rounding=rounding: RunningQuantizer(rounding(BITS)) for name, rounding in peers.items()
    }


def activation_cases(settings: Settings) -> Iterator[Case]:
    shapes = settings.sized(
        [(256, 64, 32, 32), (256, 64, 56, 56), (100, 72, 53, 47)], [(32, 64, 32, 32)], [(2, 8, 4, 4)]
    )
    kinds = {"sign": sign_contenders, f"{BITS}-bit round-clip and range": round_contenders}
    for shape, (kind, contenders), backward in product(shapes, kinds.items(), (False, True)):
        # Backward reads a gradient and writes one. It also reads a sign's input, or a mask written for it.
        size = settings.dtype.itemsize
        moved = 2 * size + (0 if not backward else 3 * size if kind == "sign" else 2 * size + 2 / 8)
        yield Case(
            "Quantizers",
            f"{kind}, {passes(backward)}, {'x'.join(map(str, shape))}",
            lambda shape=shape: (random_images(settings, *shape, requires_grad=True),),  # type: ignore[misc]
            with_compiled(settings, contenders(shape[1]), on_a_cpu_too=backward),
            Work(torch.Size(shape).numel() * moved),
            backward,
        )


def passes(backward: bool) -> str:
    return "forward and backward" if backward else "forward"


def weight_cases(settings: Settings) -> Iterator[Case]:
    toy = [("irnet", "resnet20_cifar"), ("w4a4", "resnet20_cifar")]
    nets = [("irnet", "resnet18"), ("w4a4", "resnet50"), ("irnet", "resnet20_cifar")]
    for scheme, model in settings.sized(nets, nets, toy):
        yield Case(
            "Weights of a network",
            f"{scheme} {model}, forward and backward",
            tuple,
            with_compiled(
                settings,
                {
                    OURS: partial(_OurWeights, scheme, model, settings.dtype),
                    "eager": partial(_PeerWeights, scheme, model, settings.dtype),
                },
            ),
            None,
            backward=True,
        )


class _Weights(nn.Module):
    """Only the weights of a converted net's quantized layers."""

    def __init__(self, scheme: str, model: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.scheme, self.dtype = scheme, dtype
        self.layers: Any = nn.ModuleList(quantized_layers(fastbin.create_model(model, scheme)).values())
        start_epoch(self, 2, 3)  # where IR-Net's sharpness is 1


class _OurWeights(_Weights):
    def forward(self) -> list[Tensor]:
        with batched_weights(self):
            return [layer.quantized_weight(self.dtype).value for layer in self.layers]


class _PeerWeights(_Weights):
    def __init__(self, scheme: str, model: str, dtype: torch.dtype) -> None:
        super().__init__(scheme, model, dtype)
        self.layers = nn.ParameterList(layer.weight for layer in self.layers)
        self.sign = _PeerSign()

    def forward(self) -> list[Tensor]:
        return [self._quantize(weight).to(self.dtype) for weight in self.layers]

    def _quantize(self, weight: Tensor) -> Tensor:
        if self.scheme == "w4a4":
            return quantize_weight(weight, 15.0)
        deviation, mean = torch.std_mean(weight, (1, 2, 3), keepdim=True)
        standard = (weight - mean) / deviation
        return self.sign(standard) * standard.detach().abs().mean((1, 2, 3), keepdim=True).log2().round().exp2()
