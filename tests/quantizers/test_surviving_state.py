"""A model's state after averaging, pruning, norms and changes of width."""

import contextlib
import copy

import pytest
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import fastbin
from fastbin import FastbinError
from fastbin.layers import quantized_layers


@pytest.fixture(autouse=True)
def _references():
    """So that no kernel is compiled for these tiny layers."""
    with fastbin.use_backend("torch"):
        yield


def net():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(32, 4)).double()


def images():
    return torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(1)).double()


def widths(model):
    layers = quantized_layers(model).items()
    return {name: (int(layer.weight_quantizer.bits), int(layer.input_quantizer.bits)) for name, layer in layers}


def train(model, steps=3, context=contextlib.nullcontext, lr=0.1):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr), []
    for _ in range(steps):
        with context(model):
            loss = nn.functional.cross_entropy(model(images()), torch.arange(4))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        fastbin.after_step(model)
        losses.append(loss.item())
    return losses


AVERAGES = {
    "v2": lambda model: ModelEmaV2(model, 0.9995),
    "v3": lambda model: ModelEmaV3(model, 0.9995),
    "torch": lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9995), use_buffers=True),
}


def update(average, model, times):
    for _ in range(times):
        (average.update_parameters if isinstance(average, AveragedModel) else average.update)(model)
    return average.module.eval()


@pytest.mark.parametrize("kind", AVERAGES)
@pytest.mark.parametrize("scheme", ["w3a7", "lsq-w6a3", "bbg"])
def test_the_average_of_one_model_is_that_model_in_every_file(scheme, kind, tmp_path):
    model = fastbin.quantize(net(), scheme, images())
    train(model)
    averaged, expected = update(AVERAGES[kind](model), model, 20), model.eval()(images())
    assert widths(averaged) == widths(model)
    assert_close(averaged(images()), expected)
    for write in (fastbin.save, fastbin.export):
        write(averaged, path := tmp_path / f"{write.__name__}.safetensors")
        assert_close(fastbin.load(path, into=net())(images()), expected)


@pytest.mark.parametrize("kind", ["v2", "v3"])
def test_an_average_begun_before_any_data_has_the_datas_ranges(kind):
    model = fastbin.quantize(net(), "w4a4", images())
    average = AVERAGES[kind](model)
    model[5].eval()
    model(images())
    assert_close(update(average, model, 5)(images()), model.eval()(images()))


def test_an_average_follows_set_bits():
    model = fastbin.quantize(net(), "w8a8", images())
    averages = ModelEmaV2(model, 0.5), ModelEmaV3(model, 0.9995)
    fastbin.set_bits(model, 3, 5)
    assert [widths(update(average, model, 6)) for average in averages] == [widths(model)] * 2


def test_an_average_of_saved_states_loads():
    model = fastbin.quantize(net(), "w3a7", images())
    train(model)
    soup = {key: sum([tensor / 7] * 7) for key, tensor in model.state_dict().items()}
    other = fastbin.quantize(net(), "w3a7", images())
    other.load_state_dict(soup)
    assert_close(other.eval()(images()), model.eval()(images()))


def engine(steps, path):
    model = fastbin.quantize(net(), "w4a4", images())
    train(model, steps)
    fastbin.export(model, path)
    return fastbin.load(path, into=net())


def test_an_engine_takes_no_state_but_its_own(tmp_path):
    first, second = (engine(steps, tmp_path / f"{steps}.safetensors") for steps in (1, 3))
    expected = first(images())
    for own, other in ((first, second), (copy.deepcopy(first)[5], second[5])):
        own.load_state_dict(own.state_dict())
        with pytest.raises(FastbinError, match="engine cannot take"):
            own.load_state_dict(other.state_dict())
    assert first(images()).equal(expected)


DERIVATIONS = {
    "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight_norm": nn.utils.weight_norm,
    "parametrized": parametrizations.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", DERIVATIONS)
def test_derived_weights_are_fresh_when_batched_and_when_packed(kind, tmp_path):
    def derived():
        model = net()
        for index in (0, 2, 4):
            DERIVATIONS[kind](model[index])
        return model

    plain, model = (fastbin.quantize(derived(), "w8a8", images()) for _ in range(2))
    assert train(model, context=fastbin.batched_weights) == train(plain)
    fastbin.export(model, tmp_path / "m.safetensors")  # before any call has made the weights again
    for into in (net(), derived()):
        assert_close(fastbin.load(tmp_path / "m.safetensors", into=into)(images()), model.eval()(images()))


def test_pruned_latent_weights_are_clipped():
    model = fastbin.quantize(net(), "bnn", images())
    prune.l1_unstructured(model[4], "weight", 0.5)
    train(model, 1, lr=1e4)
    assert model[4].weight_orig.abs().max() == 1


def test_set_bits_leaves_overridden_layers_unless_it_is_given_just_those(tmp_path):
    fastbin.save(fastbin.quantize(net(), "w4a4", images(), overrides={"2": "w8a8"}), tmp_path / "m.safetensors")
    model = fastbin.load(tmp_path / "m.safetensors", into=net())
    fastbin.set_bits(model, 2, 3)
    assert widths(model) == {"2": (8, 8), "4": (2, 3)}
    fastbin.set_bits(model[2], 6)
    assert widths(model) == {"2": (6, 8), "4": (2, 3)}


def test_a_layer_is_trained_at_the_widths_that_a_gradient_passed_at():
    model = fastbin.quantize(net(), "w4a4", images())
    model(images())
    with fastbin.full_precision(model):
        train(model, 1)
    assert not model[2].is_trained
    train(model, 1)
    assert copy.deepcopy(model)[2].is_trained
    fastbin.set_bits(model, weight=torch.tensor(3))
    train(model, 1)
    assert not model[2].is_trained


@pytest.mark.parametrize(
    ("key", "value"),
    [("5.running_var", torch.inf), ("0.weight", torch.nan), ("2.input_quantizer.range.state", torch.nan)],
)
def test_state_that_is_not_finite_is_not_exported(key, value, tmp_path):
    model = fastbin.quantize(net(), "w4a4", images())
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    train(model, 1)
    fastbin.export(model, tmp_path / "m.safetensors")
    model.state_dict()[key].view(-1)[0] = value
    with pytest.raises(FastbinError, match=f"{key} holds values that are not finite"):
        fastbin.export(model, tmp_path / "m.safetensors")
