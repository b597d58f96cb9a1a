import json

import numpy as np
import pytest
import torch
import tyro
from PIL import Image

import fastbin
from fastbin.cli.plot import PLOTS
from fastbin.data.detection.annotations import Detections, encode_mask
from fastbin.errors import FastbinError
from fastbin.figures import canvas
from fastbin.figures.predictions import draw_detections
from fastbin.figures.representations import similarity_panels, tsne_panels
from fastbin.tasks.dense.deeplab import DepthEstimator, Segmenter
from fastbin.tasks.detection.detector import Detector
from fastbin.tasks.downstream.files import open_downstream


@pytest.fixture
def plot(tmp_path, monkeypatch):
    """Runs a command line and gives the figure that it saved."""
    saved, save = [], canvas.save_figure
    monkeypatch.setattr(canvas, "save_figure", lambda figure, path: (saved.append(figure), save(figure, path)))

    def run(*args):
        output = tmp_path / "pictures" / "figure.png"
        tyro.extras.subcommand_cli_from_dict(PLOTS, args=[*map(str, args), "--output", str(output)])
        with Image.open(output) as picture:
            assert np.asarray(picture).std() > 0
        return saved[-1]

    return run


def classifier(folder, scheme):
    metadata = {
        "classes": list("0123456789"),
        "preprocessing": {"size": 32, "mean": [0.5] * 3, "std": [0.5] * 3},
    }
    fastbin.save(fastbin.create_model("test_resnet", scheme, num_classes=10), folder / "model.safetensors", metadata)
    return folder


def write_run(folder, scheme="float", result=None, log="", model="resnet18"):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"model": str(model), "scheme": scheme}))
    (folder / "result.json").write_text(json.dumps(result or {}))
    (folder / "metrics.jsonl").write_text(log)
    return folder


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_tsne_has_a_panel_for_each_bit_setting(plot, tmp_path):
    figure = plot("tsne", classifier(tmp_path, "float"), "--bits", "float", "2w4a", "--images", 20)
    assert [panel.get_title() for panel in figure.axes] == ["float", "w2a4"]
    in_float, quantized = (panel.collections[0].get_offsets() for panel in figure.axes)
    assert len(in_float) == 20
    assert not np.allclose(in_float, quantized)


def test_tsne_says_when_features_have_collapsed():
    figure = tsne_panels({"w1a1": torch.ones(6, 4)}, torch.arange(6) % 2, ["a", "b"])
    assert "same features" in figure.axes[0].texts[0].get_text()


def test_similarity_is_sorted_by_class():
    signs = torch.tensor([[1, 1, 1, 1], [-1, -1, 1, 1], [1, 1, 1, -1], [-1, -1, 1, 1]])
    panel = similarity_panels({"net": signs}, torch.tensor([1, 0, 1, 0]), ["a", "b"]).axes[0]
    expected = [[1, 1, 0, -0.5], [1, 1, 0, -0.5], [0, 0, 1, 0.5], [-0.5, -0.5, 0.5, 1]]
    assert panel.images[0].get_array().tolist() == expected
    assert "within classes 0.750, between -0.250" in panel.get_title()


def test_similarity_compares_the_signs_of_binary_nets(plot, tmp_path):
    runs = [classifier(tmp_path / scheme, scheme) for scheme in ("irnet", "bbg")]
    for panel in plot("similarity", *runs, "--images", 20, "--layer", "layer1.0.conv1").axes[:2]:
        cosines = panel.images[0].get_array()
        assert cosines.shape == (20, 20)
        assert np.allclose(cosines.diagonal(), 1, atol=1e-4)
    with pytest.raises(FastbinError, match="no binary activations"):
        plot("similarity", classifier(tmp_path, "float"))
    with pytest.raises(FastbinError, match="no other bit widths"):
        plot("tsne", runs[0], "--bits", "w4a4")


def test_weights_shows_the_two_values_of_a_binary_layer(plot, tmp_path):
    stem, binary = plot("weights", classifier(tmp_path, "bnn"), "--layers", "conv1.0", "layer1.0.conv1").axes
    assert (len(stem.patches), len(binary.patches)) == (1, 2)
    assert np.count_nonzero(binary.patches[1].get_data().values) == 2
    with pytest.raises(FastbinError, match=r"Nearest: layer1\.0\.conv"):
        plot("weights", tmp_path, "--layers", "layer1.0.conv")


def test_bits_joins_sweeps_and_single_runs(plot, tmp_path):
    sweep = {"w2a4": {"top1": 40}, "float": {"top1": 90}, "w4a4": {"top1": 80}}
    runs = [
        write_run(tmp_path / "swept", result={"top1": 90, "sweep": sweep}),
        write_run(tmp_path / "binary", "irnet", {"top1": 70}, model=tmp_path / "four"),
        write_run(tmp_path / "four", "4w4a", {"top1": 88}),
    ]
    figure = plot("bits", *runs)
    assert texts(figure.axes[0].get_xticklabels()) == ["float", "w4a4", "w2a4", "irnet"]
    lines = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert lines == [[[0, 90], [1, 80], [2, 40]], [[1, 88], [3, 70]]]
    assert texts(figure.legends[0].texts) == ["swept", "resnet18"]
    assert [line.get_linestyle() for line in figure.axes[0].lines] == ["-", ":"]
    with pytest.raises(FastbinError, match="pretraining run"):
        plot("bits", write_run(tmp_path / "pretrained", "ssql", {"top1": 50}))


def test_curves_take_unfinished_runs_and_any_names(plot, tmp_path):
    rows = [{"split": "train", "epoch": 1, "loss": 2.0}, {"split": "val", "epoch": 1, "miou": 30}]
    log = "".join(json.dumps(row) + "\n" for row in rows)
    runs = [write_run(tmp_path / r"_a $\b$", log=log), write_run(tmp_path / "c", log=log + '{"split": "tr')]
    figure = plot("curves", *runs)
    assert [panel.get_title() for panel in figure.axes] == ["train loss", "val miou"]
    assert [line.get_xydata().tolist() for line in figure.axes[1].lines] == [[[1, 30]]] * 2
    assert texts(figure.legends[0].texts) == [r"_a \$\b\$", "c"]
    with pytest.raises(FastbinError, match=r"metrics\.jsonl"):
        plot("curves", tmp_path / "absent")


@pytest.mark.parametrize("kind", [Detector, Segmenter, DepthEstimator, None])
def test_predictions_of_every_kind_of_run(plot, tmp_path, kind):
    if kind is None:
        classifier(tmp_path, "float")
    else:
        spec = {"classes": () if kind is DepthEstimator else ("a", "b"), "image_size": 32, "head_width": 8}
        open_downstream(kind, "test_resnet", None, spec)[0].save(tmp_path / "model.safetensors")
    (tmp_path / "photos").mkdir()
    for number in range(4):
        Image.effect_noise((50, 30 + number), 60).save(tmp_path / "photos" / f"{number}.png")
    figure = plot("predictions", tmp_path, tmp_path / "photos", "--count", 2)
    assert [panel.get_title() for panel in figure.axes[:2]] == ["0.png", "2.png"]
    assert figure.axes[1].images[-1].get_array().shape[:2] == (32, 50)


def test_only_sure_detections_are_drawn_with_their_masks():
    masks = [encode_mask(np.eye(8)), encode_mask(np.ones((8, 8)))]
    found = Detections(np.array([[1, 2, 5, 8], [0, 0, 8, 8]]), np.array([2, 1]), np.array([0.9, 0.2]), masks)
    panel = draw_detections({"x": torch.zeros(3, 8, 8).byte()}, [found], ["cat", "dog"], 0.5).axes[0]
    assert [box.get_bbox().extents.tolist() for box in panel.patches] == [[1, 2, 5, 8]]
    assert texts(panel.texts) == ["dog 0.90"]
    assert np.array_equal(panel.images[-1].get_array()[..., 3] > 0, np.eye(8))


def test_a_file_that_is_no_picture_is_not_overwritten(tmp_path):
    run = write_run(tmp_path / "run", result={"top1": 1})
    with pytest.raises(FastbinError, match="picture format"):
        PLOTS["bits"]((run,), output=run / "result.json")
    assert json.loads((run / "result.json").read_text()) == {"top1": 1}
