"""Saving, loading and opening a saved model as another."""

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import fastbin
from fastbin import FastbinError, get_scheme
from fastbin.layers import quantize_layer
from fastbin.models import open_model
from fastbin.models.files.model_file import is_saved, read_model_file
from fastbin.schemes import BINARY_SCHEMES
from tests.models.nets import CLASSES, TINY, OwnNet, assert_same, photos, state_of, tiny, train, trained

VIT = "vit_tiny_patch16_224"
CUSTOM = replace(get_scheme("w8a8"), placement="outputs", overrides={"layer4": "lsq-w2a3", "fc": "w4a32"})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_reloads(model, path, images=None):
    images = photos() if images is None else images
    with warnings.catch_warnings(action="error"):
        fastbin.save(model, path)
    loaded = fastbin.load(path)
    assert_same(loaded.state_dict(), model.state_dict())
    assert_same(loaded(images), model.eval()(images))
    return loaded


def rewrite_header(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastbin"])
    change(header)
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"fastbin": json.dumps(header)})


@pytest.mark.parametrize("scheme", ["float", *BINARY_SCHEMES, "pact-w4a4", "dorefa-w2a2", "w4a32", CUSTOM])
def test_round_trip(scheme, path):
    model = tiny("resnet18", scheme)
    fastbin.start_epoch(model, 1, 2)
    train(model)
    loaded = assert_reloads(model, path)
    assert train(loaded) == train(model)


def test_a_file_keeps_bits_metadata_and_float64_and_a_run_folder_stands_for_it(path):
    model = trained("resnet18", "w8a8").double()
    fastbin.set_bits(model, weight=3)
    model.metadata = {"classes": ["Bär", "猫"]}
    assert assert_reloads(model, path, photos().double()).metadata == model.metadata
    assert fastbin.load(path.parent).metadata == model.metadata


def test_saving_and_loading_leave_the_random_state_alone(path):
    model, random = tiny("resnet18", "rbnn"), torch.get_rng_state()
    fastbin.save(nn.DataParallel(model.to(memory_format=torch.channels_last)), path)
    assert_same(fastbin.load(path).state_dict(), model.state_dict())
    assert torch.get_rng_state().equal(random)


def test_a_format_1_file_always_opens():
    """It holds its own input and logits, and layers of four kinds. Never write it again."""
    stored = Path(__file__).with_name("format_1.safetensors")
    model, extra = fastbin.load(stored), read_model_file(stored).extra
    torch.testing.assert_close(model.double()(extra["images"].double()), extra["logits"].double())
    assert model.metadata == {"classes": ["left", "right"]}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("resnet18", lambda model: model.reset_classifier(7, "catavgmax")),
        ("resnet18", lambda model: model.reset_classifier(0)),
        ("resnet18", lambda model: model.set_grad_checkpointing()),
        ("resnet18", nn.SyncBatchNorm.convert_sync_batchnorm),
        ("resnet18", lambda model: quantize_layer(model.fc, 4, None)),
        ("convnext_atto", lambda model: model.reset_classifier(7, "max")),
        ("test_efficientnet", lambda model: model.reset_classifier(7, "max")),
        ("vgg_small", lambda model: model.reset_classifier(7)),
        (VIT, lambda model: model.reset_classifier(7)),
    ],
)
def test_changes_that_a_file_can_describe(name, change, path):
    model = trained(name, "irnet")
    change(model)
    assert_reloads(model, path)


def test_a_transformer_whose_size_was_changed(path):
    model = trained(VIT, "w4a4")
    model.set_input_size((48, 48))
    assert fastbin.summary(assert_reloads(model, path, photos(2, 48))).input_shape == [1, 3, 48, 48]


@pytest.mark.parametrize(
    ("name", "change", "place"),
    [
        ("resnet18", lambda model: setattr(model, "act1", nn.GELU()), "act1"),
        ("resnet18", lambda model: setattr(model, "maxpool", nn.Identity()), "maxpool"),
        ("resnet18", lambda model: setattr(model.conv1, "stride", (1, 1)), "stride"),
        ("resnet18", lambda model: setattr(model.bn1, "eps", 0.1), "eps"),
        ("resnet18", lambda model: setattr(model, "fc", nn.Sequential(model.fc, nn.Tanh())), "fc"),
        ("resnet18", lambda model: setattr(model, "forward", model.forward_features), "forward"),
        ("test_efficientnet", nn.SyncBatchNorm.convert_sync_batchnorm, "bn1"),  # this drops the activations
        (VIT, lambda model: setattr(model.blocks[0].attn, "scale", 1.0), "scale"),
        (VIT, lambda model: setattr(model, "global_pool", "avg"), "norm"),
        ("eva02_tiny_patch14_224", lambda model: model.rope.pos_embed.mul_(2), "pos_embed"),
    ],
)
def test_a_changed_model_is_never_reloaded_as_the_stock_one(name, change, place, path):
    model, other = trained(name, "w4a4"), tiny(name, "w4a4")
    change(model)
    with pytest.warns(UserWarning, match=f"differs from timm's at .*{place}"):
        fastbin.save(model, path)
    with pytest.raises(FastbinError, match="into="):
        fastbin.load(path)
    change(other)
    assert_same(fastbin.load(path, into=other)(photos()), model.eval()(photos()))


def test_a_model_that_timm_made(path):
    model = timm.create_model("test_resnet", num_classes=CLASSES, in_chans=1, drop_path_rate=0.1)
    assert_reloads(fastbin.quantize(model, "bbg"), path, photos()[:, :1])
    with pytest.warns(UserWarning, match="differs from timm's"):
        fastbin.save(fastbin.quantize(timm.create_model("test_resnet", output_stride=16), "bbg"), path)
    with pytest.warns(UserWarning, match="not plain data"):
        fastbin.save(tiny("resnet18", "w4a4", act_layer=nn.SiLU), path)


@pytest.mark.parametrize("scheme", ["xnorpp", "lsq-w4a4"])
def test_a_users_own_module_loads_into_a_float_or_a_converted_one(scheme, path):
    model = fastbin.quantize(OwnNet(), scheme, photos(1))
    train(model)
    fastbin.save(model, path)
    for into in (OwnNet(), fastbin.quantize(OwnNet(), scheme, photos(1))):
        assert fastbin.load(path, into=into) is into
        assert_same(into(photos()), model.eval()(photos()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (OwnNet, "has no layer"),
        (lambda: tiny("resnet18", num_classes=9), "does not fit"),
        (lambda: tiny("resnet18", "xnor"), "saved from another"),
        (
            lambda: tiny("resnet18", replace(get_scheme("bnn"), block=get_scheme("bireal").block)),
            "block form",
        ),
    ],
)
def test_a_model_that_the_file_does_not_fit_is_left_as_it_was(make, message, path):
    fastbin.save(tiny("resnet18", "bnn"), path)
    into = make()
    state = state_of(into)
    with pytest.raises(FastbinError, match=message):
        fastbin.load(path, into=into)
    assert_same(into.state_dict(), state)


def set_argument(**arguments):
    return lambda path: rewrite_header(path, lambda h: h["architecture"]["arguments"].update(arguments))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "no model at"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: torch.save({"x": torch.ones(1)}, path), "not a safetensors file"),
        (lambda path: safetensors.torch.save_file({"x": torch.ones(1)}, path), "not one that fastbin saved"),
        (lambda path: rewrite_header(path, lambda h: h.update(version=3)), "version 3.*Upgrade"),
        (lambda path: rewrite_header(path, lambda h: h.pop("plan")), "damaged"),
        (
            lambda path: rewrite_header(path, lambda h: h["architecture"].update(name="local-dir:x")),
            "Unknown",
        ),
        (set_argument(checkpoint_path="other.pth"), "may not"),
        (set_argument(layers="deep"), "Cannot build"),
        (set_argument(num_classes=9), "does not fit"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(damage, message, path):
    fastbin.save(tiny("resnet18", "bnn"), path)
    damage(path)
    with pytest.raises(FastbinError, match=message):
        fastbin.models.load(path)


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    model = tiny("resnet18", "bnn")
    fastbin.save(model, path)
    content = path.read_bytes()
    with pytest.raises(FastbinError, match="must be JSON"):
        fastbin.save(model, path, {"when": object()})
    with pytest.raises(FastbinError, match="is a folder"):
        fastbin.save(model, path.parent)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fastbin.save(tiny("resnet18", "w4a4"), path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


def test_a_models_name_wins_over_a_folder_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("resnet18", "run"):
        (tmp_path / name).mkdir()
    sources = ["resnet18", "hf-hub:timm/resnet18", "absent", "./resnet18", "run", "a/b", "x.safetensors"]
    assert [is_saved(source) for source in sources] == [False] * 3 + [True] * 4


@pytest.mark.parametrize("saved", ["float", "bbg", "lsq-w4a4"])
@pytest.mark.parametrize("scheme", ["float", "rbnn", "w2a2", "lsq-w2a2"])
def test_open_model_across_schemes_and_heads(saved, scheme, path):
    model = trained("resnet18", saved)
    fastbin.save(model, path, {"classes": list("abcd"), "preprocessing": {}})
    opened = open_model(path, scheme, num_classes=9)
    assert opened.training
    assert opened.metadata == {"preprocessing": {}}
    assert fastbin.summary(opened).scheme == scheme
    for key in tiny("resnet18").state_dict().keys() - {"fc.weight", "fc.bias"}:
        assert_same(opened.state_dict()[key], model.state_dict()[key])
    assert not any(tensor.any() for key, tensor in opened.state_dict().items() if "step_change" in key)
    assert opened(photos()).shape == (8, 9)


@pytest.mark.parametrize("name", ["resnet18", "vgg_small", "test_efficientnet", "convnext_atto"])
@pytest.mark.parametrize("scheme", ["reactnet", "lsq-w4a4"])
def test_open_model_as_a_feature_extractor(name, scheme, path):
    model, seen = trained(name, scheme), []
    fastbin.save(model, path)
    extractor = open_model(path, features_only=True).eval()
    module = model.get_submodule(extractor.feature_info.module_name()[-1])
    module.register_forward_hook(lambda *call: seen.append(call[-1]))
    model(photos())
    torch.testing.assert_close(extractor(photos())[-1], seen[0])
    assert_reloads(extractor, path)


def test_a_named_scheme_sets_the_bits_and_only_fresh_ranges_carry_over(path):
    def opened(scheme):
        return open_model(path, scheme).layer2[0].conv1.input_quantizer

    model = trained("resnet18", "w8a8")
    fastbin.set_bits(model, activation=3)
    fastbin.save(model, path)
    assert [int(opened(scheme).bits) for scheme in (None, "w8a8", "w4a4")] == [3, 8, 4]
    assert_same(opened("w4a4").range.state, model.layer2[0].conv1.input_quantizer.range.state)
    fastbin.save(trained("resnet18", "lsq-w8a8"), path)  # its ranges are those of its first batch
    assert not opened("w4a4").range.is_calibrated


def test_reactnets_second_step_starts_from_all_of_the_first(path):
    first = trained("reactnet_a", replace(get_scheme("reactnet"), weight=None))
    fastbin.save(first, path)
    second = open_model(path, "reactnet").state_dict()
    assert_same({key: second[key] for key in first.state_dict()}, dict(first.state_dict()))


def test_open_model_adapts_the_first_layer_and_speaks_of_what_does_not_fit(path):
    model = trained(VIT, "w4a4")
    fastbin.save(model, path)
    grey = open_model(path, in_chans=1).patch_embed.proj.weight
    torch.testing.assert_close(grey, model.patch_embed.proj.weight.sum(1, keepdim=True))
    with pytest.warns(UserWarning, match="start afresh: pos_embed"):
        open_model(path, img_size=64)
    with pytest.raises(FastbinError, match="do not fit"):
        open_model(path, embed_dim=2 * TINY[VIT]["embed_dim"])


def test_a_saved_feature_extractor_opens_as_a_classifier(tmp_path):
    backbone = fastbin.create_model("resnet20_cifar", "w8a8", features_only=True, out_indices=(2, 3))
    fastbin.save(backbone, tmp_path / "backbone.safetensors")
    model = open_model(tmp_path / "backbone.safetensors", num_classes=4)
    assert model(torch.randn(2, 3, 16, 16)).shape == (2, 4)
    assert torch.equal(model.layer3[0].conv1.weight, backbone.layer3[0].conv1.weight)
