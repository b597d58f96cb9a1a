"""A model's input and output layers, and the examples that show them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import roi_align

import fastbin
from fastbin import FastbinError
from fastbin.layers import quantized_layers
from fastbin.models.conversion.probe import example_inputs
from fastbin.models.examples import arguments_of
from tests.models.nets import assert_same, photos, tiny, train


def bits_of(report):
    return {row.name: (row.weight_bits, row.activation_bits) for row in report.layers}


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("resnet18", "conv1", ["fc"]),
        ("vgg_small", "stem.conv", ["fc"]),
        ("test_efficientnet", "conv_stem", ["classifier"]),
        ("deit_tiny_distilled_patch16_224", "patch_embed.proj", ["head", "head_dist"]),
    ],
)
def test_first_and_last_layers_are_quantized_on_request(name, first, last, tmp_path):
    plain, overrides = tiny(name), {"first": "w8a8", "last": "w6a8"}
    preview = fastbin.summary(plain, photos(1), scheme="w4a4", overrides=overrides)
    assert not quantized_layers(plain)
    model = fastbin.quantize(plain, "w4a4", photos(1), overrides=["first=w8a8", "last=w6a8"])
    bits = bits_of(fastbin.summary(model))
    assert bits == bits_of(preview)
    assert (bits[first], {bits[each] for each in last}) == ((8, 8), {(6, 8)})
    losses = train(model, 6)
    assert losses[-1] < losses[0]
    for write in (fastbin.save, fastbin.export):
        write(model, path := tmp_path / f"{write.__name__}.safetensors")
        torch.testing.assert_close(fastbin.load(path)(photos()), model.eval()(photos()), rtol=1e-4, atol=1e-4)


def test_a_module_named_last_is_meant_by_that_name_and_a_backbone_has_no_last_layer():
    model = nn.Sequential()
    for name in ("a", "last", "b", "c"):
        model.add_module(name, nn.Linear(4, 4))
    assert set(quantized_layers(fastbin.quantize(model, "float", overrides={"last": "w8a8"}))) == {"last"}
    with pytest.raises(FastbinError, match="Unknown layer 'last'"):
        tiny("resnet18", "w4a4", num_classes=0, overrides={"last": "w8a8"})
    with pytest.raises(FastbinError, match="PATTERN=SCHEME"):
        tiny("resnet18", "w4a4", overrides=["w8a8"])


class ManyHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.coarse, self.refine, self.boxes, self.mask = (nn.Conv2d(3, 3, 1) for _ in range(6))
        self.colour = nn.Linear(3, 2)

    def forward(self, x):
        features = self.body(self.stem(x)).relu()
        coarse = self.coarse(features)
        colour, boxes = self.colour(features.mean((2, 3))), self.boxes(features).exp() * 8
        regions = roi_align(features, [boxes.flatten()[None, :4]], tuple(features.shape[2:]))
        mask = self.mask(self.refine(coarse) + regions)
        return {"colour": colour, "rest": [boxes, F.interpolate(coarse, scale_factor=2), mask, features]}


def test_every_output_layer_stays_float():
    assert set(quantized_layers(fastbin.quantize(ManyHeads(), "reactnet", photos(2)))) == {"body", "refine"}


def test_heads_that_were_given_to_a_timm_model_stay_float():
    model = tiny("convnext_atto")
    model.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 8), nn.Linear(8, 2))
    layers = quantized_layers(fastbin.quantize(model, "w4a4", photos(1)))
    assert "head.2" in layers
    assert "head.3" not in layers


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Conv2d(3, 4, 1), nn.Conv2d(1, 4, 1)
        self.middle, self.out = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 2, 1)

    def forward(self, rgb, depth=None):
        return self.out(self.middle(self.left(rgb) + self.right(depth)))


class Listed(Pair):
    def forward(self, images):
        return super().forward(*images)


class Keyed(Pair):
    def forward(self, batch):
        return super().forward(batch["rgb"], batch["depth"])


RGB, DEPTH, LABELS = torch.ones(2, 3, 6, 10), torch.ones(2, 1, 6, 10), torch.arange(2)


@pytest.mark.parametrize(
    ("kind", "example", "batch"),
    [
        (Pair, (RGB, DEPTH), [RGB, DEPTH, LABELS]),
        (Pair, [RGB, DEPTH], (RGB, DEPTH)),
        (Pair, {"depth": DEPTH, "rgb": RGB}, {"rgb": RGB, "depth": DEPTH, "labels": LABELS}),
        (Listed, [RGB, DEPTH], ([RGB, DEPTH], LABELS)),
        (Listed, ([RGB, DEPTH],), [RGB, DEPTH]),
        (Keyed, {"rgb": RGB, "depth": DEPTH}, ({"rgb": RGB, "depth": DEPTH}, LABELS)),
    ],
)
def test_examples_and_batches_of_every_form(kind, example, batch, tmp_path):
    plain = kind()
    model = fastbin.quantize(copy.deepcopy(plain), "w8a8", example)
    assert set(quantized_layers(model)) == {"middle"}
    with fastbin.full_precision(model):
        assert_same(arguments_of(model, batch, labelled=True).call(model), Pair.forward(plain, RGB, DEPTH))
    fastbin.save(model, tmp_path / "model.safetensors")
    loaded = fastbin.load(tmp_path / "model.safetensors", into=kind())
    assert fastbin.summary(loaded).macs == 60 * (12 + 4 + 16 + 8)
    assert sorted(each.shape for each in example_inputs(loaded).tensors()) == [(1, 1, 6, 10), (1, 3, 6, 10)]


@pytest.mark.parametrize("batch", [(RGB, LABELS), [RGB, DEPTH], {"image": RGB, "label": LABELS}, {"photo": RGB}])
def test_labels_never_reach_an_optional_argument(batch):
    class Masked(nn.Conv2d):
        def forward(self, x, mask=None):
            return super().forward(x)

    arguments = arguments_of(Masked(3, 2, 1), batch, labelled=True)
    assert len(arguments.tensors()) == 1
    assert arguments.args[0] is RGB


def test_an_example_that_fits_no_call_is_refused():
    with pytest.raises(FastbinError, match="2 items do not fit"):
        fastbin.quantize(nn.MultiheadAttention(4, 2), "w8a8", (RGB, RGB))


def test_a_size_that_is_not_square_is_kept():
    model = tiny("vit_tiny_patch16_224", "xnorpp", img_size=(16, 40))
    assert fastbin.summary(model).input_shape == [1, 3, 16, 40]


def test_a_net_for_small_images_needs_no_example():
    class Digits(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.out, self.stem = nn.Linear(2 * 7 * 7, 4), nn.Linear(4, 2), nn.Conv2d(1, 2, 4, 4)

        def forward(self, x):
            return self.out(self.hidden(self.stem(x).flatten(1)))

    assert set(quantized_layers(fastbin.quantize(Digits(), "irnet"))) == {"hidden"}
