"""The Hub is never reached: these use its cache in offline mode."""

import pytest
import torch
from huggingface_hub import constants

import fastbin
from fastbin import FastbinError
from fastbin.deploy import hub
from tests.deploy.trained import images, trained

COMMIT = "1" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    repository = tmp_path / "cache" / "models--owner--net"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    return repository / "snapshots" / COMMIT


def test_a_name_gives_the_trainable_model_and_may_choose_a_file_and_a_revision(snapshot):
    model = trained("irnet")
    fastbin.save(model, snapshot / "model.safetensors")
    fastbin.export(model, snapshot / "small" / "packed.safetensors")
    names = {
        "owner/net": True,
        "hf-hub:owner/net@main": True,
        f"hf-hub:owner/net/small/packed.safetensors@{COMMIT}": False,
    }
    for name, is_trainable in names.items():
        loaded = fastbin.load(name)
        torch.testing.assert_close(loaded(images()), model(images()))
        assert loaded.fc.weight.requires_grad == is_trainable


def test_a_name_that_cannot_be_had_is_one_clear_error(snapshot):
    with pytest.raises(FastbinError, match=r"no folder owner/other here.*Hugging Face Hub"):
        fastbin.load("owner/other")
    for name in ("hf-hub:net", "hf-hub:owner/net/../x"):
        with pytest.raises(FastbinError, match="not of the form"):
            fastbin.load(name)


@pytest.mark.parametrize(
    "path", ["runs/typo", "cache/typo", "a/model.safetensors", "a/b.onnx", "./a/b", "/a/b", "a/b/c", "net"]
)
def test_a_mistyped_path_never_goes_to_the_hub(path, snapshot, monkeypatch):
    monkeypatch.setattr(hub, "download", pytest.fail)
    with pytest.raises(FastbinError, match="no model at"):
        fastbin.load(path)
