"""Which layers are converted, and that a converted model is still the model its owner knows."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import fastbin
from bench.model_support import evaluation_faults, open_closed_gains, training_faults
from fastbin import FastbinError, get_scheme
from fastbin.layers import quantized_layers
from tests.models.nets import OwnNet, assert_same, loss_of, photos, state_of, tiny, train

KINDS = ["resnet18", "resnet20_cifar", "vgg_small", "reactnet_a", "test_efficientnet", "vit_tiny_patch16_224"]


def float_notes(model, example=None):
    return {row.name: row.note for row in fastbin.summary(model, example).layers if not row.is_quantized}


def test_conversion_keeps_parameters_modes_and_the_random_state():
    model = tiny("resnet18")
    model.layer1.eval()
    parameters, state, random = dict(model.named_parameters()), state_of(model), torch.get_rng_state()
    assert fastbin.quantize(model, "w4a4") is model
    assert all(model.get_parameter(name) is parameter for name, parameter in parameters.items())
    assert_same({key: model.state_dict()[key] for key in state}, state)
    assert not any(module.training for module in model.layer1.modules())
    assert all(module.training for module in model.layer2.modules())
    assert torch.get_rng_state().equal(random)
    with pytest.raises(FastbinError, match="already quantized as w4a4"):
        fastbin.quantize(model, "w2a2")


@pytest.mark.parametrize("scheme", ["irnet", "bbg", "w4a4"])
def test_a_users_own_module(scheme):
    model = fastbin.quantize(OwnNet(), scheme)
    assert float_notes(model) == {"stem": "first layer", "out": "classifier", "spare": "it is not called"}
    assert training_faults(model, photos()) + evaluation_faults(model, photos(), None) == []
    losses = train(model, 10)
    assert losses[-1] < losses[0]


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.table, self.filled, self.read, self.mix, self.out = (
            nn.Linear(4, 4) for _ in range(7)
        )
        self.sequence = nn.Conv3d(2, 2, 1)
        self.lookup = nn.Embedding(3, 4)

    def forward(self, left, right):
        x = self.left(left / 2) + self.right(right) + self.table(torch.arange(4.0))
        buffer = torch.zeros(2, 4)
        buffer[:, :2].copy_(x[:, :2])
        x = self.read(self.filled(buffer)) @ self.read.weight.t()
        return self.out(self.mix(input=self.sequence(x[:, None, None]).flatten(1)))


def test_every_float_layer_is_listed_with_its_reason():
    example = torch.randn(2, 4), torch.randn(2, 4)
    model = fastbin.quantize(TwoInputs(), "w4a4", example)
    assert set(quantized_layers(model)) == {"filled", "mix"}
    model.mix = nn.Linear(4, 4)
    assert float_notes(model, example) == {
        "left": "first layer",
        "right": "first layer",
        "table": "its input is constant",
        "read": "its weight is used without calling it",
        "mix": "added later",
        "out": "classifier",
        "sequence": "no quantized form of Conv3d",
        "lookup": "no quantized form of Embedding",
    }


def test_a_model_that_cannot_be_run_is_converted_and_its_summary_says_so():
    assert "unchecked" in str(fastbin.summary(fastbin.quantize(TwoInputs(), "irnet")))
    with pytest.raises(FastbinError, match="does not run on the example"):
        fastbin.quantize(TwoInputs(), "irnet", torch.ones(1))


def test_torchs_transformer_runs_its_quantized_layers_in_evaluation_too():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model, x = nn.Sequential(nn.Linear(8, 8), encoder, nn.Linear(8, 2)), torch.randn(2, 5, 8)
    fastbin.quantize(model, "bnn", x).eval()
    with_gradients = model(x)  # which rule out its fused path
    with torch.no_grad():
        torch.testing.assert_close(model(x), with_gradients)


@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4, width_per_group=8),
        lambda: torchvision.models.mobilenet_v3_small(width_mult=0.25),
        lambda: torchvision.models.VisionTransformer(32, 8, 1, 2, 16, 32, num_classes=4),
        lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1], [2, 2], [4, 4]),
    ],
    ids=["resnet", "mobilenet", "vit", "swin"],
)
def test_torchvision_models(make, scheme):
    model, images = make(), photos()
    open_closed_gains(model)
    logits = model.eval()(images)
    fastbin.quantize(model, scheme, images)
    if scheme == "w4a4":
        with fastbin.full_precision(model):
            torch.testing.assert_close(model(images), logits, rtol=1e-4, atol=1e-5)
    assert training_faults(model, images) + evaluation_faults(model, images, None) == []


def test_overrides_by_pattern_with_the_last_match_winning():
    overrides = {"layer[34]": "w8a8", "layer4.*.conv2": "float", "fc": "lsq-w6a32"}
    model = tiny("resnet18", replace(get_scheme("w2a4"), overrides=overrides))
    bits = {row.name: (row.weight_bits, row.activation_bits) for row in fastbin.summary(model).layers}
    names = ["conv1", "layer2.0.conv1", "layer3.0.conv2", "layer4.0.conv2", "fc"]
    assert [bits[name] for name in names] == [(32, 32), (2, 4), (8, 8), (32, 32), (6, 32)]


def with_weight_options(**options):
    return replace(get_scheme("bnn"), weight=get_scheme("bnn").weight.with_options(**options))


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        (replace(get_scheme("irnet"), overrides={"layer1.0.conv3": "float"}), "Nearest: layer1.0.conv"),
        (replace(get_scheme("irnet"), overrides={"fc": "w9a9"}), "Nearest: w8a8"),
        (replace(get_scheme("irnet"), overrides={"*": "float"}), "no layer to quantize"),
        (with_weight_options(centre=True), "Nearest: center"),
        (with_weight_options(surrogate="edo"), "Nearest: ede"),
        (with_weight_options(scaling="means"), "Nearest: mean"),
    ],
)
def test_a_refused_scheme_leaves_the_model_as_it_was(scheme, message):
    model = tiny("resnet18")
    before = repr(model)
    with pytest.raises(FastbinError, match=message):
        fastbin.quantize(model, scheme)
    assert repr(model) == before


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("resnet_18", {}, "Nearest: resnet18"),
        ("resnet18.a1_in1", {}, "Nearest: resnet18.a1_in1k"),
        ("test_resnet", {"width": 2}, "Cannot build test_resnet.*width"),
        ("vgg_small", {"width": 0}, "above 0"),
    ],
)
def test_a_wrong_model_is_refused(name, arguments, message):
    with pytest.raises(FastbinError, match=message):
        fastbin.create_model(name, **arguments)


def test_the_summary_counts_bytes_and_operations():
    report = fastbin.summary(fastbin.quantize(OwnNet(), "w3a4", photos(2)))
    rows = {row.name: row for row in report.layers}
    assert (rows["twice"].size, rows["twice"].macs) == (8 * 8 * 9 * 3 // 8, 2 * 15 * 15 * 8 * 8 * 9)
    assert (rows["out"].size, rows["out"].macs) == (8 * 4 * 4, 8 * 4)
    assert "w3a4: 2 of 5 layers quantized" in str(report)


@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
@pytest.mark.parametrize("name", KINDS)
def test_timms_methods_keep_working(name, scheme):
    model, images = tiny(name, scheme, in_chans=1), photos()[:, :1]
    train(model, 1, images)
    features = model.eval().forward_features(images)
    assert_same(model.forward_head(features), model(images))
    pooled = model.forward_head(features, pre_logits=True)
    model.reset_classifier(0)
    assert_same(model(images), pooled)
    model.reset_classifier(7)
    assert model(images).shape == (len(images), 7)


@pytest.mark.parametrize("scheme", ["bbg", "w4a4"])
@pytest.mark.parametrize("name", KINDS)
def test_features_only(name, scheme):
    model = tiny(name, scheme, features_only=True, **({"out_indices": 2} if "vit" in name else {}))
    assert training_faults(model, photos()) == []
    shapes = [feature.shape[1:3] for feature in model(photos())]
    assert shapes == list(
        zip(model.feature_info.channels(), (32 // r for r in model.feature_info.reduction()), strict=True)
    )
    assert "classifier" not in float_notes(model).values()


@pytest.mark.parametrize("scheme", ["irnet", "bbg", "w4a4", "lsq-w4a4", "pact-w4a4"])
@pytest.mark.parametrize("name", ["resnet18", "reactnet_a", "test_efficientnet", "vit_tiny_patch16_224"])
def test_gradient_checkpointing_gives_the_same_gradients_and_ranges(name, scheme):
    plain = tiny(name)
    open_closed_gains(plain)
    fastbin.quantize(plain.double(), scheme, photos(1).double())
    checkpointed = copy.deepcopy(plain)
    checkpointed.set_grad_checkpointing()
    for images in (photos(4).double(), 2 * photos(4).double().flip(3)):  # the first pass sets the ranges
        results = []
        for model in (plain, checkpointed):
            gradients = torch.autograd.grad(loss_of(model, images), list(model.parameters()))
            results.append((gradients, {k: v for k, v in model.state_dict().items() if "range" in k}))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("scheme", ["rbnn", "xnorpp", "bbg", "lsq-w4a4"])
@pytest.mark.parametrize("name", ["resnet18", "test_efficientnet", "vit_tiny_patch16_224"])
def test_autocast_and_channels_last(name, scheme):
    model = tiny(name, scheme).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(photos(4).contiguous(memory_format=torch.channels_last))
    F.cross_entropy(logits, torch.arange(4)).backward()
    assert logits.dtype == torch.bfloat16
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in model.parameters())


def test_a_model_with_a_converted_part_is_refused():
    model = nn.Sequential(tiny("resnet18", "irnet"), nn.Linear(4, 4), nn.Linear(4, 2))
    with pytest.raises(FastbinError, match="Part 0 of the model is already quantized as irnet"):
        fastbin.quantize(model, "w8a8")
