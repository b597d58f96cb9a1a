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


def train_weights_alone(model, steps, images):
    """Nothing but the quantized weights may move, each by a small share of its size."""
    model.requires_grad_(False)
    weights = [layer.weight.requires_grad_() for layer in quantized_layers(model).values()]
    return train(model, steps, images, [{"params": [w], "lr": 0.02 * w.std().item()} for w in weights])


@pytest.mark.parametrize("scheme", ["irnet", "bbg", "w4a4", "lsq-w4a4"])
@pytest.mark.parametrize("name", [name for name in TINY if name != "reactnet_a"])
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

    losses = train_weights_alone(model, 6, images)
    assert losses[-1] < losses[0], losses


@pytest.mark.parametrize("scheme", ["reactnet", "bbg", "w4a4"])
def test_reactnet_a_learns_and_saves(scheme, tmp_path):
    """Its 26 units in a row make the loss of a single step noisy, so it takes more steps to tell."""
    model, images = tiny("reactnet_a", scheme, num_classes=100, width=1 / 4), photos(8, 64)
    assert training_faults(model, images) + evaluation_faults(model, images, tmp_path / "model.safetensors") == []
    losses = train_weights_alone(model, 20, images)
    assert sum(losses[-5:]) < 0.9 * sum(losses[:5]), losses
