"""The recipes, from their command lines."""

import json
import runpy
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images

import fastbin

QUICK = "--model test_resnet --image-size 32 --limit 16 --val-limit 8 --batch-size 8 --epochs 1 --log-every 1"
TINY = "--model vgg_small --width 0.0625 --image-size 16 --batch-size 4 --val-limit 2 --log-every 1"


def run(recipe, flags, folder):
    """Returns the run's result."""
    with patch.object(sys, "argv", [recipe, *flags.split(), "--output", str(folder)]):
        runpy.run_path(find_spec(f"fastbin.recipes.{recipe}").origin, run_name="__main__")
    return json.loads((folder / "result.json").read_text())


def logged(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if row["split"] == "train" and name in row]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Class folders of JPEG crops, of many sizes, from scikit-learn's two photographs."""
    root = tmp_path_factory.mktemp("photos")
    for name, photo in zip(("temple", "flower"), load_sample_images().images, strict=True):
        for index, split in enumerate(["train"] * 4 + ["val"] * 2):
            (root / split / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(photo[30 * index :, 60 * index :]).save(root / split / name / f"{index}.jpg")
    return root


def test_no_arguments_learn_the_digits(tmp_path):
    assert run("cmim_imagenet", "", tmp_path)["top1"] >= 90
    contrastive = logged(tmp_path, "cmim")
    assert contrastive[-1] < contrastive[1]


def test_jpeg_folders_at_224_px_on_resnet34(photos, tmp_path):
    result = run("cmim_imagenet", f"--data {photos} --model resnet34 --batch-size 4 --max-steps 2", tmp_path)
    assert (result["step"], result["samples"]) == (2, 4)
    assert logged(tmp_path, "cmim")[0] > 0
    model = fastbin.load(tmp_path)
    assert (model.metadata["preprocessing"]["size"], model.metadata["classes"]) == (224, ["flower", "temple"])


def test_the_kernels_take_the_same_steps(photos, tmp_path):
    flags = f"--data {photos} {TINY} --epochs 2 --max-steps 2 --lr 0.01 --precision fp32"
    folders = [tmp_path / backend for backend in ("torch", "triton")]
    for folder in folders:
        run(
            "cmim_cifar",
            f"{flags} --cmim-warmup 0 --cmim-negatives 6 --workers 0 --backend {folder.name}",
            folder,
        )
    for name in ("loss", "cmim", "grad_norm"):
        assert logged(folders[1], name) == pytest.approx(logged(folders[0], name), rel=1e-3)
    weights = [load_file(folder / "model.safetensors") for folder in folders]
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def test_weight_zero_is_plain_training(tmp_path):
    """The warm-up starts at 0, and CMIM leaves the seed's weights and batches alone: first steps agree."""
    run("cmim_cifar", f"{QUICK} --cmim-weight 0", tmp_path / "plain")
    run("cmim_cifar", QUICK, tmp_path / "cmim")
    assert not logged(tmp_path / "plain", "cmim")
    assert logged(tmp_path / "plain", "loss")[0] == logged(tmp_path / "cmim", "loss")[0]


@pytest.mark.parametrize(("recipe", "weight"), [("cmim_imagenet", 0.8), ("cmim_cifar", 1.6)])
def test_the_papers_settings_are_one_flag_and_yield_to_others(recipe, weight, tmp_path):
    run(recipe, f"{QUICK} --preset paper --cmim-leave-out class", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    settings = [config[f"cmim_{name}"] for name in ("weight", "warmup", "taps", "leave_out")]
    assert settings == [weight, 0, ["*"], "class"]
    loss, cross_entropy, contrastive = (logged(tmp_path, name)[0] for name in ("loss", "cross_entropy", "cmim"))
    assert loss == pytest.approx(cross_entropy + weight * contrastive)


def test_a_saved_run_teaches_in_every_form(tmp_path, capsys):
    run("cmim_cifar", f"{QUICK} --scheme float --cmim-weight 0", tmp_path / "float")
    for flags, form, weight, distils in (
        ("", "teacher", 3.2, True),
        ("--preset released", "teacher", 3.2, False),
        ("--preset paper", "pooled", 1.6, True),
        ("--cmim-form literal", "literal", 0.1, True),
    ):
        folder = tmp_path / f"{form}-{distils}"
        run("cmim_cifar", f"{QUICK} --teacher {tmp_path / 'float'} {flags}", folder)
        assert f"CMIM, {form} form, weight {weight}," in capsys.readouterr().out
        assert bool(logged(folder, "distillation")) == distils


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model resnet81", "resnet18"),
        ("--scheme irnt", "irnet"),
        ("--scheme w9a4", "w8a4"),
        ("--data missing/folder", "missing/folder"),
        ("--scheme w4a4", "--cmim-weight 0"),
        ("--preset released", "needs a --teacher"),
        ("--cmim-taps layer2.0.conv", "layer2.0.conv"),
    ],
)
def test_mistakes_end_in_one_line_before_any_training(flags, message, tmp_path):
    with pytest.raises(SystemExit, match=message) as stop:
        run("cmim_imagenet", f"{QUICK} {flags}", tmp_path / "run")
    assert "\n" not in stop.value.code
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["--cmim-weight -1", "--cmim-tau nan", "--cmim-features 1024"])
def test_numbers_out_of_range_are_refused(flags, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        run("cmim_imagenet", flags, tmp_path)
    assert f"{flags.split()[0]} must be" in f"{stop.value} {capsys.readouterr().err}"


def test_a_plugin_brings_its_own_scheme(tmp_path):
    plugin = tmp_path / "own_scheme.py"
    plugin.write_text(
        "import dataclasses, fastbin\n"
        "fastbin.register_scheme(dataclasses.replace(fastbin.get_scheme('bnn'), name='from-a-plugin'))\n"
    )
    with patch.dict("fastbin.schemes.names.SCHEMES"):
        run("cmim_cifar", f"{QUICK} --scheme from-a-plugin --plugin {plugin}", tmp_path / "run")
    assert logged(tmp_path / "run", "cmim")[0] > 0


def test_best_cifar_resumes_through_both_stages(tmp_path):
    flags = f"{QUICK} --epochs 2 --teacher-share 0.5 --label-weight 0"
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert run("best_cifar", flags, whole)["finished"]
    assert len(logged(whole, "distillation")) == 4
    with pytest.raises(FileNotFoundError):  # no student learns from an unfinished teacher
        run("best_cifar", f"{flags} --max-steps 1", parts)
    assert run("best_cifar", f"{flags} --resume --max-steps 3", parts)["step"] == 3
    run("best_cifar", f"{flags} --resume", parts)
    weights = [load_file(folder / "model.safetensors") for folder in (whole, parts)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
