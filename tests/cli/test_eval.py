"""What `fastbin eval` scores and reports."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import fastbin
from fastbin.cli.__main__ import main
from fastbin.cli.scores import class_table, headline
from fastbin.data import Preprocessing
from fastbin.figures import canvas
from fastbin.training.classification import Classification, ClassificationConfig
from fastbin.training.confusion import Confusion
from tests.data.image_sets import encoded, write

LATIN = os.fsdecode(b"caf\xe9 $1$")
TINY = {"model": "resnet20_cifar", "width": 0.25, "batch_size": 4, "workers": 0, "max_steps": 1}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A run on 12-bit scans."""
    root, random = tmp_path_factory.mktemp("eval"), np.random.default_rng(0)
    files = {
        f"{split}/{name}/{number}.png": encoded(Image.fromarray(random.integers(top, size=(8, 8), dtype=np.uint16)))
        for split, count in (("train", 6), ("val", 3))
        for name, top in (("bright", 4096), (LATIN, 1024))
        for number in range(count)
    }
    task = Classification(ClassificationConfig(**TINY, data=str(write(root / "scans", files)), output=root / "run"))
    task.result = task.train().metrics
    return task


@pytest.fixture
def evaluate(task, capsys):
    def evaluate(*flags, folder=""):
        capsys.readouterr()
        main(["eval", str(task.config.output), "--data", f"{task.config.data}/{folder}", *map(str, flags)])
        return capsys.readouterr().out

    return evaluate


def test_each_class_and_the_matrix_agree_with_the_models_answers(task, evaluate):
    model, val = fastbin.load(task.config.output), task.dataset.val
    read = Preprocessing.for_model(model).read
    counts = np.zeros((2, 2), int)
    for index, label in enumerate(val.labels):
        counts[label, model(read(val.name(index))[None]).argmax()] += 1
    result = json.loads(evaluate("--json"))
    assert (result["classes"], result["confusion"]) == (["bright", LATIN], counts.tolist())
    assert result["per_class"][1] == {"class": LATIN, "top1": 100 * counts[1, 1] / 3, "samples": 3}
    assert result["loss"] == pytest.approx(task.result["loss"], rel=1e-4)


def test_the_scale_of_the_training_data_is_saved_and_used_for_darker_images(task, evaluate):
    assert Preprocessing.for_model(fastbin.load(task.config.output)).bit_depth == 12
    losses = [
        json.loads(evaluate("--json", "--split", "all", folder=f"val/{name}"))["loss"] for name in ("bright", LATIN)
    ]
    assert np.mean(losses) == pytest.approx(task.result["loss"], rel=1e-4)
    assert Classification(replace(task.config, resume=True)).preprocessing == task.preprocessing


def test_training_images_are_scored_only_on_request_and_labelled(evaluate):
    with pytest.raises(SystemExit, match="trained on every image"):
        evaluate(folder="train")
    for folder in ("", "train"):
        assert "12 training images (not a validation score)" in evaluate("--split", "train", folder=folder)
    assert json.loads(evaluate("--split", "all", "--json"))["split"] == "all"
    assert "on 6 validation images" in evaluate(folder="val")


def test_the_figure_and_the_table_show_any_name(evaluate, tmp_path, monkeypatch):
    drawn, save = [], canvas.save_figure
    monkeypatch.setattr(canvas, "save_figure", lambda figure, path: drawn.append(figure) or save(figure, path))
    text = evaluate("--confusion", tmp_path / "matrix.png")
    assert r"caf\xe9 $1$" in text
    assert "top-5" not in text
    assert sum(int(cell.get_text()) for cell in drawn[0].axes[0].texts) == 6
    assert Image.open(tmp_path / "matrix.png").width > 100


def test_many_classes_list_the_worst_and_their_mistakes():
    confusion, logits = Confusion([f"c{n}" for n in range(30)]), torch.eye(30)
    logits[7, 3], logits[9, 0] = 2, torch.nan
    confusion.add(logits, torch.arange(30))
    lines = class_table(confusion).splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [["c7", "0.00%"], ["c9", "0.00%"], ["c0", "100.00%"]]
    assert [line for line in lines if "taken for" in line] == ["1 x c7 taken for c3"]
    assert "top-5 60.00%" in headline({"top1": 50, "top5": 60, "samples": 4}, 6, "val")
