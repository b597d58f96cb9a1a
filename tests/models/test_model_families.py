"""A small member of each family, through two binary and two multi-bit schemes."""

import copy
from functools import cache

import pytest
import torch

import fastbin
from bench.model_support import evaluation_faults, open_closed_gains, training_faults
from fastbin.layers import quantized_layers
from tests.models.nets import TINY, photos, tiny, train

DEEP = [name for name in TINY if "mobilenet" in name or "efficientnet" in name]
"""At 32 px their last BatchNorms would see one pixel of each image, which makes the loss a matter of chance."""


@cache
def float_model(name):
    torch.manual_seed(0)
    model = tiny(name, num_classes=100)
    open_closed_gains(model)
    return model


@pytest.mark.parametrize("scheme", ["irnet", "bbg", "w4a4", "lsq-w4a4"])
@pytest.mark.parametrize("name", TINY)
def test_a_family_converts_learns_and_saves(name, scheme, tmp_path):
    images = photos(8, 64 if name in DEEP else TINY[name].get("img_size", 32))
    model = fastbin.quantize(copy.deepcopy(float_model(name)), scheme, images[:1])
    assert training_faults(model, images) == []
    layers = quantized_layers(model)
    assert [name for name, layer in layers.items() if not layer.weight.grad.any()] == []
    assert evaluation_faults(model, images, tmp_path / "model.safetensors") == []

    rows = fastbin.summary(model).layers
    assert all(row.is_quantized or row.note for row in rows)
    assert {row.note for row in rows if not row.is_quantized} <= {
        "first layer",
        "classifier",
        "downsampling",
        "its input is constant",
    }

    # Nothing but the quantized weights may move, each by a small share of its size.
    model.requires_grad_(False)
    weights = [layer.weight.requires_grad_() for layer in layers.values()]
    groups = [{"params": [weight], "lr": 0.02 * weight.std().item()} for weight in weights]
    losses = train(model, 6, images, groups)
    assert losses[-1] < losses[0], losses
