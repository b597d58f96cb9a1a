import sys
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import fastbin
from fastbin import FastbinError
from fastbin.layers import QuantConv2d, QuantLinear, quantized_layers
from fastbin.schemes import BINARY_SCHEMES
from tests.deploy.onnx_files import error, exported, operators_that_run
from tests.deploy.trained import METADATA, SHALLOW, SSQL_PLACEMENT, images, own_net, packed, settle, trained

FAMILIES = ["float", "w1a1", "w4a4", "w4a32", "w32a4", "lsq-w1a2", "pact-w3a3", "dorefa-w2a2", "dorefa-w8a8"]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_same_logits(found, expected):
    """Float layers differ in their last bits, which now and then moves a code and with it a whole image."""
    assert expected.std(0).min() > 1e-3
    assert torch.isclose(found, expected, rtol=1e-4, atol=1e-4).flatten(1).all(1).float().mean() >= 0.75


@pytest.mark.parametrize(
    ("scheme", "other"), [*zip(BINARY_SCHEMES, cycle(FAMILIES), strict=False), (SSQL_PLACEMENT, "w2a2")]
)
def test_every_scheme_runs_in_onnx_runtime(scheme, other, tmp_path):
    """An export takes seconds, so each net has a second scheme in its last stage."""
    assert len(BINARY_SCHEMES) >= len(FAMILIES)
    model = trained(replace(fastbin.get_scheme(scheme), overrides={"layer4": other}), "resnet18", 32, **SHALLOW)
    assert_same_logits(exported(model, tmp_path)(images(12, 32)), model(images(12, 32)))


@pytest.mark.parametrize(
    ("scheme", "name", "arguments"),
    [("irnet", "test_efficientnet", {}), ("w4a4", "test_vit", {"img_size": 32, "depth": 2})],
)
def test_other_architectures_run_from_their_packed_files(scheme, name, arguments, tmp_path):
    model = trained(scheme, name, 32, **arguments)
    assert_same_logits(exported(packed(model, tmp_path), tmp_path)(images(12, 32)), model(images(12, 32)))


@pytest.mark.parametrize("scheme", ["w3a5", "rbnn", "adabin"])
def test_odd_windows_and_linear_layers(scheme, tmp_path):
    model = settle(fastbin.quantize(own_net(), scheme, images()), images(8))
    assert_same_logits(exported(model, tmp_path)(images(12)), model(images(12)))


@pytest.fixture(scope="module")
def eight_bits(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = trained("w8a8", "resnet18", 32, **SHALLOW), tmp_path_factory.mktemp("w8a8")
    return model, exported(model, folder), folder / "model.onnx"


def test_w8a8_runs_every_quantized_layer_on_integer_kernels(eight_bits):
    model, _, path = eight_bits
    operators = operators_that_run(path)
    assert operators["MatMulIntegerToFloat"] == len(quantized_layers(model))
    assert operators["Conv"] + operators["FusedConv"] == 1
    assert not {"If", "MatMul", "BatchNormalization", "Cast", "Sub"} & operators.keys()
    assert operators["Add"] == 4, "the shortcuts; each bias is added inside its product"
    assert operators["Transpose"] <= 3, "the stem's codes and values, and the head's input"


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.Hardswish())
        self.depthwise = nn.Sequential(*(nn.Conv2d(16, 16, 3, padding=1, groups=16) for _ in range(2)))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), nn.Hardsigmoid())
        self.project = nn.Sequential(nn.Conv2d(16, 8, 1), nn.PReLU(8))
        self.by_row, self.by_column = nn.Parameter(torch.rand(8, 1) + 0.5), nn.Parameter(torch.rand(8))

    def forward(self, x):
        y = self.depthwise(self.expand(x))
        return x + (self.project(y * self.gate(y)) * self.by_row - self.by_column).clamp(max=1)


@pytest.mark.parametrize("scheme", ["w8a8", "reactnet"])
def test_broadcasts_and_depthwise_layers_between_integer_products(scheme, tmp_path):
    """Channels, rows and columns all number 8, so a wrong axis would run without an error."""
    torch.manual_seed(0)
    stem, head = [nn.Conv2d(3, 8, 1), nn.MaxPool2d(2)], [nn.Flatten(), nn.Linear(8**3, 10)]
    model = nn.Sequential(*stem, InvertedResidual(), InvertedResidual(), *head)
    model = settle(fastbin.quantize(model, scheme, images()), images(8))
    assert_same_logits(exported(model, tmp_path)(images(12)), model(images(12)))
    operators = operators_that_run(tmp_path / "model.onnx")
    assert operators["MatMulIntegerToFloat"] >= 4
    assert operators["QLinearConv"] == 0


def test_pooling_stays_in_float(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(2), QuantConv2d(4, 4, 1, weight=8, activation=8))
    exported(settle(model, images()), tmp_path, example=images())
    in_order = list(operators_that_run(tmp_path / "model.onnx"))
    assert in_order.index("MaxPool") < in_order.index("QuantizeLinear")


@pytest.mark.parametrize("mixes_images", [False, True])
def test_a_large_batch_runs_in_slices_unless_that_would_change_it(mixes_images, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.BatchNorm2d(2, track_running_stats=not mixes_images)).eval()
    x = images(2 * torch.get_num_threads() + 1, 224)
    runner = exported(model, tmp_path, example=x)
    assert runner.slice_size == (None if mixes_images else torch.get_num_threads())
    torch.testing.assert_close(runner(x), model(x), rtol=1e-4, atol=1e-4)


def test_the_file_is_standard_has_a_dynamic_batch_and_names_no_path(eight_bits):
    model, runner, path = eight_bits
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 18)]
    assert [(v.name, v.shape) for v in runner.session.get_inputs()] == [("images", ["batch", 3, 32, 32])]
    assert [(v.name, v.shape) for v in runner.session.get_outputs()] == [("logits", ["batch", 10])]
    assert (runner.input_shape, runner.fastbin_architecture.create().num_classes) == ([3, 32, 32], 10)
    assert runner.metadata["classes"] == METADATA["classes"]
    for private in (sys.prefix, Path(fastbin.__file__).parent, "site-packages"):
        assert str(private).encode() not in path.read_bytes()
    x = images(12, 32)
    assert_same_logits(torch.cat([runner(x[:1]), runner(x[1:])]), model(x))
    with pytest.raises(FastbinError, match=r"takes \['batch', 3, 32, 32\]"):
        runner(images(1, 16))
    with pytest.raises(FastbinError, match="exported again"):
        fastbin.export(runner, path.with_name("again.onnx"))


@pytest.mark.parametrize("saturates", [False, True])
def test_saturated_codes_are_exact_whatever_the_machine_answers(saturates, tmp_path):
    layer = nn.Sequential(QuantLinear(256, 3, bias=False))
    layer[0].weight.copy_(torch.tensor([[1.0], [-1.0], [0.5]]))
    x = torch.ones(2, 256)
    fastbin.calibrate(layer.eval(), [x], "minmax")
    fastbin.export(layer, path := tmp_path / "model.onnx")
    if saturates:
        proto = onnx.load(path)
        (question,) = (node for node in proto.graph.node if node.op_type == "Equal")
        (answer,) = (tensor for tensor in proto.graph.initializer if tensor.name == question.input[1])
        answer.CopyFrom(numpy_helper.from_array(np.array(0, np.int32), answer.name))
        onnx.save(proto, path)
    assert operators_that_run(path)["MatMulIntegerToFloat"] == 1
    torch.testing.assert_close(fastbin.load(path)(x), layer(x))


def test_zero_has_the_sign_plus_and_padding_counts_as_nothing(tmp_path):
    scheme = fastbin.get_scheme("bnn")
    layer = QuantConv2d(1, 1, 3, padding=1, bias=False, weight=scheme.weight, activation=scheme.activation)
    layer.weight.fill_(1.0)
    x = torch.tensor([[[[0.0, -0.0, -1e-30], [0.0, 0.0, 0.0]]]])
    assert exported(layer, tmp_path, example=x)(x).tolist() == [[[[4, 4, 2], [4, 4, 2]]]]


def test_weights_are_stored_as_narrow_integers(tmp_path):
    stored = {1: 1, 2: 2, 3: 4, 8: 8}
    layers = settle(
        nn.Sequential(*(QuantLinear(512, 512, weight=bits, activation=2) for bits in stored)), torch.randn(8, 512)
    )
    x = torch.randn(8, 512)
    assert_same_logits(exported(layers, tmp_path)(x), layers(x))
    assert 0 < (tmp_path / "model.onnx").stat().st_size - 512 * 512 * sum(stored.values()) // 8 < 30_000


def test_a_backbone_has_an_output_for_each_feature_map(tmp_path):
    model = trained("w4a4", "resnet18", 32, features_only=True, out_indices=(1, 3), **SHALLOW)
    for found, expected in zip(exported(model, tmp_path)(images(8, 32)), model(images(8, 32)), strict=True):
        assert torch.isclose(found, expected, rtol=1e-4, atol=1e-4).float().mean() > 0.9


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() >= 0 else -x


def test_failures_name_their_cause_and_keep_the_old_file(tmp_path):
    fastbin.export(nn.Linear(3, 2), path := tmp_path / "model.onnx")
    old = path.read_bytes()
    with pytest.raises(FastbinError, match="example="):
        fastbin.export(Branching(), path)
    with pytest.raises(FastbinError, match="batch of floats"):
        fastbin.export(Branching(), path, example=torch.zeros(1, 3, dtype=torch.uint8))
    with pytest.raises(FastbinError, match="does not run"):
        fastbin.export(nn.Linear(3, 2), path, example=torch.zeros(1, 4))
    with pytest.raises(FastbinError, match="cannot export Branching"):
        fastbin.export(Branching(), path, example=torch.zeros(1, 3))
    assert path.read_bytes() == old
    path.write_bytes(old[:50])
    with pytest.raises(FastbinError, match="not an ONNX model"):
        fastbin.load(path)
    with pytest.raises(FastbinError, match="no model at"):
        fastbin.load(tmp_path / "missing.onnx")


def test_the_saved_preprocessing_has_the_size_of_the_example(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 1))
    fastbin.export(model, tmp_path / "m.onnx", METADATA, example=images(1, size=24))
    assert fastbin.load(tmp_path / "m.onnx").metadata["preprocessing"] == METADATA["preprocessing"] | {"size": 24}


def test_large_depthwise_layers_go_from_codes_to_codes(tmp_path):
    def unit(*arguments, **options):
        return nn.Conv2d(*arguments, **options), nn.BatchNorm2d(arguments[1]), nn.ReLU6()

    layers = *unit(3, 4, 1), *unit(4, 16, 1), *unit(16, 16, 3, padding=1, groups=16), *unit(16, 4, 1)
    model = settle(fastbin.quantize(nn.Sequential(*layers, nn.Conv2d(4, 2, 1)), "w8a8", images()), images(8, 32))
    x = images(2, 64)
    with fastbin.full_precision(model):
        unrounded = model(x)
    assert error(exported(model, tmp_path, example=x)(x), model(x)) < error(unrounded, model(x)) / 5
    assert operators_that_run(tmp_path / "model.onnx")["QLinearConv"] == 2


def test_slopes_of_any_size_run_without_prelu(tmp_path):
    model = nn.Sequential(nn.PReLU(3), nn.Conv2d(3, 3, 1), nn.PReLU(3))
    model[0].weight.copy_(torch.tensor([-2.0, 0.25, 1.0])), model[2].weight.copy_(torch.tensor([-2.0, 0.0, 3.0]))
    torch.testing.assert_close(exported(model, tmp_path, example=images())(images()), model(images()))
    assert "PRelu" not in operators_that_run(tmp_path / "model.onnx")


@pytest.mark.parametrize("qdq", [False, True])
def test_a_scale_for_each_input_channel(qdq, tmp_path):
    layers = nn.Conv2d(3, 6, 1), nn.Conv2d(6, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.Linear(14, 6), nn.Linear(6, 2)
    engine = fastbin.deploy.freeze(settle(fastbin.quantize(nn.Sequential(*layers), "w8a4", images()), images(8)))
    for layer, channels in ((engine[1], 6), (engine[3], 6), (engine[4], 14)):
        layer.input_quantizer.table = layer.input_quantizer.table.repeat(channels, 1)
        layer.input_quantizer.table[1:, 0] *= torch.rand(channels - 1) + 0.5
    assert error(exported(engine, tmp_path, qdq=qdq)(images(8)), engine(images(8))) < (0.25 if qdq else 1e-3)


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.rgb, self.depth = nn.Conv2d(3, 4, 3), nn.Conv2d(1, 4, 3)
        self.body, self.head = nn.Conv2d(4, 4, 3), nn.Conv2d(4, 2, 1)

    def forward(self, rgb, depths, gain=1.0):
        features = self.body(self.rgb(rgb) + self.depth(depths[0] - depths[1])) * gain
        return {"map": self.head(features), "pooled": [features.mean((2, 3))]}


@pytest.mark.parametrize("name", ["model.onnx", "packed.safetensors"])
def test_several_and_listed_inputs_that_are_not_square(name, tmp_path):
    def inputs(count):
        return torch.randn(count, 3, 9, 14), [torch.randn(count, 1, 9, 14), torch.randn(count, 1, 9, 14)]

    model = fastbin.quantize(Fusion(), "w4a4", inputs(2))
    model(*inputs(4))
    fastbin.export(model, tmp_path / name)
    loaded, (rgb, depths) = fastbin.load(tmp_path / name, into=Fusion()), inputs(3)
    torch.testing.assert_close(loaded(depths=depths, rgb=rgb), model.eval()(rgb, depths))
    if name.endswith("onnx"):
        assert [each.name for each in loaded.session.get_inputs()] == ["rgb", "depths.0", "depths.1"]
        with pytest.raises(FastbinError, match=r"depths\.1"):
            loaded(rgb, depths[:1])


class EachImage(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, pictures):
        return [self.conv(picture) for picture in pictures]


def test_a_list_of_images_has_no_batch(tmp_path):
    model, pictures = EachImage(), [torch.randn(3, 5, 7), torch.randn(3, 8, 6)]
    torch.testing.assert_close(exported(model, tmp_path, example=pictures)(pictures), model(pictures))
