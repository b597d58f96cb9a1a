"""Bits, ranges and the rest of a converted model's state."""

import copy
import pickle

import pytest
import torch
from timm.utils import ModelEmaV3
from torch import nn

import fastbin
from fastbin import FastbinError
from fastbin.layers import quantized_layers
from fastbin.models import Diagnostics, frozen_ranges, no_decay, observe_ranges
from fastbin.schemes import BINARY_SCHEMES
from tests.models.nets import OwnNet, assert_same, loss_of, photos, state_of, tiny, train, trained

MULTI_BIT = ["w4a4", "lsq-w4a4", "pact-w4a4", "dorefa-w4a4", "w4a32", "w32a4"]
SCHEMES = [*BINARY_SCHEMES, *MULTI_BIT]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stock_zero_gains_train_and_reach_every_weight(scheme):
    model = tiny("resnet18", scheme)
    assert not model.layer1[0].bn2.weight.any()
    keys = list(model.state_dict())
    losses = train(model, 6)
    assert losses[-1] < losses[0]
    assert all(layer.weight.grad.any() for layer in quantized_layers(model).values())
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_constant_weights_and_inputs_give_finite_gradients(scheme, value):
    model = OwnNet()
    for layer in (model.stem, model.twice, model.hidden):
        nn.init.constant_(layer.weight, value / 100)
        nn.init.zeros_(layer.bias)
    fastbin.start_epoch(fastbin.quantize(model, scheme, photos(1)), 0, 1)
    loss = loss_of(model, torch.full((4, 3, 8, 8), value))
    loss.backward()
    assert loss.isfinite()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("family", ["", "lsq-", "pact-", "dorefa-"])
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_bit_width_trains(family, bits):
    model = tiny("resnet18", f"{family}w{bits}a{bits}", zero_init_last=False)
    losses = train(model, 6)
    assert losses[-1] < losses[0]
    assert model.layer2[0].conv1.weight.grad.any()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_evaluation_changes_nothing_and_treats_each_sample_alone(scheme):
    model = fastbin.quantize(OwnNet(), scheme, photos(1))
    train(model)
    state, images = state_of(model.double().eval()), photos().double()
    together = model(torch.cat([images[:1], 10 * images[1:]]))
    torch.testing.assert_close(model(images[:1]), together[:1])
    assert_same(model.state_dict(), state)


@pytest.mark.parametrize("name", ["resnet18", "densenet121"])
@pytest.mark.parametrize("scheme", ["rbnn", "xnorpp", "bbg", "w4a4", "lsq-w4a4"])
def test_copies_and_pickles_are_equal_and_independent(name, scheme):
    model, images = trained(name, scheme), photos()
    logits = model(images)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(other(images), logits)
        train(other, 1)
        assert_same(model(images), logits)


@pytest.mark.parametrize("scheme", ["irnet", "rbnn", "w4a4", "lsq-w4a4", "pact-w4a4"])
def test_timms_moving_average_catches_up_with_the_model(scheme):
    model = tiny("resnet18", scheme).double()
    average, images = ModelEmaV3(model, decay=0.25), photos().double()
    fastbin.start_epoch(model, 0, 1)
    train(model, 2, images)
    for _ in range(30):
        average.update(model)
    torch.testing.assert_close(average.module(images), model.eval()(images))


@pytest.mark.parametrize(
    ("saved", "other"), [("w4a4", "w2a4"), ("w4a4", "w4a2"), ("w4a4", "lsq-w4a4"), ("bnn", "xnor")]
)
def test_the_state_of_another_scheme_is_refused(saved, other):
    with pytest.raises(FastbinError, match="saved from another"):
        tiny("resnet18", other).load_state_dict(tiny("resnet18", saved).state_dict(), strict=False)


@pytest.mark.parametrize("family", ["", "lsq-", "pact-", "dorefa-"])
@pytest.mark.parametrize("as_type", [int, torch.tensor])
def test_set_bits_gives_the_model_of_those_bits_in_place(family, as_type):
    models, images = [], photos()
    for bits in ("w8a8", "w3a2"):
        torch.manual_seed(0)
        models.append(fastbin.calibrate(fastbin.quantize(OwnNet(), family + bits, images), [images], "minmax").eval())
    model, wanted = models
    before, tensors = model(images), model.state_dict(keep_vars=True)
    fastbin.set_bits(model, weight=as_type(3), activation=as_type(2))
    assert_same(model(images), wanted(images))
    assert not model(images).equal(before)
    assert all(tensor is tensors[key] for key, tensor in model.state_dict(keep_vars=True).items())


def test_set_bits_on_a_part_and_what_it_refuses():
    model = tiny("resnet18", "w8a8")
    fastbin.set_bits(model.layer4, weight=2)
    with pytest.raises(FastbinError, match="Nearest: 8"):
        fastbin.set_bits(model, weight=4, activation=9)
    bits = {row.name: (row.weight_bits, row.activation_bits) for row in fastbin.summary(model).layers}
    assert (bits["layer3.0.conv1"], bits["layer4.0.conv1"]) == ((8, 8), (2, 8))
    with pytest.raises(FastbinError, match="no bit width to set"):
        fastbin.set_bits(tiny("resnet18", "irnet"), weight=4)


@pytest.mark.parametrize("name", ["resnext50_32x4d", "tf_efficientnet_b0", "beit_base_patch16_224", "test_nfnet"])
def test_full_precision_is_the_float_model_and_8_bits_come_close(name):
    model, images = trained(name, "float"), photos()
    logits = model.forward_features(images)
    fastbin.calibrate(fastbin.quantize(model, "w8a8", images), [images])
    with fastbin.full_precision(model):
        torch.testing.assert_close(model.forward_features(images), logits, rtol=1e-4, atol=1e-4)
    assert 0 < (model.forward_features(images) - logits).norm() < 0.1 * logits.norm()


def test_calibration_takes_the_extremes_of_all_batches_and_changes_nothing_else():
    model, images = trained("resnet18", "w4a4").train(), photos()
    before = state_of(model)
    fastbin.calibrate(model, iter([images[:2], (images[2:4], None), {"images": images[4:]}]), method="minmax")
    changed = {key for key, tensor in model.state_dict().items() if not tensor.equal(before[key])}
    assert {key for key in before if key.endswith("range.state")} <= changed <= {k for k in before if ".range." in k}
    assert model.training
    stem = model.eval().maxpool(model.act1(model.bn1(model.conv1(images))))
    expected = torch.stack([stem.min(), stem.max()])
    torch.testing.assert_close(model.layer1[0].conv1.input_quantizer.range.state[0, :2], expected)


@pytest.mark.parametrize(
    "batches",
    [[], torch.ones(2, 3, 8, 8), [torch.ones(2, 3, 8, 8), torch.full((2, 3, 8, 8), torch.nan)], ["a.jpg"],
     [torch.ones(2, 3, 8, 8, dtype=torch.uint8)]],
)  # fmt: skip
def test_a_failed_calibration_keeps_the_ranges(batches):
    model = fastbin.calibrate(fastbin.quantize(OwnNet(), "w4a4", photos(1)), [photos()])
    before = state_of(model)
    with pytest.raises(FastbinError, match=r"(?i)calibrat"):
        fastbin.calibrate(model, batches)
    assert_same(model.state_dict(), before)


def test_ranges_observed_in_float_serve_a_frozen_pass():
    model, images = fastbin.quantize(OwnNet(), "w4a4", photos(1)), photos()
    model(100 * images)
    with observe_ranges(model):
        observed = model(images)
    with fastbin.full_precision(model):
        assert_same(observed, model(images))
    state = state_of(model)
    torch.testing.assert_close(state["hidden.input_quantizer.range.state"][0, 3], torch.tensor(1.0))
    with frozen_ranges(model):
        model(2 * images)
    assert_same(model.state_dict(), state)


def test_gates_are_kept_out_of_weight_decay():
    expected = {f"layer{stage}.0.gate{unit}" for stage in range(1, 5) for unit in (1, 2)}
    assert no_decay(tiny("resnet18", "bbg")) == expected


def test_an_epoch_outside_the_run_is_refused():
    with pytest.raises(FastbinError, match="no epoch 5 in a run of 3"):
        fastbin.start_epoch(tiny("resnet18", "irnet"), 5, 3)


@pytest.mark.parametrize(
    ("scheme", "positive", "clipped"), [("bnn", 3 / 4, 2 / 4), ("bbg", 2 / 4, 2 / 4), ("w1a8", 3 / 4, 0)]
)
def test_diagnostics(scheme, positive, clipped):
    specs = fastbin.get_scheme(scheme)
    layer = fastbin.QuantLinear(4, 2, weight=specs.weight, activation=specs.activation)
    layer.weight.data = torch.tensor([[1.0, -1, 1, -1]] * 2)
    diagnostics = Diagnostics(layer)
    with diagnostics.watch():
        layer(torch.tensor([[-51.0, 0.625, 0.375, 12.75]]))
    layer.weight.data[0, :2] *= -1
    assert diagnostics.read() == {"flip_rate": 2 / 8, "sign_balance": positive, "clipped_share": clipped}
    assert diagnostics.read() == {"flip_rate": 0}
    assert Diagnostics(OwnNet()).read() == {}
