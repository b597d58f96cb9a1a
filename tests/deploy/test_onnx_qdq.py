from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from timm.layers import SqueezeExcite
from torch import nn

import fastbin
from fastbin.deploy import onnx_model
from fastbin.deploy.onnx_weights import Weights
from fastbin.layers import quantized_layers
from tests.deploy.onnx_files import error, exported, operators_that_run
from tests.deploy.trained import METADATA, SHALLOW, images, own_net, settle, trained

FLOAT_CONVOLUTIONS = ("Conv", "FusedConv")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def pixels(count=16):
    """Within the range of METADATA's preprocessing."""
    return images(count, 32).clamp(-2, 2)


def assert_close_enough(found, model, x):
    """QDQ rounds about twice as many tensors as training did, and some over a wider range."""
    with fastbin.full_precision(model):
        unrounded = model(x)
    assert error(found, model(x)) < 2.5 * error(unrounded, model(x))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = trained("w8a8", "resnet18", 32, **SHALLOW), tmp_path_factory.mktemp("qdq")
    fastbin.calibrate(model, [pixels()], method="minmax")
    exported(model, folder, qdq=True)
    return model, folder / "model.onnx"


def test_a_resnet_runs_in_int8_from_its_pixels_to_its_last_sum(resnet):
    model, path = resnet
    operators = operators_that_run(path)
    assert operators["QLinearConv"] == len(quantized_layers(model)) + 1
    assert (operators["QuantizeLinear"], operators["QLinearAdd"], operators["Add"]) == (1, 3, 1)
    assert not {*FLOAT_CONVOLUTIONS, "BatchNormalization"} & operators.keys()
    assert_close_enough(fastbin.load(path)(pixels()), model, pixels())
    onnx.checker.check_model(onnx.load(path), full_check=True)


def test_openvino_runs_every_convolution_in_int8(resnet):
    openvino = pytest.importorskip("openvino")
    model, path = resnet
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    layers = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    types = {layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"] == "Convolution"}
    assert types
    assert types <= {"u8", "i8"}
    if not onnx_model.int8_saturates():
        assert_close_enough(torch.tensor(compiled(pixels().numpy())[0]), model, pixels())


def test_a_cpu_without_vnni_gets_unsigned_weights(resnet, monkeypatch):
    _, path = resnet
    expected = fastbin.load(path)(pixels())
    monkeypatch.setattr(onnx_model, "int8_saturates", lambda: True)
    runner = fastbin.load(path)
    assert runner.session.get_session_options().get_session_config_entry("session.x64quantprecision") == "1"
    torch.testing.assert_close(runner(pixels()), expected)


def unit(inputs, outputs, activation, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options), nn.BatchNorm2d(outputs), activation


def test_hardswish_and_squeeze_and_excite_stay_in_int8(tmp_path):
    stem, depthwise = unit(3, 16, nn.Hardswish()), unit(16, 16, nn.Hardswish(), groups=16)
    gate, head = SqueezeExcite(16, gate_layer="hard_sigmoid"), (*unit(16, 8, nn.ReLU()), nn.Conv2d(8, 4, 1))
    model = settle(fastbin.quantize(nn.Sequential(*stem, *depthwise, gate, *head), "w8a8", pixels()), pixels())
    assert_close_enough(exported(model, tmp_path, METADATA, example=pixels(), qdq=True)(pixels()), model, pixels())
    operators = operators_that_run(tmp_path / "model.onnx")
    assert (operators["QLinearConv"], operators["QLinearMul"], operators["QuantizeLinear"]) == (5, 3, 1)
    assert not {"HardSwish", "HardSigmoid", "Mul", "GlobalAveragePool"} & operators.keys()


@pytest.mark.parametrize("scheme", ["w4a3", "dorefa-w2a2"])
def test_rounding_between_narrow_layers_moves_almost_no_code(scheme, tmp_path):
    units = [layer for inputs in (3, 8, 8) for layer in unit(inputs, 8, nn.ReLU())]
    model = settle(fastbin.quantize(nn.Sequential(*units, nn.Conv2d(8, 4, 1)), scheme, images()), images(8))
    assert error(exported(model, tmp_path, METADATA, qdq=True)(images(8)), model(images(8))) < 0.05
    assert operators_that_run(tmp_path / "model.onnx")["QLinearConv"] == 2


def test_a_first_layer_stays_float_if_nothing_tells_the_range_of_its_input(tmp_path):
    units = [layer for inputs in (3, 8) for layer in unit(inputs, 8, nn.ReLU())]
    x = 50 * images(8)
    model = settle(fastbin.quantize(nn.Sequential(*units, nn.Conv2d(8, 4, 1)), "w8a8", x), x)
    assert error(exported(model, tmp_path, qdq=True)(x), model(x)) < 0.03


@pytest.mark.parametrize(("scheme", "bound"), [("w8a8", 0.1), ("w8a32", 1e-4), ("w32a8", 0.02), ("reactnet", 0.5)])
def test_odd_windows_and_linear_layers(scheme, bound, tmp_path):
    model = settle(fastbin.quantize(own_net(), scheme, images()), images(8))
    assert error(exported(model, tmp_path, qdq=True)(images(12)), model(images(12))) < bound


def test_two_roundings_in_a_row_are_not_merged(tmp_path):
    scheme = replace(fastbin.get_scheme("w8a8"), placement="outputs")
    model = trained(scheme, "resnet18", 32, **SHALLOW)
    assert error(exported(model, tmp_path, qdq=True)(pixels()), model(pixels())) < 0.15


def test_dead_and_negated_filters_keep_their_bias():
    steps = np.array([[-128, 5], [127, -3], [7, 7], [100, 1]], np.int16)[:, :, None, None]
    scale, bias = np.float32([-0.01, -0.01, 0, 1e-15]), np.float32([0.5, -0.5, 2, 3])
    found = Weights(steps, scale, np.arange(-128, 128), bias).for_integer_bias(np.float32(0.02), 255)
    assert (found.scale[1:] > 0).all()
    np.testing.assert_allclose(found.bias * found.scale * 0.02, bias, atol=1e-4)
    np.testing.assert_allclose(
        found.steps[:, :, 0, 0] * found.scale[:, None], steps[:, :, 0, 0] * scale[:, None], atol=1e-7
    )
