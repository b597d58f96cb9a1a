import torch
from torch import nn

import fastbin

SIDE = 8


def small_net(scheme, norm=nn.BatchNorm2d):
    """Two binary convolutions, named 2 and 4, between a float stem and a float classifier."""
    layers = []
    for inputs, outputs, stride in ((3, 8, 1), (8, 8, 1), (8, 16, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
    return fastbin.quantize(net, scheme, example=torch.randn(2, 3, SIDE, SIDE))


def make_batch(indices, dtype=torch.float32, device="cpu", side=SIDE):
    indices = torch.tensor(list(indices))
    images = torch.randn(len(indices), 3, side, side, dtype=dtype)
    return {"images": images.to(device), "labels": (indices % 3).to(device), "indices": indices.to(device)}
