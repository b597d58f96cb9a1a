"""Block forms, the bypass, SSQL's placement and the papers' nets, against their formulas."""

from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock
from torch import nn

import fastbin
from bench.model_support import training_faults
from fastbin import get_scheme
from fastbin.layers import quantized_layers, tap_inputs
from fastbin.models.conversion.bypass import Bypass
from fastbin.schemes import BINARY_SCHEMES
from tests.models.nets import loss_of, photos, tiny

OUTPUTS = replace(get_scheme("w3a2"), placement="outputs")


def with_block(name, **fields):
    return replace(get_scheme(name), block=replace(get_scheme(name).block, **fields))


def unit(block, number, x):
    return getattr(block, f"bn{number}")(getattr(block, f"conv{number}")(x))


def single_skip(block, x):
    return F.hardtanh(unit(block, 2, F.hardtanh(unit(block, 1, x))) + block.downsample(x))


def double_skip(block, x):
    middle = F.hardtanh(unit(block, 1, x) + block.downsample(x))
    return F.hardtanh(unit(block, 2, middle) + middle)


def bireal(block, x):
    middle = unit(block, 1, x) + block.downsample(F.avg_pool2d(x, 2))
    return unit(block, 2, middle) + middle


def reactnet(block, x):
    def rprelu(act, x):
        return F.prelu(x + act.shift[:, None, None], act.slope) + act.offset[:, None, None]

    middle = rprelu(block.act1, unit(block, 1, x) + block.downsample(F.avg_pool2d(x, 2)))
    return rprelu(block.act2, unit(block, 2, middle) + middle)


def gated(block, x):
    middle = unit(block, 1, x) + block.gate1[:, None, None] * block.downsample(x)
    return unit(block, 2, middle) + block.gate2[:, None, None] * middle


def no_shortcut(block, x):
    return unit(block, 2, unit(block, 1, x))


@pytest.mark.parametrize(
    ("scheme", "formula"),
    [
        *((name, single_skip) for name in ("bnn", "xnor", "xnorpp", "dorefa")),
        *((name, double_skip) for name in ("irnet", "rbnn", "w1a1")),
        ("bireal", bireal),
        ("reactnet", reactnet),
        ("bbg", gated),
        (with_block("bbg", shortcut="none"), no_shortcut),
    ],
)
def test_block_forms(scheme, formula):
    block, x = tiny("resnet18", scheme).layer3[0].double(), torch.randn(4, 16, 6, 6).double()
    for parameter in block.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.2, 1)
    block(x)
    torch.testing.assert_close(block.eval()(x), formula(block, x))
    assert list(quantized_layers(block)) == ["conv1", "conv2"]


@pytest.mark.parametrize("scheme", [*BINARY_SCHEMES, "w1a1", "lsq-w1a1", "pact-w1a1"])
@pytest.mark.parametrize("name", ["resnet20_cifar", "vgg_small", "reactnet_a", "densenet121"])
def test_each_binary_layer_sees_both_codes(name, scheme):
    assert training_faults(tiny(name, scheme), photos(4)) == []


@pytest.mark.parametrize(
    "arguments",
    [
        {"stem_type": "deep", "stem_width": 8, "replace_stem_pool": True, "avg_down": True},
        {"aa_layer": nn.AvgPool2d, "block_args": {"attn_layer": "se"}, "drop_path_rate": 0.1},
        {"output_stride": 8},
    ],
)
@pytest.mark.parametrize("scheme", ["bnn", "bireal"])
def test_resnet_variants_leave_no_relu_before_a_sign(arguments, scheme):
    assert training_faults(tiny("resnet18", scheme, zero_init_last=False, **arguments), photos(4)) == []


def test_resnet_blocks_behind_a_stem_that_is_not_a_resnets():
    stage = nn.Sequential(BasicBlock(8, 8), BasicBlock(8, 8))
    stem = {"conv1": nn.Conv2d(3, 8, 3), "bn1": nn.BatchNorm2d(8), "act1": nn.ReLU(), "act2": nn.ReLU()}
    model = nn.Sequential(OrderedDict(**stem, layer1=stage, head=nn.Conv2d(8, 2, 1)))
    assert training_faults(fastbin.quantize(model, "irnet", photos(1)), photos(4)) == []
    assert [block.conv1.input_quantizer.standardize for block in stage] == [True, False]


@pytest.mark.parametrize(
    ("channels", "expected"), [(3, [1, 2, 6]), (7, [1, 2, 6, 1, 2, 6, 1]), (1, [3]), (2, [3.5, 1])]
)
def test_a_bypass_pools_its_input_and_repeats_or_folds_its_channels(channels, expected):
    x = torch.tensor([1.0, 2, 6])[None, :, None, None] + torch.tensor([[1.0, -1], [3, -3]])
    output = Bypass(channels, filter_norm=torch.tensor(3.0))(x, torch.full((1, channels, 1, 1), 100.0))
    torch.testing.assert_close(output.flatten(), 10.0 + torch.tensor(expected))


def test_the_bypass_keeps_a_mobilenets_gradient_from_exploding():
    def first_gradient(scheme):
        torch.manual_seed(0)
        model = tiny("mobilenetv2_035", scheme)
        loss_of(model, photos(8, 64)).backward()
        return model.conv_stem.weight.grad.norm()

    assert first_gradient("bbg") < first_gradient("float") < first_gradient(with_block("bbg", bypass=False)) / 1000


def test_a_net_that_was_built_for_signs_gets_nothing_added():
    def layer(inputs):
        return nn.Conv2d(inputs, 4, 3), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.Hardtanh()

    model = fastbin.quantize(nn.Sequential(*layer(3), *layer(4), nn.Conv2d(4, 2, 1)), "bnn")
    assert [(row.name, row.note) for row in fastbin.summary(model).layers if row.is_quantized] == [("4", "")]


def test_output_placement_quantizes_the_stem_at_8_bits_and_keeps_it_there():
    model = tiny("resnet18", replace(get_scheme("w8a8"), placement="outputs"))
    fastbin.set_bits(model, weight=3, activation=2)
    bits = {row.name: (row.weight_bits, row.activation_bits) for row in fastbin.summary(model).layers}
    assert [bits.pop(name) for name in ("conv1", "layer1.0.conv1", "layer1.0.downsample.0", "fc")] == [
        (8, 32),
        (3, 8),
        (3, 8),
        (32, 32),
    ]
    assert set(bits.values()) == {(3, 2)}


def test_output_placement_gives_shortcuts_and_features_the_quantized_values():
    model, images = tiny("resnet20_cifar", OUTPUTS).double(), photos().double()
    block = fastbin.calibrate(model, [images]).eval().layer2[1]
    with tap_inputs([block.conv1]) as inputs:
        features = model.forward_features(images)
    x = inputs[0][0]
    expected = (unit(block, 2, unit(block, 1, x).relu()) + block.conv1.input_quantizer(x)).relu()
    torch.testing.assert_close(block(x), expected)
    assert 1 < len(features.unique()) <= 4


def test_output_placement_is_input_placement_outside_resnets():
    assert repr(tiny("convnext_atto", OUTPUTS)) == repr(tiny("convnext_atto", "w3a2"))


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("resnet20_cifar", 27 * 16 + 9 * (6 * 16**2 + 16 * 32 + 5 * 32**2 + 32 * 64 + 5 * 64**2) + 640),
        ("vgg_small", 27 * 128 + 9 * 128**2 * (1 + 2 + 4 + 8 + 16) + 8192 * 10),
        ("resnet18_cifar", 11_164_352),
    ],
)
def test_the_papers_nets_have_their_sizes(name, weights):
    assert sum(row.weights for row in fastbin.summary(fastbin.create_model(name)).layers) == weights


def test_reactnet_a_has_13_blocks_of_two_binary_units():
    layers = list(quantized_layers(tiny("reactnet_a", "reactnet")).values())
    assert [layer.kernel_size[0] for layer in layers] == [3, 1] * 13
    widths = [64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]
    assert [8 * layer.out_channels for layer in layers[1::2]] == widths
    assert [n for n, layer in enumerate(layers[::2]) if layer.stride == (2, 2)] == [1, 3, 5, 11]
