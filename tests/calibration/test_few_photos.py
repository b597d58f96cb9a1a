from dataclasses import replace

import pytest

import fastbin
from fastbin.recipes import qat


@pytest.fixture
def config(folder, tmp_path):
    flags = {"model": str(folder / "other.safetensors"), "data": str(folder / "photos")}
    fitted = qat.for_few_images(qat.QatConfig(), qat.QatConfig(**flags))
    return replace(fitted, **flags, output=tmp_path, calibration_images=8, workers=0, held_out=0.3, backend="torch")


def test_the_defaults_follow_the_data_unless_the_features_are_lost(config):
    assert (config.batch_size, config.epochs, config.freeze_norms) == (16, 20, True)
    for change in ({"scheme": "irnet"}, {"model": "resnet18"}):
        assert qat.for_few_images(qat.QatConfig(), replace(config, **change)) == qat.QatConfig()


def test_the_head_is_fitted_first_and_a_ruinous_run_ends_at_its_start(config):
    result = qat.main(replace(config, epochs=1, lr=3.0))
    assert result.metrics["top1"] == result.metrics["start_top1"] > 90 > result.metrics["trained_top1"]
    model, original = fastbin.load(result.folder), fastbin.load(config.model)
    assert model.bn1.weight.equal(original.bn1.weight)


def test_frozen_norms_keep_their_statistics_and_learn_their_gains(config):
    model = fastbin.load(qat.main(replace(config, max_steps=1, calibration="minmax")).folder)
    original = fastbin.load(config.model)
    assert model.bn1.running_mean.equal(original.bn1.running_mean)
    gains, filters = (
        (model.get_parameter(n) - original.get_parameter(n)).abs().max() for n in ("bn1.weight", "conv1.weight")
    )
    assert gains.item() == pytest.approx(10 * filters.item(), rel=0.05)
