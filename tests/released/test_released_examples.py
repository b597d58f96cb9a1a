"""The examples of examples.md run as they are written, given the files and names that their pages assume."""

import re
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn

import fastbin
from tests.released.cases import STORED, launch

_TEXT = Path(__file__).with_name("examples.md").read_text()
EXAMPLES = dict(re.findall(r"## (\S+)\n\n```python\n(.*?)```", _TEXT, re.DOTALL))
FEW = "--epochs 0 --workers 0 --batch-size 4"


def run(*names, **given):
    scope = {"fastbin": fastbin, **given}
    for name in names:
        exec(compile(EXAMPLES[name], name, "exec", dont_inherit=True), scope)
    return scope


def small(scheme):
    return fastbin.create_model("vgg_small", scheme, width=0.03, num_classes=2)


@pytest.fixture(autouse=True)
def _among_photos(tmp_path):
    with chdir(tmp_path):
        for name in ("photo.jpg", "smear.jpg"):
            Image.fromarray(load_sample_image("china.jpg")[:64, :96]).save(name)
        yield


def test_every_example_is_run():
    assert [name for name in EXAMPLES if f'"{name}"' not in Path(__file__).read_text()] == []
    assert len(EXAMPLES) == _TEXT.count("```python")


def test_readme():
    assert run("README-33")["engine"](torch.randn(1, 3, 64, 64)).shape == (1, 100)


def test_cmim():
    scope = run("cmim-92")
    assert scope["loss"] > scope["scalars"]["cross_entropy"]


def test_data():
    assert run("data-155")["second"].shape == (100, 3, 16, 16)


def test_deploy(capsys):
    model = fastbin.models.open_model(STORED / "runs" / "float.safetensors", "irnet")
    fastbin.save(model, "runs/photos/model.safetensors")
    run("deploy-3", "deploy-79")
    assert capsys.readouterr().out.splitlines()[-1] in model.metadata["classes"]


@pytest.mark.gpu
def test_replay():
    fastbin.export(small("irnet"), "photos.safetensors")
    assert run("deploy-44", images=torch.randn(4, 3, 32, 32).cuda())["logits"].shape == (4, 2)


def test_downstream():
    launch("detect --model test_resnet --scheme float --head-width 8 --max-steps 1 --output runs/cells")
    scope = run("downstream-43")
    assert len(scope["names"]) == len(scope["found"].boxes)


def test_files():
    assert run("files-3", model=small("irnet"))["model"].metadata == {"classes": ["cat", "dog"]}


def test_kernels():
    assert run("kernels-41")["signs"].unique().tolist() == [-1, 1]


def test_models():
    own = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.ReLU(), nn.Conv2d(4, 4, 3, 4), nn.ReLU(), nn.Conv2d(4, 2, 1))
    assert isinstance(run("models-3", "models-124", my_module=own)["my_module"][2], fastbin.QuantConv2d)
    loader = [(torch.randn(4, 3, 8, 8), torch.arange(4) % 2)]
    assert run("models-32", "models-76", model=small("pact-w4a4"), epochs=2, loader=loader)["penalty"] > 0


def test_schemes():
    assert run("schemes-13")["real_weights"].weight is None


def test_ssql():
    launch(f"ssql_cifar --model resnet18_cifar {FEW} --limit 10 --val-limit 2 --output runs/ssql")
    scope = run("ssql-86")
    assert torch.equal(scope["plain"].conv1.weight, scope["model"].conv1.weight)


def test_training(monkeypatch):
    flags = "--max-steps 1 --val-limit 4 --width 0.125 --image-size 8 --workers 0 --output run"
    monkeypatch.setattr(sys, "argv", ["focal.py", *flags.split()])
    run("training-123", __name__="__main__")
    assert "confidence" in Path("run/metrics.jsonl").read_text()
