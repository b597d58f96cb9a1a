"""The fused forms of timm's other blocks against timm's own code."""

import copy

import pytest
import timm
import torch
from timm.layers import BatchNormAct2d, convert_sync_batchnorm
from timm.models._efficientnet_blocks import ConvBnAct, DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import nn
from torch.testing import assert_close

import fastbin
from fastbin.fusion import parts
from fastbin.layers import unfused
from fastbin.ops import quantize
from tests.layers.test_fused_unit import train_steps


@pytest.fixture
def fusing_references(monkeypatch):
    """Whole nets can be compared in float64 only, where the kernels do not run."""
    monkeypatch.setattr(parts, "repays_fusing", lambda tensor: parts.is_fusing())


def assert_equals_timm(model, shape=(3, 3, 40, 36)):
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.normal_(parameter, 0.5, 0.5)
    model, results = model.double(), []
    batches = torch.randn(2, *shape, dtype=torch.float64)
    for net, around in ((copy.deepcopy(model), unfused), (model, torch.enable_grad)):
        torch.manual_seed(1)  # for drop_path
        results.append(train_steps(net, batches, around))
    assert_close(*results, rtol=1e-6, atol=1e-6)


def blocks(scheme="w4a4"):
    stage = nn.Sequential(
        ConvBnAct(8, 8, 3, skip=True),
        DepthwiseSeparableConv(8, 8, pw_act=True),
        InvertedResidual(8, 8, exp_ratio=3, act_layer=nn.Hardswish),
        InvertedResidual(8, 16, stride=2, s2d=1, act_layer=nn.SiLU, se_layer=SqueezeExcite),
        InvertedResidual(16, 16, stride=2, aa_layer=nn.AvgPool2d),
    )
    model = nn.Sequential(nn.Conv2d(3, 8, 1), stage, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 2))
    return fastbin.quantize(model, scheme, torch.zeros(2, 3, 32, 32))


@pytest.mark.parametrize("scheme", ["w4a4", "lsq-w3a3", "w4a32", "irnet"])
def test_every_kind_of_block_agrees(scheme, fusing_references):
    assert_equals_timm(blocks(scheme))


@pytest.mark.parametrize(
    ("name", "options"),
    [("test_efficientnet", {"drop_path_rate": 0.5}), ("test_efficientnet_gn", {}), ("test_byobnet", {})],
)
def test_timm_nets_agree(name, options, fusing_references):
    assert_equals_timm(fastbin.create_model(name, scheme="w4a4", num_classes=5, **options))


@pytest.mark.parametrize("name", ["1", "1.2", "1.2.conv_dw", "1.2.bn1", "1.2.bn2.act", "1.2.bn3.act", "1.2.se"])
def test_a_hook_is_called_and_what_it_returns_is_used(name, fusing_references):
    model = blocks()
    model.get_submodule(name).register_forward_hook(lambda module, inputs, output: output.flip(3) * 2)
    assert_equals_timm(model)


def test_a_layer_gets_its_codes_from_the_unit_before_it(fusing_references, monkeypatch):
    stage, x, encoded = blocks()[1][2:4], torch.randn(2, 8, 8, 8), []
    for _ in range(3):  # the first passes take each layer's range from its input
        stage(x)
    encode = quantize.encode
    monkeypatch.setattr(quantize, "encode", lambda *args: (encoded.append(args[1].shape[1]), encode(*args))[1])
    stage(x)
    # Only the stage's input, squeeze-excite's two layers and its result are left.
    assert len(encoded) == 4


def test_a_block_on_the_kernels_agrees_with_timm(device):
    block = blocks("w8a32")[1][2].to(device, memory_format=torch.channels_last)
    twin, batches = copy.deepcopy(block), torch.randn(2, 3, 8, 5, 6, device=device)
    with fastbin.use_backend("triton"):
        actual = train_steps(block, batches)
    with fastbin.use_backend("torch"):
        assert_close(actual, train_steps(twin, batches, unfused), rtol=1e-3, atol=1e-3)


def test_sync_batch_norm_keeps_the_activation_and_the_model_saves(tmp_path):
    model = fastbin.quantize(timm.create_model("test_efficientnet"), "w8a8")
    x = torch.randn(2, 3, 32, 32)
    model(x)
    synced = convert_sync_batchnorm(copy.deepcopy(model)).eval()
    assert not any(isinstance(module, BatchNormAct2d) for module in synced.modules())
    fastbin.save(synced, tmp_path / "model.safetensors")
    assert_close(fastbin.load(tmp_path / "model.safetensors").eval()(x), model.eval()(x))
