import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import fastbin
from fastbin.data import Preprocessing, eval_batches, open_dataset
from fastbin.layers import quantized_layers
from fastbin.recipes import bbg_cifar, bbg_imagenet, qat
from fastbin.training import run_recipe
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.classification import Classification
from fastbin.training.sources import open_classifier
from tests.training.children import PATIENCE, wait_until
from tests.training.toy import assert_same_run, rows, saved, saved_step

SMALL = {"model": "resnet20_cifar", "width": 0.5, "batch_size": 64, "optimizer": "adam", "lr": 1e-2}
QAT = qat.QatConfig(**SMALL, epochs=1, max_steps=2, val_limit=50)
BBG = replace(bbg_cifar.DEFAULTS, **SMALL)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A float run on the digits."""
    folder = tmp_path_factory.mktemp("float")
    return qat.main(qat.QatConfig(**SMALL, scheme="float", epochs=4, mixup=0.1, ema=0.9, output=folder))


def score(folder):
    model = fastbin.load(folder).to(memory_format=torch.channels_last)
    batches = eval_batches(open_dataset().val, Preprocessing.for_model(model), batch_size=64)
    return evaluate_classifier(model, batches)


def write_classes(folder, names, side):
    pixels = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 2)):
        for name in names:
            (folder / split / name).mkdir(parents=True)
            for number in range(count):
                image = pixels.integers(256, size=(side, side, 3), dtype=np.uint8)
                Image.fromarray(image).save(folder / split / name / f"{number}.jpg")
    return str(folder)


def test_the_saved_model_is_the_average_that_was_scored(trained):
    assert trained.metrics["top1"] > 90
    assert score(trained.folder).items() <= trained.metrics.items()
    model, state = fastbin.load(trained.folder), saved(trained.folder)["objective"]
    assert model.metadata["classes"] == list("0123456789")
    assert torch.equal(model.fc.weight, state["average.model.fc.weight"])
    assert not torch.equal(model.fc.weight, state["model.fc.weight"])


def test_ptq_calibrates_and_changes_no_weight(trained, tmp_path):
    config = qat.QatConfig(model=str(trained.folder), scheme="w8a8", ptq=True, output=tmp_path)
    result = qat.main(replace(config, overrides=("layer1.*=w6a7", "layer3.2.conv2=float")))
    assert result.metrics["step"] == 0
    assert result.metrics["top1"] == pytest.approx(trained.metrics["top1"], abs=1)
    model, original = fastbin.load(tmp_path), fastbin.load(trained.folder).state_dict()
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in original.items())
    layers = quantized_layers(model)
    assert all(layer.input_quantizer.range.is_calibrated for layer in layers.values())
    assert [layers[name].input_quantizer.bits for name in ("layer1.0.conv1", "layer2.0.conv1")] == [7, 8]
    assert "layer3.2.conv2" not in layers
    again = replace(qat.defaults_for(qat.QatConfig(model=str(tmp_path))), model=str(tmp_path))
    assert qat.chosen_scheme(again).name == "w8a8"
    assert qat.chosen_scheme(again).overrides == {"layer1.*": "w6a7", "layer3.2.conv2": "float"}
    assert qat.defaults_for(config).scheme == "w4a4"


def test_distillation_from_a_run_with_diagnostics_in_the_log(trained, tmp_path):
    qat.main(replace(QAT, scheme="irnet", teacher=str(trained.folder), label_weight=0, output=tmp_path))
    [row] = rows(tmp_path, "train")
    assert row["loss"] == pytest.approx(row["distillation"])
    assert 0 < row["flip_rate"] < 0.5
    assert 0.3 < row["sign_balance"] < 0.7
    assert 0 < row["clipped_share"] < 1


def test_reactnets_second_step_starts_from_the_first(tmp_path):
    first = qat.main(replace(QAT, scheme="reactnet", real_weights=True, output=tmp_path / "1")).folder
    second = replace(QAT, scheme="reactnet", model=str(first), width=None, max_steps=0, output=tmp_path / "2")
    real, binary = fastbin.load(first), fastbin.load(qat.main(second).folder)
    assert {layer.weight_quantizer for layer in quantized_layers(real).values()} == {None}
    assert {layer.weight_quantizer.spec.bits for layer in quantized_layers(binary).values()} == {1}
    torch.testing.assert_close(dict(binary.named_parameters()), dict(real.named_parameters()), rtol=0, atol=0)


@pytest.mark.parametrize(("scheme", "backend"), [("w4a4", "torch"), ("w4a32", "auto")])
def test_gradient_checkpointing_changes_no_weight(scheme, backend, tmp_path):
    """A checkpointed stem is not fused, and a kernel's other last bit would flip activation codes."""
    config = replace(QAT, optimizer="sgd", lr=1.0, max_steps=1, precision="fp32")  # the update is the gradient
    config = replace(config, scheme=scheme, backend=backend)
    runs = [qat.main(replace(config, grad_checkpointing=on, output=tmp_path / str(on))) for on in (0, 1)]
    torch.testing.assert_close(*(dict(fastbin.load(run.folder).named_parameters()) for run in runs))


def test_pacts_penalty_is_part_of_the_loss(tmp_path):
    qat.main(replace(QAT, scheme="pact-w4a4", optimizer="sgd", max_steps=1, lr=1.0, output=tmp_path))
    clip = fastbin.load(tmp_path).layer1[0].conv1.input_quantizer.clip
    assert clip.item() == pytest.approx(10 - 1e-4 * 2 * 10)  # no weight decay, and no input reaches 10


def test_a_transformer_is_built_for_the_image_size(tmp_path):
    qat.main(replace(QAT, model="test_vit", width=None, image_size=32, max_steps=1, output=tmp_path))
    assert fastbin.load(tmp_path)(torch.zeros(1, 3, 32, 32)).shape == (1, 10)


def test_some_of_a_models_classes_keep_their_rows(trained):
    model, knows_classes = open_classifier(str(trained.folder), ["7", "2"], num_classes=2)
    assert knows_classes
    assert torch.equal(model.fc.weight, fastbin.load(trained.folder).fc.weight[[7, 2]])
    assert not open_classifier(str(trained.folder), list("abcdefghij"), num_classes=10)[1]


@pytest.mark.hub
def test_a_pretrained_teacher_serves_a_part_of_imagenet(tmp_path):
    data = write_classes(tmp_path, ["n01443537", "n01484850"], side=32)
    teacher = Classification(replace(QAT, data=data, teacher="resnet18")).teacher.model
    assert torch.equal(teacher.fc.weight, timm.create_model("resnet18", pretrained=True).fc.weight[1:3])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model resnet81", "Unknown model 'resnet81'.*resnet18"),
        ("--scheme irnt", "Unknown scheme 'irnt'. Nearest: irnet"),
        ("--scheme w9a4", "Nearest: w8a4"),
        ("--data no/such/folder", "no/such/folder"),
        ("--model no/such/run", "no model at no/such/run"),
        ("--overrides w8a8", "PATTERN=SCHEME"),
        ("--overrides lyer1.*=w8a8", "lyer1"),
        ("--ptq", "would only guess"),
        ("--teacher vgg_small", "Cannot get the weights of vgg_small"),
        ("--model vgg_small --width 0.1 --image-size 4", "does not run at 4 px"),
    ],
)
def test_a_mistake_ends_in_one_line_before_any_file_is_made(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as ended:
        run_recipe(qat.main, QAT, args=flags.split())
    assert re.fullmatch(f"error: .*{message}.*", ended.value.code)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["float", "irnet"])
def test_one_image_a_process_on_maps_of_one_pixel_is_explained(scheme, tmp_path):
    flags = f"--model test_resnet --width None --scheme {scheme} --image-size 32 --batch-size 1 --output {tmp_path}"
    with pytest.raises(SystemExit, match=r"^error: .*BatchNorm.*raise --batch-size"):
        run_recipe(qat.main, QAT, args=flags.split())


def test_a_teacher_of_other_classes_is_refused_unless_only_its_features_count(trained, tmp_path):
    data = write_classes(tmp_path, list("abcdefghij"), side=8)
    with pytest.raises(fastbin.FastbinError, match="was not trained on the 10 classes"):
        Classification(replace(QAT, data=data, teacher=str(trained.folder)))
    assert Classification(replace(QAT, data=data, teacher=str(trained.folder), distill_weight=0)).teacher


def test_unreadable_images_are_counted_and_flips_can_be_turned_off(tmp_path):
    data = write_classes(tmp_path / "data", [f"class {number}" for number in range(13)], side=8)
    (tmp_path / "data" / "train" / "class 0" / "0.jpg").write_bytes(b"not an image")
    task = Classification(replace(QAT, data=data, flip=False, max_steps=1, output=tmp_path / "run"))
    assert not task.batches.prepare.augmentation.flip
    assert task.train().metrics["skipped_images"] == 1


def test_a_run_is_not_resumed_on_renamed_classes(tmp_path):
    config = replace(QAT, data=write_classes(tmp_path / "data", "ab", side=8), output=tmp_path / "run", resume=True)
    qat.main(config)
    qat.main(config)
    for split in ("train", "val"):
        (tmp_path / "data" / split / "a").rename(tmp_path / "data" / split / "c")
    with pytest.raises(fastbin.FastbinError, match="has changed its classes"):
        qat.main(config)


def test_bbg_learns_the_digits(tmp_path):
    result = bbg_imagenet.main(replace(BBG, epochs=5, width=1.0, eval_every=5, output=tmp_path))
    assert result.metrics["top1"] > 80
    assert score(tmp_path).items() <= result.metrics.items()


def test_bbgs_switches_each_change_the_network():
    def built(**switches):
        torch.manual_seed(0)
        return fastbin.create_model("resnet20_cifar", replace(BBG, **switches).switched_scheme())

    def gates(model):
        return sum("gate" in name for name, _ in model.named_parameters())

    images = torch.randn(4, 3, 8, 8)
    gated, plain, none, unbalanced = built(), built(gate="plain"), built(gate="none"), built(balance=False)
    assert (gates(gated), gates(plain), gates(none)) == (18, 0, 0)
    torch.testing.assert_close(gated(images), plain(images))  # gates start at 1
    assert not torch.allclose(plain(images), none(images))
    assert not torch.allclose(gated(images), unbalanced(images))


@pytest.mark.parametrize(
    ("script", "stop"),
    [
        ([str(Path(qat.__file__).resolve())], lambda launcher: launcher.terminate()),
        (["-m", "fastbin.recipes.qat"], lambda launcher: os.killpg(launcher.pid, signal.SIGINT)),
    ],
    ids=["SIGTERM", "Ctrl-C"],
)
def test_a_signal_to_accelerate_launch_checkpoints_although_it_kills_the_workers(script, stop, tmp_path):
    data, run = write_classes(tmp_path / "photos", "ab", side=100), tmp_path / "run"
    flags = f"--model test_resnet --image-size 32 --batch-size 2 --epochs 1000 --log-every 1 --data {data}"
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", "--num_processes", "1", *script]
    launcher = subprocess.Popen(
        [*launch, *flags.split(), "--workers", "1", "--output", run],
        start_new_session=True,
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        text=True,
    )
    try:
        log = run / "metrics.jsonl"
        wait_until(lambda: launcher.poll() is not None or (log.exists() and log.stat().st_size))
        stop(launcher)
        output, _ = launcher.communicate(timeout=PATIENCE)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(launcher.pid, signal.SIGKILL)
    step = saved_step(run)
    assert f"Stopped at step {step}." in output
    for folder in (run, tmp_path / "unbroken"):
        more = ["--workers", "0", "--resume", "--max-steps", str(step + 2), "--output", str(folder)]
        run_recipe(qat.main, qat.QatConfig(), args=[*flags.split(), *more])
    assert_same_run(run, tmp_path / "unbroken")
