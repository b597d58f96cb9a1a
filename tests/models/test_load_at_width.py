"""`fastbin.load(path, bits=)` and `fastbin export --bits`."""

import pytest
import torch
from torch.testing import assert_close

import fastbin
from fastbin import FastbinError
from fastbin.cli.model_files import export
from fastbin.tasks.dense.deeplab import Segmenter
from tests.deploy.test_task_exports import photos, with_heads


def saved(scheme, folder):
    torch.manual_seed(0)
    model, x = fastbin.create_model("test_resnet", scheme, num_classes=2), torch.randn(4, 3, 32, 32)
    model(x)
    fastbin.save(model, folder / "model.safetensors", {"classes": ["cat", "dog"]})
    return model.eval(), x


def test_a_run_loads_and_exports_at_another_width(tmp_path):
    model, x = saved("w8a8", tmp_path)
    with fastbin.full_precision(model):
        assert_close(fastbin.load(tmp_path, bits="float")(x), model(x))
    fastbin.set_bits(model, 3, 4)
    assert_close(fastbin.load(tmp_path, bits="w3a4")(x), model(x))
    export(str(tmp_path), packed := tmp_path / "w3a4.safetensors", bits="w3a4")
    engine = fastbin.load(packed)
    assert_close(engine(x), model(x))
    assert engine.metadata["classes"] == ["cat", "dog"]


@pytest.mark.parametrize("scheme", ["irnet", "dorefa-w4a4"])
def test_weights_that_only_work_quantized_have_no_float_form(scheme, tmp_path):
    saved(scheme, tmp_path)
    with pytest.raises(FastbinError, match="no float form"):
        fastbin.load(tmp_path, bits="float")


def test_a_task_model_keeps_its_heads_at_another_width(tmp_path):
    model, x = with_heads(Segmenter, classes=("a", "b")), photos()
    model.save(tmp_path / "model.safetensors")
    fastbin.set_bits(model, 4, 4)
    torch.testing.assert_close(fastbin.load(tmp_path, bits="w4a4")(x), model(x))
    assert isinstance(fastbin.load(tmp_path, bits="float"), Segmenter)
