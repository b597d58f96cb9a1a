"""Conv1d, ConvTranspose2d and attention, and what the summary counts."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close

import fastbin
from fastbin.layers import quantize_layer, quantized_layers
from fastbin.layers.attention import opened_attentions
from fastbin.models.files.released import keep_float_as_saved

LAYERS = {
    "strided 1d": lambda: nn.Conv1d(4, 6, 3, 2, 1, groups=2),
    "same 1d": lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2, bias=False),
    "circular 1d": lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="circular"),
    "doubling": lambda: nn.ConvTranspose2d(4, 6, 2, 2),
    "overlapping": lambda: nn.ConvTranspose2d(4, 6, (3, 4), (2, 1), (1, 2), (1, 0), groups=2),
    "gaps": lambda: nn.ConvTranspose2d(4, 6, 2, 4, 0, 3, dilation=2, bias=False),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_its_original_on_the_quantized_weights_and_inputs(kind, backend, device):
    original = LAYERS[kind]().to(device)
    x = torch.randn((2, 4, 9) if "1d" in kind else (2, 4, 5, 6), device=device, requires_grad=True)
    layer = quantize_layer(copy.deepcopy(original), 3, 4)
    with fastbin.full_precision(layer):
        assert_close(layer(x), original(x))
        assert_close(layer(input=x[0]), original(x[0]))
    layer(x)
    found = layer.eval()(x)
    weight = layer.in_own_shape(layer.quantized_weight().value)
    wanted = torch.func.functional_call(original, {"weight": weight}, layer.input_quantizer(x))
    upstream, leaves = torch.randn_like(found), [x, layer.weight]
    assert_close(found, wanted)
    assert_close(torch.autograd.grad(found, leaves, upstream), torch.autograd.grad(wanted, leaves, upstream))


def test_a_transposed_convolution_takes_an_output_size():
    original, x = nn.ConvTranspose2d(4, 2, 3, 2, 1), torch.randn(2, 4, 5, 5)
    layer = quantize_layer(copy.deepcopy(original), None, None)
    assert_close(layer(x, output_size=(2, 2, 10, 9)), original(x, output_size=(2, 2, 10, 9)))


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 4, "vdim": 6}, {"add_bias_kv": True, "add_zero_attn": True}],
    ids=str,
)
def test_opened_attention_is_pytorchs(options, need_weights):
    attention = nn.MultiheadAttention(8, 2, **options)
    for parameter in attention.parameters():
        nn.init.normal_(parameter, std=0.3)
    inputs = [torch.randn(3, tokens, width) for tokens, width in ((4, 8), (5, attention.kdim), (5, attention.vdim))]
    batch = inputs if attention.batch_first else [x.transpose(0, 1) for x in inputs]
    padding = torch.arange(5) > torch.arange(3)[:, None]
    calls = [
        (batch, {"key_padding_mask": padding, "attn_mask": torch.ones(4, 5).triu(1).bool()}),
        (batch, {"attn_mask": torch.randn(6, 4, 5), "average_attn_weights": False}),
        ([x[0] for x in inputs], {"key_padding_mask": padding[1]}),
        ([x[0] for x in inputs], {"attn_mask": torch.randn(2, 4, 5), "average_attn_weights": False}),
    ]

    def results():
        return [attention(*args, need_weights=need_weights, **kwargs) for args, kwargs in calls]

    wanted, parameters, keys = results(), list(attention.parameters()), list(attention.state_dict())
    with opened_attentions(attention):
        assert type(attention) is not nn.MultiheadAttention
        assert_close(results(), wanted)
        assert set(attention.parameters()) == set(parameters)
    assert list(attention.state_dict()) == keys


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.up = nn.Conv2d(3, 8, 4, 4), nn.ConvTranspose2d(8, 8, 3, 2, 1, 1)
        self.along, self.attention = nn.Conv1d(8, 8, 3, padding=1), nn.MultiheadAttention(8, 2, batch_first=True)
        self.out = nn.Linear(8, 3)

    def forward(self, x):
        tokens = self.along(self.up(self.stem(x)).flatten(2)).transpose(1, 2)
        return self.out((tokens + self.attention(tokens, tokens, tokens, need_weights=False)[0]).mean(1))


@pytest.mark.parametrize(
    ("scheme", "suffix"), [("w4a4", "onnx"), ("xnorpp", "onnx"), ("lsq-w3a3", "safetensors"), ("irnet", "safetensors")]
)
def test_they_train_save_and_export(scheme, suffix, tmp_path):
    x, labels = torch.randn(6, 3, 8, 12), torch.arange(6) % 3
    model = fastbin.quantize(Mixed(), scheme, x)
    assert set(quantized_layers(model)) == {"up", "along", "attention.in_proj", "attention.out_proj"}
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(10):
        with fastbin.batched_weights(model):
            losses.append(F.cross_entropy(model(x), labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        fastbin.after_step(model)
    assert losses[-1] < losses[0]
    assert all(layer.weight.grad.any() for layer in quantized_layers(model).values())
    fastbin.save(model.eval(), tmp_path / "saved.safetensors")
    fastbin.export(model, tmp_path / f"exported.{suffix}")
    for name in ("saved.safetensors", f"exported.{suffix}"):
        assert_close(fastbin.load(tmp_path / name, into=Mixed())(x), model(x), rtol=1e-4, atol=1e-4)


def test_they_calibrate():
    plain, x = Mixed().eval(), torch.randn(16, 3, 8, 12)
    model = fastbin.calibrate(fastbin.quantize(copy.deepcopy(plain), "w6a8", x), [x])
    assert 0 < (model(x) - plain(x)).norm() < 0.02 * plain(x).norm()
    model.load_state_dict(plain.state_dict(), strict=False)
    with fastbin.full_precision(model):
        assert_close(model(x), plain(x))


@pytest.mark.parametrize("scheme", ["lsq-w4a4", "xnorpp"])
def test_a_state_that_has_them_float_still_fits(scheme):
    x, kept = torch.randn(2, 3, 8, 8), dict.fromkeys(["up", "along", "attention"], "float")
    old = fastbin.quantize(Mixed(), scheme, x, overrides=kept | {"last": scheme})
    new = fastbin.quantize(Mixed(), scheme, x, overrides={"last": scheme})
    old(x)
    keep_float_as_saved(new, old.state_dict())
    new.load_state_dict(old.state_dict())
    assert list(dict(new.named_parameters())) == list(dict(old.named_parameters()))
    assert_close(new.eval()(x), old.eval()(x))


def test_the_summary_counts_every_product():
    model, x = Mixed(), torch.randn(2, 3, 8, 12)
    layers = {"stem": 6 * 8 * 48, "up": 6 * 64 * 9, "along": 24 * 64 * 3, "out": 24}
    layers |= {"attention.in_proj": 24 * 8 * 24, "attention.out_proj": 24 * 64}
    for report in (fastbin.summary(model, x), fastbin.summary(model, x, scheme="w4a4")):
        assert {row.name: row.macs for row in report.layers} == layers
        assert report.other_products == {"attention": 2 * 24 * 24 * 8}


def test_the_summary_counts_products_of_weights_that_are_only_read_and_of_recurrent_layers():
    swin = torchvision.models.SwinTransformer([4, 4], 8, [2], [2], [4, 4], num_classes=2)
    report = fastbin.summary(swin, torch.randn(1, 3, 16, 16), scheme="w4a4")
    assert report.other_products == {f"features.1.{block}.attn": 16 * 8 * 32 + 2 * 16 * 16 * 8 for block in (0, 1)}
    assert report.macs == 16 * 8 * 48 + 2 * (8192 + 2 * 16 * 8 * 32) + 16
    assert f"{2 * 8192 / report.macs:.1%} of them quantized" in str(report)
    assert fastbin.summary(nn.LSTM(4, 3, batch_first=True), torch.randn(2, 5, 4)).macs == 5 * 12 * (4 + 3)
