"""An export is the trained model, or is refused."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import fastbin
from fastbin import FastbinError
from fastbin.deploy import files, onnx_weights
from fastbin.deploy.check import Call, Decision, Differs, compare, record
from fastbin.models.examples import Arguments
from fastbin.quantizers import InputQuantizer
from tests.deploy.trained import images, settle, trained

NAMES = ["model.safetensors", "model.onnx"]


def net():
    units = [(nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.Hardtanh()) for inputs in (3, 8, 8)]
    return nn.Sequential(*sum(units, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))


def ready(scheme="w4a4", model=None):
    return settle(fastbin.quantize(model or net(), scheme, images()), images(8))


def double(module, inputs, output):
    return 2 * output


def test_a_flipped_code_is_no_difference_though_it_changes_the_output():
    model, inputs = ready("bnn"), Arguments((images(2),))
    nearest = {}

    def flip_the_closest_call(module, args):
        x = args[0].clone().contiguous()
        x.view(-1)[nearest.setdefault("place", x.abs().argmin())] *= -1
        return x

    with model[3].register_forward_pre_hook(flip_the_closest_call):
        flipped = record(model, inputs)
    assert not torch.allclose(flipped.outputs[0], model(images(2)), atol=1e-3)
    compare(flipped, model, inputs)


@pytest.mark.parametrize("scheme", ["bnn", "w2a2", "w8a8"])
def test_a_small_real_difference_is_found_at_its_layer(scheme):
    model, inputs = ready(scheme), Arguments((images(2),))
    with model[4].register_forward_hook(lambda module, args, output: output + 0.05 * torch.randn_like(output)):
        export = record(model, inputs)
    with pytest.raises(Differs, match=r"codes at 6\.input_quantizer"):
        compare(export, model, inputs)
    export.decisions[Call("3.input_quantizer", 0)] = Decision(torch.zeros(5))
    with pytest.raises(Differs, match="another shape"):
        compare(export, model, inputs)
    assert "prepare" not in vars(model[3].input_quantizer)


class Ternary(InputQuantizer):
    def forward(self, x):
        return x.round().clamp(-1, 1)


def test_a_users_own_rounding_is_replayed_too(tmp_path):
    model, inputs = ready(), Arguments((images(2),))
    model[3].input_quantizer = Ternary(model[3].input_quantizer.spec, 8)

    def flip_one(module, args):
        return args[0].flatten().index_fill(0, args[0].argmax(), -1).view(args[0].shape)

    with model[3].register_forward_pre_hook(flip_one):
        export = record(model, inputs)
    compare(export, model, inputs)
    with model[3].register_forward_pre_hook(lambda module, args: 1.2 * args[0]):
        export = record(model, inputs)
    with pytest.raises(Differs, match=r"3\.input_quantizer"):
        compare(export, model, inputs)
    fastbin.export(model, tmp_path / "model.onnx")
    torch.testing.assert_close(fastbin.load(tmp_path / "model.onnx")(images()), model(images()))


@pytest.mark.parametrize("qdq", [False, True])
def test_a_wrong_graph_is_refused_and_the_old_file_stays(qdq, tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").touch()
    fold = onnx_weights.Weights.followed_by
    monkeypatch.setattr(onnx_weights.Weights, "followed_by", lambda self, gain, shift: fold(self, 1.1 * gain, shift))
    with pytest.raises(FastbinError, match="differs from the model"):
        fastbin.export(ready(), path, qdq=qdq)
    assert path.read_bytes() == b""


def test_a_wrong_packed_file_is_refused_and_the_old_one_stays(tmp_path, monkeypatch):
    model, pack = trained("irnet"), files.pack
    fastbin.export(model, path := tmp_path / "model.safetensors")
    old = path.read_bytes()

    def damaged(*arguments):
        file = pack(*arguments)
        file.state["layer2.1.conv1.weight_codes"][0] ^= 255
        return file

    monkeypatch.setattr(files, "pack", damaged)
    with pytest.raises(FastbinError, match=r"differs .* layer2\.1\.conv2"):
        fastbin.export(model, path)
    assert path.read_bytes() == old
    assert list(tmp_path.iterdir()) == [path]


ATTACHMENTS = {
    "hook on 4": lambda model: model[4].register_forward_hook(double),
    "hook on the model": lambda model: model.register_forward_pre_hook(lambda module, args: args[0] / 2),
    "replaced forward of 8": lambda model: setattr(model[8], "forward", torch.sigmoid),
}


@pytest.mark.parametrize("cause", ATTACHMENTS)
def test_what_a_packed_file_would_lose_is_named(cause, tmp_path):
    model, twin, path = ready(), net(), tmp_path / "model.safetensors"
    ATTACHMENTS[cause](model), ATTACHMENTS[cause](twin)
    with pytest.raises(FastbinError, match=cause):
        fastbin.export(model, path)
    fastbin.export(model, path, into=twin)
    torch.testing.assert_close(fastbin.load(path, into=twin)(images()), model(images()))


@pytest.mark.filterwarnings("ignore:The file cannot say")
def test_a_hook_on_a_timm_model_is_refused_if_it_does_more_than_watch(tmp_path):
    model, path = trained("w4a4"), tmp_path / "model.safetensors"
    model.layer1.register_forward_hook(lambda *_: None)
    fastbin.export(model, path)
    model.layer2.register_forward_hook(double)
    with pytest.raises(FastbinError, match="hook on layer2"):
        fastbin.export(model, path)


def test_onnx_records_hooks_and_pruning_and_is_out_of_autocasts_reach(tmp_path):
    model = ready()
    prune.l1_unstructured(model[3], "weight", 0.5)
    for attach in ATTACHMENTS.values():
        attach(model)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        fastbin.export(model, tmp_path / "model.onnx")
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close(fastbin.load(tmp_path / "model.onnx")(images()), model(images()))


class Hooked(nn.Sequential):
    def __init__(self):
        super().__init__(*net())
        self[4].register_forward_hook(lambda module, inputs, output: 2 * output)


def test_hooks_of_the_models_own_class_and_pruning_are_no_loss(tmp_path):
    model = ready(model=Hooked())
    prune.l1_unstructured(model[3], "weight", 0.5)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        fastbin.export(model, path := tmp_path / "model.safetensors")
    torch.testing.assert_close(fastbin.load(path, into=Hooked())(images()), model(images()))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", ["guessed", "overflow"])
def test_guessed_ranges_and_outputs_that_are_not_finite_are_refused(fault, name, tmp_path):
    model = fastbin.quantize(net(), "w8a8", images()) if fault == "guessed" else ready()
    model[7].running_var.fill_(-1 if fault == "overflow" else 1)
    with pytest.raises(FastbinError, match="guessed ranges" if fault == "guessed" else "not finite"):
        fastbin.export(model, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_of_another_dtype_exports_and_stays_as_it_is(dtype, tmp_path):
    model = ready("reactnet").to(dtype).train()
    state, seed = {key: tensor.clone() for key, tensor in model.state_dict().items()}, torch.get_rng_state()
    for name in NAMES:
        fastbin.export(model, tmp_path / name)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.get_rng_state().equal(seed)
    assert all(module.training for module in model.modules())


class OfUnknownInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = fastbin.QuantConv2d(4, 4, 5, padding=2, padding_mode="reflect", weight=4, activation=None)

    def forward(self, x, y):
        return self.conv(x + y)


def test_a_model_whose_input_is_not_known_is_checked_layer_by_layer(tmp_path):
    model, path = OfUnknownInput(), tmp_path / "model.safetensors"
    fastbin.export(model, path)
    model.register_forward_hook(double)
    with pytest.raises(FastbinError, match=r"hook on the model.*example="):
        fastbin.export(model, path)


def test_only_an_onnx_file_of_fastbins_is_replaced(tmp_path):
    model, path = nn.Linear(3, 2), tmp_path / "model.onnx"
    for _ in range(2):
        fastbin.export(model, path)
    reworked = onnx.load(path)
    reworked.producer_name = "another tool"
    for content in (reworked.SerializeToString(), b"notes"):
        path.write_bytes(content)
        with pytest.raises(FastbinError, match="no earlier export"):
            fastbin.export(model, path)
        assert path.read_bytes() == content
