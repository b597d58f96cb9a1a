"""Small models with the state of trained ones: no statistic, gain or range is at its starting value."""

from dataclasses import replace

import torch
from torch import nn

import fastbin
from fastbin.layers import RPReLU
from fastbin.schemes import BINARY_SCHEMES

SIZE = 16
METADATA = {
    "classes": list("abcdefghij"),
    "preprocessing": {"size": SIZE, "crop": 1.0, "mean": [0.5] * 3, "std": [0.25] * 3},
}
MULTI_BIT = ["w1a1", "w2a2", "w3a5", "w4a4", "w7a6", "w8a8", "w4a32", "w32a4"]
LEARNED = ["lsq-w1a2", "lsq-w4a4", "pact-w3a3", "dorefa-w2a2", "dorefa-w8a8", "dorefa-w1a4"]
SCHEMES = ["float", *BINARY_SCHEMES, *MULTI_BIT, *LEARNED]
SSQL_PLACEMENT = replace(fastbin.get_scheme("w4a4"), placement="outputs")
SHALLOW = {"layers": (1, 1, 1, 1), "channels": (64, 16, 24, 32)}
"""Arguments that shrink timm's ResNets."""


def images(count=4, size=SIZE, seed=1):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def settle(model, example):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.uniform_(0.5, 1.5)[::5] *= -1
            module.bias.normal_(0, 0.3)
            module.momentum = 0.9
        elif isinstance(module, RPReLU):
            module.shift.normal_(0, 0.2), module.offset.normal_(0, 0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("quantizer.shift"):
            parameter.normal_(0, 0.2)
        elif "gate" in name or name.endswith(".clip") or "output_scale" in name:
            parameter.uniform_(0.5, 1.5)
    model.train()
    for _ in range(2):
        model(example)
    return model.eval()


def own_net():
    """Not from timm, with the kinds of window that ResNets lack."""
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.Conv2d(6, 9, (3, 2), stride=(2, 1), padding=(2, 1), dilation=(2, 1)),
        nn.BatchNorm2d(9),
        nn.Conv2d(9, 9, 3, padding=1, groups=3, padding_mode="reflect"),
        nn.Conv2d(9, 5, 1),
        nn.Linear(17, 7),
        nn.Flatten(),
        nn.Linear(5 * 8 * 7, 12),
        nn.BatchNorm1d(12),
        nn.Linear(12, 10),
    )


def trained(scheme, name="resnet20_cifar", size=SIZE, **arguments):
    arguments = arguments or ({"width": 0.5} if name == "resnet20_cifar" else {})
    model = fastbin.create_model(name, scheme, **{"num_classes": 10, **arguments})
    model.metadata = METADATA | {"preprocessing": METADATA["preprocessing"] | {"size": size}}
    return settle(model, images(8, size, seed=0))


def packed(model, folder, **options):
    fastbin.export(model, folder / "packed.safetensors")
    return fastbin.load(folder / "packed.safetensors", **options)
