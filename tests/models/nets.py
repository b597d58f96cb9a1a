"""Tiny members of timm's families, and what the model tests do with them."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import fastbin
from bench.model_support import photo_crops

CLASSES = 4
_RESNET = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)}
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
_SWIN = {"img_size": 32, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
TINY = {
    "resnet18": _RESNET,
    "resnext50_32x4d": _RESNET | {"cardinality": 4, "base_width": 16},
    "regnety_002": {},
    "vgg11": {"mlp_ratio": 1 / 256},
    "densenet121": {"block_config": (2, 2), "growth_rate": 8},
    "mobilenetv2_035": {},
    "mobilenetv3_small_050": {},
    "mobilenetv4_conv_small_035": {},
    "test_efficientnet": {},
    "tf_efficientnet_b0": {},
    "convnext_atto": {"depths": (1, 1, 1, 1), "dims": (16, 16, 32, 32)},
    "vit_tiny_patch16_224": _VIT,
    "deit_tiny_distilled_patch16_224": _VIT,
    "swin_tiny_patch4_window7_224": _SWIN,
    "swinv2_tiny_window8_256": _SWIN,
    "beit_base_patch16_224": _VIT,
    "eva02_tiny_patch14_224": _VIT,
    "mixer_s32_224": {"img_size": 64, "mlp_ratio": (1 / 16, 1 / 16)},
    "test_nfnet": {},
    "resnet20_cifar": {"width": 0.5},
    "vgg_small": {"width": 1 / 16},
    "reactnet_a": {"width": 1 / 8},
}


def tiny(name, scheme="float", **arguments):
    return fastbin.create_model(name, scheme, **{"num_classes": CLASSES} | TINY[name] | arguments)


@cache
def _photos(count, side):
    return photo_crops(count, side)


def photos(count=8, side=32):
    return _photos(count, side).clone()


def loss_of(model, images):
    return F.cross_entropy(model(images), torch.arange(len(images)) % CLASSES)


def train(model, steps=2, images=None, groups=None):
    """Adam on one batch. Returns the loss before each step."""
    images = photos() if images is None else images
    optimizer = torch.optim.Adam(groups or model.parameters(), 3e-3, fused=True)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model.train(), images)
        loss.backward()
        optimizer.step()
        fastbin.after_step(model)
        losses.append(loss.item())
    return losses


def trained(name, scheme, **arguments):
    model = tiny(name, scheme, **arguments)
    train(model)
    return model.eval()


def state_of(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class OwnNet(nn.Module):
    """What a user might write: activations as functions, a layer called twice and one never called."""

    def __init__(self, width=8):
        super().__init__()
        self.out = nn.Linear(width, CLASSES)
        self.hidden = nn.Linear(width, width)
        self.spare = nn.Linear(width, width)
        self.twice = nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect")
        self.stem = nn.Conv2d(3, width, 3, 2)

    def forward(self, images):
        x = self.twice(self.twice(self.stem(images).relu()).relu())
        return self.out(self.hidden(x.relu().mean((2, 3))).relu())
