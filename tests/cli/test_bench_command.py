import json

import pytest
import torch

import fastbin
from fastbin import FastbinError
from fastbin.cli import latency
from tests.deploy.trained import trained


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "model.safetensors"
    with fastbin.use_backend("torch"):
        fastbin.save(trained("irnet"), path)
    return path


def test_it_times_a_model_beside_its_float_one(saved, capsys):
    pytest.importorskip("onnxruntime")
    latency.bench(str(saved), batch_size=2, seconds=0, json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["input"], report["threads"]) == ([2, 3, 16, 16], torch.get_num_threads())
    assert list(report["ms"]) == ["packed, fastbin", "float, PyTorch", "float, ONNX Runtime"]


def test_without_onnx_the_float_model_runs_in_pytorch_alone(saved, capsys, monkeypatch):
    monkeypatch.setattr(latency, "find_spec", lambda _: None)
    latency.bench(str(saved), image_size=20, seconds=0, against="resnet20_cifar")
    title, ours, theirs = capsys.readouterr().out.splitlines()
    assert "[1, 3, 20, 20]" in title
    assert ours.startswith("packed, fastbin")
    assert theirs.startswith("float, PyTorch")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "--batch-size"),
        ({"threads": -1}, "--threads"),
        ({"seconds": float("nan")}, "--seconds"),
        ({"against": "resnet81"}, "resnet81"),
        ({"model": "resnet18"}, "no file or folder"),
    ],
)
def test_bad_arguments_are_named(saved, arguments, message):
    with pytest.raises(FastbinError, match=message):
        latency.bench(**{"model": str(saved), **arguments})
