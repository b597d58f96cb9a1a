import copy
import dataclasses
import json
import pickle

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.data import ImageNetInfo
from torch import nn

import fastbin
from fastbin import FastbinError
from fastbin.deploy.bit_packing import pack_bits, unpack_bits
from fastbin.layers import quantized_layers
from fastbin.models.files.model_file import read_model_file, write_model_file
from tests.deploy.trained import METADATA, images, own_net, packed, settle, trained


@pytest.fixture(autouse=True)
def _references():
    """The native engine's float layers differ in their last bits."""
    with fastbin.use_backend("torch"):
        yield


@given(bits=st.integers(1, 8), count=st.integers(1, 70))
def test_bits_are_stored_lowest_first_with_no_gaps(bits, count):
    levels = torch.randint(2**bits, (count,), dtype=torch.uint8)
    stored = pack_bits(levels, bits)
    number = sum(int(level) << bits * place for place, level in enumerate(levels))
    assert bytes(stored.tolist()) == number.to_bytes(-(-bits * count // 8), "little")
    assert torch.equal(unpack_bits(stored, bits, count), levels)


@pytest.mark.parametrize("bits", range(1, 9))
def test_a_weight_takes_its_own_number_of_bits(bits, tmp_path):
    model = trained("w8a8")
    fastbin.set_bits(model, weight=bits, activation=9 - bits)
    engine = packed(model, tmp_path)
    state = read_model_file(tmp_path / "packed.safetensors").state
    for name, layer in quantized_layers(model).items():
        assert state[f"{name}.weight_codes"].nbytes == layer.weight.numel() * bits // 8
        assert f"{name}.weight" not in state
    assert torch.equal(engine(images()), model(images()))


@pytest.mark.parametrize("scheme", ["irnet", "reactnet"])  # the usual one, and the one with most extra state
def test_a_binary_imagenet_resnet18_is_under_four_and_a_half_megabytes(scheme, tmp_path):
    path = tmp_path / "resnet18.safetensors"
    fastbin.export(fastbin.create_model("resnet18", scheme), path, {"classes": ImageNetInfo().label_names()})
    assert path.stat().st_size < 4_500_000


def test_the_file_alone_gives_classes_preprocessing_and_the_summary(tmp_path):
    model = trained("w4a4")
    fastbin.export(model, tmp_path / "new" / "m.safetensors", {"note": "é\n<b>"})
    engine = fastbin.load(str(tmp_path / "new" / "m.safetensors"))
    assert engine.metadata == METADATA | {"note": "é\n<b>"}
    assert fastbin.summary(engine).layers == fastbin.summary(model).layers
    assert torch.equal(engine.forward_features(images()), model.forward_features(images()))


def test_exporting_changes_nothing_in_a_model_that_is_training(tmp_path):
    model = trained("lsq-w4a4").train()
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.autocast("cpu"):
        engine = packed(torch.compile(model, backend="eager"), tmp_path)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(engine(images()), model.eval()(images()))


def test_an_engine_can_be_copied_pickled_and_exported_again_but_not_trained(tmp_path):
    engine = packed(trained("dorefa-w2a2"), tmp_path)
    for twin in (copy.deepcopy(engine), pickle.loads(pickle.dumps(engine))):
        assert torch.equal(twin(images()), engine(images()))
    fastbin.export(engine, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == (tmp_path / "packed.safetensors").read_bytes()
    assert not engine(images()).requires_grad
    with pytest.raises(FastbinError, match="inference"):
        fastbin.save(engine, tmp_path / "model.safetensors")
    with pytest.raises(FastbinError, match="no bit width"):
        fastbin.set_bits(engine, weight=2)


def test_a_model_that_is_not_from_timm_loads_into_a_float_one(tmp_path):
    model = settle(fastbin.quantize(own_net(), "w3a3", images()), images())
    blank = own_net()
    assert torch.equal(packed(model, tmp_path, into=blank)(images()), model(images()))
    assert not quantized_layers(blank)
    with pytest.raises(FastbinError, match="into="):
        fastbin.load(tmp_path / "packed.safetensors")
    with pytest.raises(FastbinError, match="another model"):
        fastbin.load(tmp_path / "packed.safetensors", into=nn.Linear(2, 2))


def test_an_export_never_replaces_the_trainable_model(tmp_path):
    model, path = trained("irnet"), tmp_path / "model.safetensors"
    fastbin.save(model, path)
    content = path.read_bytes()
    with pytest.raises(FastbinError, match="trainable"):
        fastbin.export(model, path)
    assert path.read_bytes() == content
    assert fastbin.load(tmp_path).conv1.weight.requires_grad
    packed(model, tmp_path)
    assert torch.equal(packed(model, tmp_path)(images()), model(images()))


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(tmp_path):
    model, path = trained("w4a4"), tmp_path / "m.safetensors"
    with pytest.raises(FastbinError, match=r"\.safetensors or \.onnx"):
        fastbin.export(model, tmp_path / "m.pt")
    with pytest.raises(FastbinError, match="QDQ"):
        fastbin.export(model, path, qdq=True)
    with pytest.raises(FastbinError, match="full_precision"), fastbin.full_precision(model):
        fastbin.export(model, path)
    model.layer1[0].conv1.weight.data[0, 0, 0, 0] = torch.nan
    with pytest.raises(FastbinError, match=r"layer1\.0\.conv1\.weight .* not finite"):
        fastbin.export(model, path)
    assert not list(tmp_path.iterdir())


def test_guessed_ranges_are_refused(tmp_path):
    with pytest.raises(FastbinError, match="calibrate"):
        fastbin.export(fastbin.create_model("resnet20_cifar", "w4a4"), tmp_path / "m.safetensors")


LAYER = "layer1.0.conv1."
DAMAGE = {
    "has no layer1.0.conv1.weight_scale": lambda state: state.pop(LAYER + "weight_scale"),
    "weight_codes is": lambda state: state.update({LAYER + "weight_codes": state[LAYER + "weight_codes"][1:]}),
    "bit width": lambda state: state.update({LAYER + "weight_bits": torch.tensor(40)}),
    "fc.bias is": lambda state: state.update({"fc.bias": torch.zeros(1)}),
    "which has no stray": lambda state: state.update(stray=torch.zeros(1)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused_with_the_cause(message, tmp_path):
    fastbin.export(trained("w4a4"), path := tmp_path / "m.safetensors")
    file = read_model_file(path)
    DAMAGE[message](file.state)
    write_model_file(file, path)
    with pytest.raises(FastbinError, match=message):
        fastbin.load(path)


def test_the_documented_layout_gives_the_weights(tmp_path):
    model = trained(dataclasses.replace(fastbin.get_scheme("w3a3"), overrides={"layer3": "irnet"}))
    fastbin.export(model, tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert json.loads(file.metadata()["fastbin"])["kind"] == "packed"
        for name, bits, lowest, step in (("layer2.0.conv1", 3, -4, 1), ("layer3.0.conv1", 1, -1, 2)):
            expected = model.get_submodule(name).quantized_weight().value.permute(0, 2, 3, 1)
            stream = int.from_bytes(file.get_tensor(f"{name}.weight_codes").numpy().tobytes(), "little")
            levels = torch.tensor([stream >> bits * place & 2**bits - 1 for place in range(expected.numel())])
            scale = file.get_tensor(f"{name}.weight_scale").view(-1, 1, 1, 1)
            assert torch.equal((lowest + step * levels).view(expected.shape) * scale, expected)


def test_an_export_does_not_replace_plain_weights(tmp_path):
    path = tmp_path / "backbone.safetensors"
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(fastbin.FastbinError, match="no earlier export"):
        fastbin.export(trained("irnet"), path)
    assert list(safetensors.torch.load_file(path)) == ["weight"]
