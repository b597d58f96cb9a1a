"""Detection, segmentation and depth models as packed and ONNX files."""

import pytest
import torch

import fastbin
from fastbin import FastbinError
from fastbin.cli.__main__ import main
from fastbin.tasks.dense.deeplab import DepthEstimator, Segmenter
from fastbin.tasks.detection.detector import Detector
from tests.deploy.trained import SHALLOW, trained


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def photos(count=2):
    return torch.randint(256, (count, 3, 48, 64), dtype=torch.uint8)


def with_heads(kind, scheme="w8a8", **spec):
    backbone = trained(scheme, "resnet18", 64, features_only=True, **SHALLOW)
    return kind(backbone, kind.spec_type(image_size=64, head_width=8, **spec)).eval()


def detector(kind):
    model = with_heads(Detector, "w3a3", classes=("a", "b"), detector=kind, regions=8, region_size=2)
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and ("rpn" in name or "predictor" in name):
            parameter.normal_(0, 0.1)  # at their start, all scores are nearly equal
    return model


@pytest.mark.parametrize(
    ("kind", "classes", "output", "flags"),
    [(Segmenter, ("a", "b"), "logits", []), (DepthEstimator, (), "log_depth", ["--qdq"])],
)
def test_dense_models_export_from_the_command(kind, classes, output, flags, tmp_path):
    model, x = with_heads(kind, classes=classes), photos(3)
    model.save(tmp_path / "model.safetensors")
    main(["export", str(tmp_path), str(tmp_path / "m.onnx"), "--image-size", "48", "--image-width", "64", *flags])
    main(["export", str(tmp_path), str(tmp_path / "packed.safetensors")])
    graph, engine, expected = fastbin.load(tmp_path / "m.onnx"), fastbin.load(tmp_path / "packed.safetensors"), model(x)
    assert [each.name for each in graph.session.get_outputs()] == [output]
    assert (graph.task, graph.metadata["head"]["classes"]) == (model.task, list(classes))
    assert isinstance(engine, kind)
    for loaded in (graph, engine):
        assert (loaded(x) - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("kind", ["ssd", "faster-rcnn-c4", "mask-rcnn"])
def test_a_detectors_graph_finds_its_objects(kind, tmp_path):
    model, x = detector(kind), photos(4)
    fastbin.export(model, tmp_path / "m.onnx", example=torch.zeros(1, 3, 48, 64))
    agree = 0
    for found, expected in zip(fastbin.load(tmp_path / "m.onnx")(x), model(list(x)), strict=True):
        assert found.keys() == expected.keys()
        assert len(expected["labels"]) >= 5
        agree += all(torch.allclose(found[key][:5], expected[key][:5], atol=2e-2) for key in expected)
    assert agree >= 3, "a flipped code may change one image"


def test_a_packed_detector_loads_whole_and_loses_no_hook(tmp_path):
    model, x, path = detector("faster-rcnn-fpn"), list(photos(1)), tmp_path / "m.safetensors"
    fastbin.export(model, path)
    torch.testing.assert_close(fastbin.load(path)(x)[0]["scores"][:5], model(x)[0]["scores"][:5], atol=1e-2, rtol=0)
    model.register_forward_hook(lambda module, inputs, found: [each | {"scores": each["scores"] / 2} for each in found])
    with pytest.raises(FastbinError, match="detections"):
        fastbin.export(model, path)
    with pytest.raises(FastbinError, match="RGB images"):
        fastbin.export(model, path, example=torch.zeros(1, 1, 8, 8))
