"""Blocks from outside the package."""

import copy
import pickle

import pytest
import torch
from timm.models.resnet import BasicBlock
from torch import nn
from torch.testing import assert_close

import fastbin
from fastbin import FastbinError
from fastbin.fusion import Shortcut, Unit, register_block, registered
from fastbin.layers import quantized_layers
from fastbin.ops import quantize
from tests.models.nets import photos, train


class Wide(nn.Module):
    def __init__(self, width=8, drop=0.0):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.act, self.drop = nn.ReLU(), nn.Dropout(drop)

    def forward(self, features):
        return self.act(self.drop(self.bn2(self.conv2(self.act(self.bn1(self.conv1(features)))))) + features)


def wide_units(block):
    return [Unit(block.conv1, block.bn1, block.act), Unit(block.conv2, block.bn2, block.act, Shortcut("block"))]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setattr(registered, "_DESCRIPTIONS", {})
    register_block(Wide, wide_units)


def net(block=Wide):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Sequential(block(), block()), *head)


@pytest.mark.parametrize("scheme", ["w4a4", "irnet", "reactnet", "bbg"])
def test_it_trains_as_a_resnets_block_of_the_same_build_does(scheme, tmp_path):
    model, twin = net(), net(lambda: BasicBlock(8, 8))
    twin.load_state_dict(model.state_dict())
    x = photos().double()
    for each in (model, twin):
        fastbin.quantize(each.double(), scheme, x)
    assert_close(train(model, 3, x), train(twin, 3, x))
    assert isinstance(model[1][0], Wide)
    logits = model.eval()(x)
    assert_close(pickle.loads(pickle.dumps(model))(x), logits)
    for write in (fastbin.save, fastbin.export):
        write(model, path := tmp_path / f"{write.__name__}.safetensors")
        assert_close(fastbin.load(path, into=net().double())(x), logits)


def test_each_unit_makes_the_codes_of_the_next_and_keywords_work(monkeypatch):
    model, encoded = fastbin.quantize(net(), "w4a4", photos(1)), []
    model(photos())
    encode = quantize.encode
    monkeypatch.setattr(quantize, "encode", lambda *args: (encoded.append(1), encode(*args))[1])
    model.eval()(photos())
    assert len(encoded) == 1
    x = torch.randn(2, 8, 4, 4)
    assert_close(model[1][0](features=x), model[1][0](x))


@pytest.mark.parametrize(
    ("units", "drop", "message"),
    [
        (lambda block: [wide_units(block)[1]] * 2, 0.0, "in evaluation"),
        (wide_units, 0.5, "in training"),
        (lambda block: [block.conv1], 0.0, "list of fastbin.Unit"),
    ],
)
def test_a_wrong_description_is_refused(units, drop, message):
    register_block(Wide, units)
    model = net(lambda: Wide(drop=drop))
    nn.init.zeros_(model[1][0].bn2.weight)
    with pytest.raises(FastbinError, match=rf"1\.0 \(Wide\).*{message}"):
        fastbin.quantize(model, "w4a4", photos(1))
    assert not quantized_layers(model)


def test_a_file_needs_the_registration_that_it_was_saved_under(tmp_path):
    plain = net()
    fastbin.save(fastbin.quantize(copy.deepcopy(plain), "irnet", photos(1)), tmp_path / "m.safetensors")
    registered._DESCRIPTIONS.clear()
    with pytest.raises(FastbinError, match="register_block"):
        fastbin.load(tmp_path / "m.safetensors", into=plain)
    with pytest.raises(FastbinError, match="takes one tensor"):
        register_block(nn.MultiheadAttention, wide_units)
