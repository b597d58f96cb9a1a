"""A converted model is still the model it was, and its state survives what users do to it."""

import copy
import pickle
import warnings

import pytest
import torch
from timm.layers import Conv2dSame
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torchvision.models import resnet
from torchvision.models.feature_extraction import create_feature_extractor

import fastbin
from fastbin import FastbinError
from fastbin.deploy import freeze
from fastbin.layers import quantized_layers
from fastbin.models import open_model
from tests.models.nets import OwnNet, assert_same, photos, tiny, train, trained


def torchvision_resnet():
    return resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1], 4, width_per_group=4)


@pytest.mark.parametrize("scheme", ["irnet", "bbg", "w4a4"])
def test_children_keep_their_order_and_run_in_it(scheme):
    model = tiny("resnet18")
    children = [name for name, _ in model.named_children()]
    train(fastbin.quantize(model, scheme, photos(1)))
    assert [name for name, _ in model.eval().named_children()] == children
    features = model.forward_features(photos())
    assert_close(nn.Sequential(*list(model.children())[:-2])(photos()), features)
    assert_close(nn.Sequential(*list(model.children())[:-1])(photos()), model.forward_head(features, pre_logits=True))


def test_the_heads_norm_keeps_its_place_among_the_parameters_and_its_old_keys_load():
    model, other = trained("resnet18", "irnet"), tiny("resnet18", "irnet").eval()
    assert list(model.parameters())[-1] is model.head_norm.bias
    other.load_state_dict({key.replace("global_pool.", ""): tensor for key, tensor in model.state_dict().items()})
    assert_same(pickle.loads(pickle.dumps(other))(photos()), model(photos()))


@pytest.mark.parametrize("scheme", ["w8a8", "irnet", "reactnet", "bbg"])
def test_hooks_on_activations_go_on_being_called_and_can_be_removed(scheme):
    model, calls = torchvision_resnet(), []
    handles = [relu.register_forward_hook(lambda *_: calls.append(1)) for relu in (model.relu, model.layer2[0].relu)]
    fastbin.quantize(model, scheme, photos(1))
    assert isinstance(model.layer2[0], resnet.Bottleneck)
    for expected in (4, 3, 0):
        calls.clear()
        model(photos(2))
        assert len(calls) == expected
        if handles:
            handles.pop(0).remove()


def test_a_hook_on_all_modules_sees_every_layer():
    model, seen = tiny("resnet18", "w4a4"), set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module) or None):
        model(photos(2))
    assert {model.layer2[0].conv2, model.layer2[0].bn2, model.act1} <= seen


def test_layers_are_called_by_their_own_keywords():
    class ByKeyword(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = (kind(3, 3, 3) for kind in (nn.Conv2d, nn.Conv2d, Conv2dSame, nn.Conv2d))

        def forward(self, x):
            return self.d(self.c(x=self.b(input=self.a(x))))

    model = fastbin.quantize(ByKeyword(), "irnet", photos(1))
    assert set(quantized_layers(model)) == {"b", "c"}
    assert_same(model(x=photos()), model.d(model.c(model.b(model.a(photos())))))


@pytest.mark.parametrize(
    ("name", "scheme", "node"),
    [
        ("resnet18", "bbg", "layer2"),
        ("resnet18", "reactnet", "layer2.0.conv2"),
        ("reactnet_a", "irnet", "stages.1"),
        ("test_efficientnet", "irnet", "blocks.1"),
        ("test_efficientnet", "w4a4", "blocks.1"),
    ],
)
def test_fx_gives_the_models_own_results_as_it_trains_on(name, scheme, node):
    model, seen = tiny(name, scheme).double(), []
    x = photos().double()
    extractor, traced = create_feature_extractor(model, [node]), torch.fx.symbolic_trace(model)
    train(model, 2, x)
    model.get_submodule(node).register_forward_hook(lambda *call: seen.append(call[2].clone()))
    logits = model.eval()(x)
    assert_close(traced.eval()(x), logits)
    assert_close(extractor.eval()(x)[node], seen[0])


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224"])
def test_torchscript_is_refused(name):
    model = trained(name, "w4a4")
    for convert in (lambda: torch.jit.trace(model, photos()), lambda: torch.jit.script(model)):
        with pytest.raises(FastbinError, match="TorchScript cannot"), warnings.catch_warnings(action="ignore"):
            convert()


def test_branches_are_merged_before_conversion_and_not_after(tmp_path):
    def make():
        return fastbin.create_model("repghostnet_050", num_classes=4).eval()

    with pytest.raises(FastbinError, match="would drop their quantizers"):
        reparameterize_model(fastbin.quantize(make(), "w8a8", photos(1)))
    model = fastbin.quantize(reparameterize_model(make()), "w8a8", photos(1))
    train(model, 1)
    fastbin.save(model, tmp_path / "m.safetensors")
    assert_same(fastbin.load(tmp_path / "m.safetensors")(photos()), model.eval()(photos()))


DERIVATIONS = {
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "parametrized weight norm": parametrizations.weight_norm,
    "parametrized spectral norm": parametrizations.spectral_norm,
}


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("kind", DERIVATIONS)
def test_derived_weights_are_saved_and_load_into_either_form(kind, first, tmp_path):
    def derived(model):
        for layer in (model.twice, model.out):
            DERIVATIONS[kind](layer)
        return model

    def convert(model):
        return fastbin.quantize(model, "w4a4", photos(1))

    model, path = convert(derived(OwnNet())) if first else derived(convert(OwnNet())), tmp_path / "m.safetensors"
    assert "twice" in quantized_layers(model)
    train(model)
    fastbin.save(model, path)  # the layer's `weight` is still that of before the last step
    same, plain = fastbin.load(path, into=derived(OwnNet())), fastbin.load(path, into=OwnNet())
    assert_same(same.state_dict(), model.state_dict())
    assert_close(same.twice.weight, plain.twice.weight)
    assert_close([same(photos()), plain(photos())], [model.eval()(photos())] * 2)
    assert fastbin.summary(model).size == fastbin.summary(plain).size


def test_a_pruned_timm_model_loads_from_its_file_alone(tmp_path):
    model = tiny("resnet18", "w4a4")
    prune.ln_structured(model.layer2[0].conv1, "weight", 0.5, 2, 0)
    train(model)
    fastbin.save(model, tmp_path / "m.safetensors")
    assert_close(fastbin.load(tmp_path / "m.safetensors")(photos()), model.eval()(photos()))


CHANGES = {
    "another count": (lambda model: model.reset_classifier(7), None),
    "the same count": (lambda model: model.reset_classifier(4), None),
    "no head": (lambda model: model.reset_classifier(0), None),
    "by hand": (lambda model: setattr(model, "fc", nn.Linear(32, 2)), None),
    "named again": (lambda model: (model.reset_classifier(2), model.metadata.update(classes=["x", "y"])), ["x", "y"]),
    "named too soon": (lambda model: (model.metadata.update(classes=list("wxyz")), model.reset_classifier(2)), None),
    "converted": (lambda model: fastbin.quantize(model, "irnet", photos(1), overrides={"last": "w8a8"}), list("abcd")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_class_names_go_with_their_classifier(change, tmp_path):
    path, (apply, names) = tmp_path / "m.safetensors", CHANGES[change]
    fastbin.save(tiny("resnet18"), path, {"classes": list("abcd"), "note": 1})
    model = copy.deepcopy(open_model(path))
    apply(model)
    fastbin.save(model, path)
    assert fastbin.load(path).metadata == {"note": 1} | ({"classes": names} if names else {})


def test_a_hook_that_changes_the_result_is_not_lost_without_a_word(tmp_path):
    model, path = trained("resnet18", "irnet"), tmp_path / "m.safetensors"
    model.layer1.register_forward_hook(lambda *_: None)
    fastbin.save(model, path)
    assert_close(fastbin.load(path)(photos()), model(photos()))
    model.fc.register_forward_hook(lambda *call: call[2].softmax(1))
    with pytest.warns(UserWarning, match="a hook"):
        fastbin.save(model, path)
    with pytest.raises(FastbinError, match="into="):
        fastbin.load(path)


@pytest.mark.parametrize("change", [{"num_classes": 3}, {"num_classes": 0}, {"features_only": True}])
def test_a_fit_and_layers_quantized_by_hand_outlast_the_head(change, tmp_path):
    model, path = tiny("resnet20_cifar", "w4a4", overrides={"last": "w8a8"}).eval(), tmp_path / "m.safetensors"
    fastbin.layers.quantize_layer(model.conv1, 5, None)
    fastbin.calibrate(model, [photos(4, 8)])
    fastbin.save(model, path)
    assert_same(fastbin.load(path)(photos(2)), model(photos(2)))
    opened = open_model(path, **change).eval()
    features = opened(photos(2))[-1] if "features_only" in change else opened.forward_features(photos(2))
    assert_close(features, model.forward_features(photos(2)))


def test_an_engine_shows_the_weights_of_a_fitted_layer():
    model = fastbin.quantize(OwnNet(), "w4a4", photos(1))
    fastbin.calibrate(model, [photos(4, 8)])
    assert_close(freeze(model).twice.weight, model.twice.quantized_weight().value)
