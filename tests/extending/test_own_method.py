"""Methods that are defined outside the package, as docs/extending.md describes."""

import copy
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fastbin
from fastbin import FastbinError, QuantConv2d
from fastbin.layers import base, quantized_layers
from fastbin.models import Diagnostics
from fastbin.models.precision import modules_of
from fastbin.ops.rules import make_grid
from fastbin.quantizers import (
    CodedInput,
    CodedWeight,
    Codes,
    InputQuantizer,
    QuantizerSpec,
    SignInput,
    SignWeight,
    WeightQuantizer,
    with_gradient_of,
)
from fastbin.quantizers.minmax import MinMaxInput
from fastbin.quantizers.registry import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS
from fastbin.quantizers.surrogates import SURROGATES
from fastbin.schemes.names import SCHEMES

BNN = fastbin.get_scheme("bnn")


@pytest.fixture(autouse=True)
def _forgetting_registrations(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = [(each, dict(each)) for each in (INPUT_QUANTIZERS, WEIGHT_QUANTIZERS, SURROGATES, SCHEMES)]
    with fastbin.use_backend("torch"):
        yield
    for registry, entries in before:
        registry.clear()
        registry.update(entries)


@pytest.fixture
def guide():
    """What the guide's examples define."""
    names = {"__name__": __name__}
    text = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def net():
    def unit(*args, **kwargs):
        return nn.Conv2d(*args, **kwargs), nn.BatchNorm2d(8), nn.Hardtanh()

    body = *unit(3, 8, 3), *unit(8, 8, 3, 2, 1), *unit(8, 8, 3, padding=1, groups=2)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(72, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))


def trained(scheme, images):
    model = fastbin.quantize(net(), scheme, images)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(images), torch.arange(len(images)) % 4).backward()
        optimizer.step()
    return model.eval()


def assert_files_agree(model, make, images, suffixes=("safetensors", "onnx")):
    expected = model.eval()(images)
    fastbin.save(model, "saved.safetensors")
    assert fastbin.load("saved.safetensors", into=make())(images).equal(expected)
    for suffix in suffixes:
        fastbin.export(model, f"export.{suffix}", **({"example": images} if suffix == "onnx" else {}))
        exported = fastbin.load(f"export.{suffix}", into=None if suffix == "onnx" else make())
        assert_close(exported(images), expected, rtol=1e-4, atol=1e-4)
        if suffix != "onnx":
            fastbin.export(exported, "again.safetensors")
            assert fastbin.load("again.safetensors", into=make())(images).equal(exported(images))


def test_a_surrogate_a_quantizer_and_a_block_train_with_cmim_and_export(guide, device, monkeypatch):
    images, labels = torch.randn(6, 3, 8, 8), torch.arange(6)
    first = fastbin.quantize(guide["net"](), "mine", images)
    fastbin.start_epoch(first, 1, 2)
    for norm in modules_of(first, nn.BatchNorm2d):
        nn.init.normal_(norm.bias, std=0.1)  # or an integer sum that equals its batch's mean would be a tie
    products, product = [], base.quantized_conv2d
    monkeypatch.setattr(base, "quantized_conv2d", lambda *args, **kw: products.append(1) or product(*args, **kw))
    runs = []
    for backend in ("torch", "triton"):
        torch.manual_seed(0)
        model, x = copy.deepcopy(first).to(device), images.to(device)
        cmim = fastbin.CMIMLoss(model, x).to(device)
        optimizer, losses = torch.optim.SGD([*model.parameters(), *cmim.parameters()], 0.05), []
        products.clear()
        for _ in range(2):
            with fastbin.use_backend(backend):
                with cmim.watch():
                    logits = model(x)
                loss = F.cross_entropy(logits, labels.to(device)) + cmim()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert len(products) == 2 * 4
        assert losses[1] < losses[0]
        assert all(layer.input_quantizer.threshold.any() for layer in quantized_layers(model).values())
        runs.append((losses, dict(model.named_parameters())))
    assert_close(*runs, rtol=1e-3, atol=1e-4)
    assert_files_agree(model.cpu(), guide["net"], images)


@pytest.mark.parametrize("name", ["bnn", "xnor", "irnet", "rbnn", "reactnet", "adabin", "recu"])
def test_a_users_copy_of_a_built_in_surrogate_gives_its_gradients(name, backend, device):
    fastbin.register_surrogate("copy", lambda x, progress: (2 - 2 * x.abs_()).clamp(min=0))
    x, results = torch.randn(2, 4, 5, 5, device=device), []
    for surrogate in ("poly", "copy"):
        torch.manual_seed(0)
        scheme = fastbin.get_scheme(name).with_surrogate(weight=surrogate, activation=surrogate)
        layer, leaf = QuantConv2d(4, 3, 3, weight=scheme.weight, activation=scheme.activation), x.clone()
        for parameter in layer.to(device).input_quantizer.parameters():
            parameter.data += 0.2
        with fastbin.batched_weights(layer):
            y = layer(leaf.requires_grad_())
        results.append((y, torch.autograd.grad(y.square().sum(), [leaf, *layer.parameters()])))
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_surrogate_follows_the_run_and_leaves_shortcuts_and_real_views_alone():
    fastbin.register_surrogate("progress", lambda x, progress: progress)
    images, gradients = torch.randn(4, 3, 8, 8).double(), []
    fastbin.register_surrogate("one", lambda x, progress: 1)
    for surrogate in ("identity", "one"):
        torch.manual_seed(0)
        scheme = fastbin.get_scheme("bireal").with_surrogate(activation=surrogate)
        model = fastbin.create_model("resnet20_cifar", scheme, width=0.25).double()
        gradients.append(torch.autograd.grad(model(images).square().sum(), list(model.parameters())))
    assert_close(*gradients)
    layer = QuantConv2d(3, 2, 1, activation=BNN.with_surrogate(activation="progress").activation)
    fastbin.start_epoch(layer, 1, 4)
    x = torch.randn(2, 3, 1, 1, requires_grad=True)
    for view, slope in zip(layer.input_quantizer.pooled_views(x, 2), (0.25, 1), strict=True):
        assert_close(torch.autograd.grad(view.sum(), x)[0], torch.full_like(x, slope))


class Tanh(SignInput):
    def forward(self, x):
        return super().forward(x) * x.tanh().abs()


class Shifted(SignInput):
    def __init__(self, spec, channels):
        super().__init__(spec, channels)
        self.level = nn.Parameter(torch.tensor(0.3))

    def prepare(self, x):
        return super().prepare(x) - self.level


class Unsigned(CodedInput):
    signed = False

    def codes(self, x):
        return with_gradient_of((4 * x).round().clamp(0, 7), 4 * x)

    def scale(self):
        return torch.tensor(0.25)

    def offset(self):
        return torch.tensor(-0.5)


class PowersOfTwo(WeightQuantizer):
    def forward(self, weight, dtype):
        return with_gradient_of(weight.sign() * weight.abs().log2().round().exp2(), weight)


class Doubled(SignWeight):
    def forward(self, weight, dtype):
        quantized = super().forward(weight, dtype)
        return quantized._replace(value=quantized.value * weight.abs().mean((0, 2, 3), keepdim=True))


def scheme_with(**classes):
    specs = {}
    for role, kind in classes.items():
        specs[role] = kind and QuantizerSpec(kind.__name__, 3 if kind is Unsigned else 1)
        if kind:
            fastbin.register_quantizer(kind.__name__, kind)
    return replace(BNN, **specs)


@pytest.mark.parametrize(
    "classes",
    [
        {"activation": Tanh},
        {"activation": Shifted},
        {"activation": Unsigned},
        {"activation": Unsigned, "weight": None},
        {"weight": PowersOfTwo, "activation": Tanh},
        {"weight": Doubled},
    ],
    ids=lambda classes: "-".join(getattr(kind, "__name__", "float") for kind in classes.values()),
)
def test_overridden_methods_are_honoured_in_training_and_in_files(classes):
    images = torch.randn(8, 3, 8, 8)
    model = trained(scheme_with(**classes), images)
    layer, x = model[3], torch.randn(2, 8, 5, 5)
    weight = layer.weight if layer.weight_quantizer is None else layer.weight_quantizer(layer.weight, torch.float32)
    expected = F.conv2d(layer.input_quantizer(x), getattr(weight, "value", weight), layer.bias, 2, 1)
    with fastbin.batched_weights(model):
        assert_close(layer(x), expected, rtol=1e-4, atol=1e-4)
    with fastbin.full_precision(model):
        assert_close(layer(x), F.conv2d(x, layer.weight, layer.bias, 2, 1))
    diagnostics = Diagnostics(model)
    with diagnostics.watch():
        model(images)
    assert 0 < diagnostics.read()["sign_balance"] < 1
    with_onnx = classes.get("activation") is Tanh or classes == {"activation": Unsigned, "weight": None}
    assert_files_agree(model, net, images, ("safetensors", "onnx") if with_onnx else ("safetensors",))


@pytest.mark.parametrize("kind", [Tanh, Shifted])
def test_a_fused_net_does_not_skip_them(kind):
    model = fastbin.create_model(
        "resnet20_cifar", replace(scheme_with(activation=kind), placement="outputs"), width=0.25
    )
    images = torch.randn(2, 3, 8, 8).double()
    with fastbin.layers.unfused():
        expected = model.double()(images)
    assert_close(model(images), expected)


@pytest.mark.parametrize("name", ["adabin", "recu"])
def test_the_methods_that_ship_as_extensions_save_load_and_export(name):
    images = torch.randn(8, 3, 8, 8)
    model = trained(name, images)
    assert_files_agree(model, net, images, ("safetensors", "onnx") if name == "adabin" else ("safetensors",))


@pytest.mark.parametrize(
    "members",
    [{"prepare": lambda self, x: 5 * x}, {"forward": lambda self, x: MinMaxInput.forward(self, 5 * x) / 5}],
    ids=["prepare", "forward"],
)
def test_calibration_takes_the_range_of_what_is_quantized(members):
    fastbin.register_quantizer("mine", _kind(MinMaxInput, **members))
    layer, x = QuantConv2d(3, 2, 1, activation=QuantizerSpec("mine", 8)), torch.randn(2, 3, 4, 4)
    fastbin.calibrate(layer, [x])
    assert_close(layer.input_quantizer.range.state[0, :2], 5 * torch.stack(x.aminmax()))


def test_a_hook_on_a_quantizer_is_called():
    layer, seen = QuantConv2d(3, 2, 1, weight=BNN.weight, activation=BNN.activation), []
    x = torch.randn(2, 3, 4, 4)
    expected = layer(x)
    layer.input_quantizer.register_forward_hook(lambda _, __, values: seen.append(values))
    assert_close(layer(x), expected)
    assert_close(seen, [x.sign()])


def test_a_file_never_loads_as_another_method():
    images = torch.randn(8, 3, 8, 8)
    fastbin.save(trained(scheme_with(activation=Shifted), images), "registered.safetensors")
    del INPUT_QUANTIZERS["Shifted"]
    with pytest.raises(FastbinError, match=r"Unknown input quantizer 'Shifted'.*--plugin"):
        fastbin.load("registered.safetensors", into=net())
    model = trained("bnn", images)
    model[3].input_quantizer = Tanh(model[3].input_quantizer.spec, 8)
    fastbin.save(model, "by_hand.safetensors")
    with pytest.raises(FastbinError, match="saved from another"):
        fastbin.load("by_hand.safetensors", into=net())
    model[6].input_quantizer.prepare = torch.neg
    with pytest.raises(FastbinError, match=r"`prepare` that was assigned to 6\.input_quantizer"):
        fastbin.export(model, "m.safetensors")


def _kind(parent, **members):
    return type("Mine", (parent,), members)


def _off_by_half(self, weight, dtype):
    quantized = SignWeight.quantize(self, weight, dtype)
    return quantized._replace(value=quantized.value / 2)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (_kind(InputQuantizer, rule="sign_bell"), "Unknown rule 'sign_bell'"),
        (_kind(CodedInput, codes=lambda self, x: (x > 0).float()), "must give -1 and 1"),
        (_kind(CodedInput, codes=lambda self, x: x.sign(), scale=lambda self: torch.ones(16)), "one number"),
        (_kind(InputQuantizer, grid=lambda self: make_grid(torch.ones(16))), "row per channel"),
        (_kind(InputQuantizer, grid=lambda self: make_grid(torch.ones(1, requires_grad=True))), "no gradient"),
        (_kind(CodedWeight, codes=lambda self, w: Codes(w.tanh())), "must give -1 and 1"),
        (_kind(CodedWeight, codes=lambda self, w: Codes(w.sign(), w.abs().mean(0))), "one a filter"),
        (_kind(InputQuantizer, forward=lambda self, x: x.sign().mean()), "in the shape of"),
        (_kind(WeightQuantizer, forward=lambda self, weight: weight), "the weights and a dtype"),
        (_kind(SignWeight, quantize=_off_by_half), "are not scale"),
    ],
)
def test_a_rule_that_the_integer_product_would_get_wrong_is_refused(kind, message):
    scheme = scheme_with(**{"activation" if issubclass(kind, InputQuantizer) else "weight": kind})
    with pytest.raises(FastbinError, match=message):
        fastbin.quantize(net(), scheme, torch.randn(2, 3, 8, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BNN.with_surrogate(weight="pol"), "Unknown surrogate 'pol'. Nearest: poly"),
        (lambda: fastbin.get_scheme("w4a4").with_surrogate(activation="poly"), "minmax, which takes none"),
        (lambda: fastbin.register_surrogate("clip", lambda x, progress: x), "fastbin's own"),
        (lambda: fastbin.register_surrogate("mine", lambda x: x), r"\(x, progress\)"),
        (lambda: fastbin.register_quantizer("sign", Tanh), "fastbin's own"),
        (lambda: fastbin.register_quantizer("mine", nn.Identity), "subclass of InputQuantizer"),
        (lambda: fastbin.register_scheme("AdaBin", BNN), "fastbin's own"),
        (lambda: fastbin.register_scheme("w4a4", BNN), "fastbin's own"),
        (lambda: fastbin.register_scheme("mine", replace(BNN, weight=QuantizerSpec("none"))), "Unknown weight"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(FastbinError, match=message):
        call()
