"""Pretraining and the evaluation protocols, end to end on the bundled digits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastbin
from fastbin import FastbinError
from fastbin.data import Preprocessing, eval_batches, open_dataset
from fastbin.layers import quantized_layers
from fastbin.objectives.ssql import Synergy
from fastbin.recipes import qat, ssql_cifar, ssql_imagenet, ssql_linear_imagenet, ssql_lsq
from fastbin.recipes.ssql_cifar import main as pretrain
from fastbin.tasks import linear as linear_module
from fastbin.tasks.any_width import ANY_WIDTH, load_at_width
from fastbin.tasks.finetune import FinetuneConfig, finetune_sweep
from fastbin.tasks.linear import LINEAR_DEMO, LinearConfig, linear_sweep
from fastbin.tasks.monitor import KnnMonitor
from fastbin.tasks.pretraining import PRETRAINING_DEMO, Pretraining, PretrainingConfig, for_trained_weights
from fastbin.tasks.sweep import SWEEP, setting_names, sweep_table
from fastbin.tasks.transfer import PAPER_SETS, TransferConfig, transfer
from fastbin.training import run_recipe
from fastbin.training.accuracy import evaluate_classifier

SMALL = {"limit": 128, "val_limit": 60, "batch_size": 32, "workers": 0}
PRETRAINING = PretrainingConfig(**PRETRAINING_DEMO | SMALL | {"width": 0.5, "epochs": 3, "neighbours": 5})


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return pretrain(replace(PRETRAINING, output=tmp_path_factory.mktemp("pretrained")))


@pytest.fixture(scope="module")
def linear(pretrained, tmp_path_factory):
    place = {"model": str(pretrained.folder), "output": tmp_path_factory.mktemp("linear")}
    return linear_sweep(LinearConfig(**LINEAR_DEMO | SMALL | place | {"epochs": 10, "limit": 600}))


def linear_config(run, output, **changes):
    return LinearConfig(**LINEAR_DEMO | SMALL | {"model": str(run), "output": output, "epochs": 1} | changes)


def score_file(path, setting=None):
    model = load_at_width(path, setting) if setting else fastbin.load(path)
    batches = eval_batches(open_dataset(val_limit=60).val, Preprocessing.for_model(model), batch_size=32)
    return evaluate_classifier(model.to(memory_format=torch.channels_last), batches)


def write_images(folder, count, size=(12, 12)):
    folder.mkdir(parents=True)
    pixels = np.random.default_rng(list("/".join(folder.parts[-2:]).encode())).integers(
        256, size=(count, *size, 3), dtype=np.uint8
    )
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(folder / f"{number}.png")


def test_pretraining_reports_knn_and_saves_a_calibrated_model_at_8_bits(tmp_path):
    # With few images to vote, the score of so short a run swings by 10 points on rounding alone.
    pretrained = pretrain(replace(PRETRAINING, limit=640, epochs=1, output=tmp_path))
    assert pretrained.metrics["top1"] > 40
    assert pretrained.metrics["samples"] == 60
    layers = quantized_layers(fastbin.load(pretrained.folder)).values()
    assert {int(layer.weight_quantizer.bits) for layer in layers} == {8}
    assert all(layer.input_quantizer.range.is_calibrated for layer in layers if layer.input_quantizer)
    rows = [json.loads(line) for line in (pretrained.folder / "metrics.jsonl").read_text().splitlines()]
    assert {"spread", "directions", "quantized_loss", "float_loss"} <= rows[0].keys()


@pytest.mark.parametrize(
    ("initialization", "scheme"), [("released", "ssql"), ("released", "lsq-w4a4"), ("timm", "ssql")]
)
def test_random_weights_are_uniform_as_in_the_released_code(initialization, scheme):
    layer = Pretraining(replace(PRETRAINING, initialization=initialization, scheme=scheme)).model.layer3[1].conv1
    assert (layer.weight.abs().max() <= layer.weight[0].numel() ** -0.5) == (initialization == "released")
    assert isinstance(layer, fastbin.QuantConv2d) == (scheme != "ssql")


def from_trained_weights(run, flags):
    results = []
    args = f"--model {run} --limit 128 --val-limit 60 --workers 0 {flags}".split()
    run_recipe(
        lambda config: results.append(pretrain(config)),
        ssql_cifar.DEFAULTS,
        PRETRAINING_DEMO,
        args,
        fit_defaults=for_trained_weights,
    )
    return results[0]


def test_trained_weights_get_settings_that_fit_the_data_and_keep_their_features(pretrained, tmp_path, monkeypatch):
    # Two of these 128 images would decide whether the change is kept. The next test covers going back.
    monkeypatch.setattr(KnnMonitor, "training_top1", lambda monitor: 50.0)
    result = from_trained_weights(pretrained.folder, f"--max-steps 4 --output {tmp_path}")
    config = json.loads((tmp_path / "config.json").read_text())
    assert [config[name] for name in ("batch_size", "epochs", "optimizer", "lr")] == [32, 30, "adam", 1e-3]
    before, after = fastbin.load(pretrained.folder), fastbin.load(tmp_path)
    assert after.bn1.running_mean.equal(before.bn1.running_mean)
    assert not after.conv1.weight.equal(before.conv1.weight)
    assert result.metrics["top1"] >= result.metrics["start_top1"] - 5


def test_a_run_that_spoils_trained_weights_says_so_and_goes_back(pretrained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ssql_cifar.SSQL, "after_step", lambda objective: objective.model.conv1.weight.zero_())
    result = from_trained_weights(pretrained.folder, f"--max-steps 1 --output {tmp_path}")
    assert result.metrics["kept_share"] < 1
    assert "the saved model keeps" in capsys.readouterr().out
    trained = torch.load(tmp_path / "checkpoint.pt")["objective"]["model.conv1.weight"]
    expected = fastbin.load(pretrained.folder).conv1.weight.lerp(trained, result.metrics["kept_share"])
    torch.testing.assert_close(fastbin.load(tmp_path).conv1.weight, expected)


def test_the_backbone_loads_into_plain_timm(pretrained):
    weights = pretrained.folder / "backbone.safetensors"
    plain = timm.create_model("resnet20_cifar", width=0.5, num_classes=0, checkpoint_path=weights).eval()
    model, images = fastbin.load(pretrained.folder).eval(), torch.randn(3, 3, 8, 8)
    with fastbin.full_precision(model):
        torch.testing.assert_close(plain(images), model(images))


@pytest.mark.parametrize("method", ["byol", "moco"])
def test_a_resumed_run_ends_as_an_unbroken_one(method, tmp_path):
    config = replace(PRETRAINING, method=method, epochs=2, limit=32, batch_size=16, val_limit=10, eval_every=1)
    pretrain(replace(config, output=tmp_path / "whole"))
    pretrain(replace(config, output=tmp_path / "broken", max_steps=1))
    pretrain(replace(config, output=tmp_path / "broken", resume=True))
    whole, broken = (fastbin.load(tmp_path / name).state_dict() for name in ("whole", "broken"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)


def test_a_flat_folder_of_photographs_needs_no_labels(tmp_path):
    write_images(tmp_path / "photos", 8, size=(100, 130))
    settings = {
        "data": str(tmp_path / "photos"),
        "image_size": 16,
        "batch_size": 4,
        "epochs": 1,
        "blur": True,
    }
    result = pretrain(replace(PRETRAINING, method="simclr", output=tmp_path / "run", **settings))
    assert (result.metrics["step"], "top1" in result.metrics) == (2, False)
    assert (result.folder / "backbone.safetensors").exists()


def test_subfolders_that_are_no_classes_cost_no_images_with_held_out_0(tmp_path):
    for year in ("2023", "2024"):
        write_images(tmp_path / "photos" / year, 10)
    settings = {"data": str(tmp_path / "photos"), "held_out": 0.0, "batch_size": 2, "output": tmp_path / "run"}
    task = Pretraining(replace(PRETRAINING, **settings))
    assert task.batches.samples == 20
    assert KnnMonitor(task, neighbours=5, images=100, is_ssql=True)() == {}


def test_an_unreadable_training_image_does_not_stop_the_monitor(tmp_path):
    for name in ("train/a", "train/bb", "val/a"):
        write_images(tmp_path / "data" / name, 60 if "train" in name else 3)
    (tmp_path / "data/train/a/0.png").write_bytes(b"not a picture")
    config = replace(PRETRAINING, data=str(tmp_path / "data"), output=tmp_path / "run", max_steps=1)
    assert pretrain(config).metrics["samples"] == 3


def test_the_linear_sweep_writes_its_table_plot_and_models(linear):
    sweep = linear.metrics["sweep"]
    assert tuple(sweep) == SWEEP
    assert linear.metrics["top1"] == sweep["float"]["top1"]
    assert len({scores["loss"] for scores in sweep.values()}) == len(SWEEP)
    assert f"{sweep['w2a4']['top1']:.2f} |\n" in (linear.folder / "sweep.md").read_text()
    assert Image.open(linear.folder / "sweep.png").width > 100
    assert not quantized_layers(fastbin.load(linear.folder))
    assert score_file(linear.folder) == pytest.approx(sweep["float"], rel=1e-4)


def test_one_file_is_the_classifier_at_every_width(linear, tmp_path):
    sweep, file = linear.metrics["sweep"], shutil.copy(linear.folder / ANY_WIDTH, tmp_path)
    for setting in ("float", "w4a4", "w3a3", "w2a8"):
        assert score_file(file, setting) == pytest.approx(sweep[setting], rel=1e-4)
    assert score_file(file) == pytest.approx(sweep["w8a8"], rel=1e-4)
    unswept, nearest = load_at_width(file, "w4a5"), load_at_width(file, "w4a4")
    assert unswept.layer2[0].conv2.input_quantizer.bits == 5
    assert any(unswept.fc.weight.equal(other.fc.weight) for other in (nearest, load_at_width(file, "w5a5")))


def test_the_float_head_scores_as_scikit_learns(pretrained, linear):
    backbone, data = fastbin.models.open_model(pretrained.folder, "float").eval(), open_dataset(val_limit=60)

    def features_and_labels(split):
        batches = eval_batches(split, Preprocessing.for_model(backbone), batch_size=len(split))
        return backbone(batches.prepare(next(batches.epoch(0)))["images"]).detach(), split.labels

    theirs = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))
    theirs.fit(*features_and_labels(data.train.limit(600)))
    assert linear.metrics["top1"] == pytest.approx(100 * theirs.score(*features_and_labels(data.val)), abs=10)
    assert linear.metrics["top1"] > 30


def test_linear_evaluation_leaves_the_backbone_as_it_was(pretrained, linear):
    after = fastbin.load(linear.folder).state_dict()
    for name, tensor in fastbin.models.open_model(pretrained.folder, "float").state_dict().items():
        assert torch.equal(after[name], tensor), name


@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 0.1), ("lars", 100.0)])
def test_a_setting_scores_the_same_alone_as_among_others(optimizer, lr, pretrained, tmp_path):
    augmented = {"cache_features": False, "standardize": False, "limit": 64, "optimizer": optimizer, "lr": lr}
    alone = linear_sweep(linear_config(pretrained.folder, tmp_path / "a", settings=("2w4a",), **augmented))
    among = linear_sweep(linear_config(pretrained.folder, tmp_path / "b", settings=("w8a8", "w2a4"), **augmented))
    assert alone.metrics["sweep"]["w2a4"] == pytest.approx(among.metrics["sweep"]["w2a4"], rel=1e-4)


@pytest.mark.parametrize(("scheme", "settings"), [("float", ["float", "w2a4"]), ("pact-w4a4", ["pact-w4a4"])])
def test_baselines_are_swept_or_kept_at_their_own_bits(scheme, settings, tmp_path):
    run = pretrain(replace(PRETRAINING, scheme=scheme, max_steps=2, output=tmp_path / "run")).folder
    result = linear_sweep(linear_config(run, tmp_path / "linear", settings=("float", "w2a4")))
    assert list(result.metrics["sweep"]) == settings
    assert score_file(result.folder)["loss"] == pytest.approx(result.metrics["loss"], rel=1e-4)


def test_a_share_of_the_labels_gets_no_head_that_saw_them_all(linear, tmp_path, capsys):
    settings = {"label_fraction": 0.1, "limit": None, "epochs": 0, "crop": 1.0, "settings": ("float",)}
    finetune_sweep(FinetuneConfig(**SMALL | settings, model=str(linear.folder), output=tmp_path))
    assert "143 training" in capsys.readouterr().out
    tuned, source = fastbin.load(tmp_path), fastbin.load(linear.folder)
    assert torch.equal(tuned.conv1.weight, source.conv1.weight)
    assert torch.cosine_similarity(tuned.fc.weight.flatten(), source.fc.weight.flatten(), dim=0) < 0.3


def test_fine_tuning_starts_from_the_linear_head_and_ends_in_a_sweep(linear, tmp_path):
    settings = {"epochs": 1, "crop": 1.0, "settings": ("float", "w4a4")}
    result = finetune_sweep(FinetuneConfig(**SMALL | settings, model=str(linear.folder), output=tmp_path))
    sweep = result.metrics["sweep"]
    assert sweep["float"]["top1"] > 30  # four steps would not get there without the linear run's head
    assert not torch.equal(fastbin.load(tmp_path).conv1.weight, fastbin.load(linear.folder).conv1.weight)
    assert score_file(tmp_path) == pytest.approx(sweep["float"], rel=1e-4)
    assert score_file(tmp_path, "w4a4") == pytest.approx(sweep["w4a4"], rel=1e-4)


def test_lsq_starts_from_the_linear_run(linear, tmp_path):
    config = replace(ssql_lsq.DEFAULTS, model=str(linear.folder), scheme="lsq-w8a8", epochs=0, **SMALL)
    result = qat.main(replace(config, output=tmp_path))
    assert result.metrics["top1"] >= linear.metrics["top1"] - 10


def test_transfer_gathers_both_protocols_of_each_data_set(pretrained, tmp_path):
    for name in ("train/a", "train/bb", "val/a", "val/bb"):
        write_images(tmp_path / "my set" / name, 4)
    settings = LINEAR_DEMO | SMALL | {"model": str(pretrained.folder), "epochs": 1, "limit": 32}
    config = TransferConfig(
        **settings,
        data=f"digits,{tmp_path / 'my set'}",
        finetune_epochs=1,
        settings=("float",),
        output=tmp_path,
    )
    rows = transfer(config)
    assert list(rows) == ["digits, linear", "digits, fine-tuned", "my-set, linear", "my-set, fine-tuned"]
    assert rows["my-set, fine-tuned"]["float"]["samples"] == 8
    assert (tmp_path / "sweep.md").read_text().count("\n") == 6
    shutil.rmtree(tmp_path / "my-set/finetune")
    assert transfer(replace(config, resume=True)) == rows


def test_transfer_checks_every_data_set_before_it_trains(tmp_path):
    with pytest.raises(FastbinError, match="nowhere"):
        transfer(TransferConfig(data=f"digits,{tmp_path / 'nowhere'}", output=tmp_path / "run"))
    assert not (tmp_path / "run").exists()
    assert tuple(TransferConfig(data="paper").sources()) == PAPER_SETS
    with pytest.raises(FastbinError, match="share the output folder"):
        TransferConfig(data="a/photos,b/photos").sources()


def test_too_large_a_feature_cache_is_refused_before_any_work(pretrained, tmp_path, monkeypatch):
    monkeypatch.setattr(linear_module, "CACHE_BYTES", 1000)
    with pytest.raises(FastbinError, match="--cache-features"):
        linear_sweep(linear_config(pretrained.folder, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("settings", [(), ("w4a32",), ("lsq-w4a4",), ("irnet",), ("w9a4",)])
def test_settings_that_cannot_be_swept_are_refused(settings):
    with pytest.raises(FastbinError):
        LinearConfig(settings=settings)


def test_settings_take_the_papers_spelling():
    assert setting_names(["FLOAT", "2w4a", "W2A4", "w32a32"]) == ("float", "w2a4")


def test_a_label_stays_text_in_the_table():
    assert sweep_table({"a|b *c*": {"float": {"top1": 1.0}}}).endswith("| a\\|b \\*c\\* | 1.00 |\n")


@pytest.mark.parametrize(
    "changes",
    [{"scheme": "float", "ssql": Synergy(auxiliary_loss=False)}, {"method": "moco", "queue_size": 8}],
)
def test_contradictory_pretraining_flags_are_refused(changes):
    with pytest.raises(FastbinError):
        replace(PRETRAINING, **changes)


@pytest.mark.parametrize(
    ("recipe", "flags", "expected"),
    [
        (ssql_cifar, "", {"batch_size": 512, "lr": 0.05, "weight_decay": 5e-4, "blur": False}),
        (ssql_cifar, "--method moco --lr 0.1", {"batch_size": 256, "lr": 0.1, "weight_decay": 1e-4}),
        (ssql_cifar, "--ssql.weight-bits 4 8", {"ssql": Synergy(weight_bits=(4, 8))}),
        (ssql_imagenet, "", {"predictor_width": 512, "sync_batchnorm": True, "blur": True}),
        (ssql_imagenet, "--method moco --model resnet18", {"sync_batchnorm": False}),
        (ssql_linear_imagenet, "--batch-size 4096", {"lr": 1.6, "optimizer": "lars"}),
    ],
)
def test_defaults_follow_the_method_and_yield_to_flags(recipe, flags, expected):
    seen = []
    run_recipe(seen.append, recipe.DEFAULTS, args=flags.split(), defaults_for=recipe.paper_defaults)
    assert {name: getattr(seen[0], name) for name in expected} == expected
