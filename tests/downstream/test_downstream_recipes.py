import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import fastbin
from fastbin.errors import FastbinError
from fastbin.models.files.model_file import read_model_file
from fastbin.recipes import depth, detect, segment
from fastbin.tasks.downstream.files import load_downstream
from fastbin.training.optimizers import lr_factor
from tests.downstream.layouts import (
    coco_crowd,
    coco_object,
    voc_object,
    write_coco,
    write_dense,
    write_nyu,
    write_voc,
)
from tests.training.children import on_ranks

SMALL = {"model": "test_resnet", "head_width": 16, "batch_size": 4, "workers": 0, "eval_every": 1000}


def tensors(run):
    file = read_model_file(run)
    return file.state | file.extra


@pytest.fixture(scope="module")
def mask_run(tmp_path_factory):
    """Bright rectangles on dark noise, with a crowd, an empty image and a box with no area."""
    root = tmp_path_factory.mktemp("masks")
    scenes = [[coco_object(18, 4 + 3 * step, 20 - 2 * step, 24, 20)] for step in range(10)]
    odd = [[], [coco_crowd(3, 4), coco_object(18, 9, 9, 0, 0)]]
    write_coco(root / "coco", {"train2017": scenes[:3] + scenes[4:] + odd, "val2017": [scenes[3], *odd]})
    shape = {"detector": "mask-rcnn", "image_size": 64, "regions": 32, "region_size": 4}
    config = detect.DetectConfig(**SMALL, **shape, data=str(root / "coco"), output=root / "run", epochs=30, lr=4e-3)
    return config, detect.main(config)


def test_mask_rcnn_learns_boxes_and_masks(mask_run):
    _, result = mask_run
    scores = json.loads((result.folder / "result.json").read_text())
    assert min(scores["ap50"], scores["mask_ap50"]) > 90
    assert {"ap75", "ap", "mask_ap75", "mask_ap"} <= scores.keys()
    assert (scores["samples"], scores["skipped_boxes"]) == (3, 2)


def test_a_saved_detector_goes_through_the_bit_sweep_and_stays_float(mask_run, tmp_path):
    config, trained = mask_run
    again = detect.DetectConfig(model=str(trained.folder), data=config.data, output=tmp_path, epochs=0, workers=0)
    result = detect.main(replace(again, sweep=("8w8a", "w1a1")))
    sweep = result.metrics["sweep"]
    assert list(sweep) == ["float", "w8a8", "w1a1"]
    assert sweep["float"]["ap"] == result.metrics["ap"] == trained.metrics["ap"]
    assert sweep["w8a8"]["ap50"] > 90 > sweep["w1a1"]["ap"]
    assert (tmp_path / "sweep.png").exists()
    torch.testing.assert_close(tensors(tmp_path), tensors(trained.folder), rtol=0, atol=0)


def test_lsq_starts_from_a_saved_detector(mask_run, tmp_path):
    config, trained = mask_run
    config = replace(config, model=str(trained.folder), scheme="lsq-w8a8", output=tmp_path, epochs=1, lr=1e-5)
    assert detect.main(config).metrics["ap50"] > 90
    assert read_model_file(tmp_path).plan.scheme.name == "lsq-w8a8"


def test_a_resumed_detection_run_equals_an_unbroken_one(tmp_path):
    objects = [voc_object("cat", (5, 5, 40, 30)), voc_object("dog", (30, 20, 60, 45), difficult=1)]
    write_voc(tmp_path / "voc", {"train": {str(n): objects[: n % 3] for n in range(8)}, "val": {"v": objects}})
    config = detect.DetectConfig(**SMALL, data=str(tmp_path / "voc"), scheme="bbg", image_size=48, epochs=2)
    config = replace(config, ssd_augmentation=True, output=tmp_path / "broken")
    whole = detect.main(replace(config, output=tmp_path / "whole"))
    detect.main(replace(config, max_steps=1))
    resumed = detect.main(replace(config, resume=True))
    assert resumed.metrics["voc07_map"] == whole.metrics["voc07_map"]
    torch.testing.assert_close(tensors(resumed.folder), tensors(whole.folder), rtol=0, atol=0)


@pytest.fixture
def nyu(tmp_path):
    """A bright, near thing of class 2 on a dark, far wall of class 1, with a border of gaps."""
    thing = np.zeros((10, 48, 64), dtype=bool)
    for frame in range(10):
        thing[frame, 8:40, 4 * frame : 4 * frame + 24] = True
    labels, depths = 41 + thing, np.where(thing, 1.0, 3.0)
    labels[:, :4] = depths[:, :4] = 0
    images = np.repeat(np.where(thing, 220, 30)[..., None], 3, axis=-1)
    return str(write_nyu(tmp_path, images, labels, depths, train=[1, 2, 3, 5, 6, 8, 9, 10], test=[4, 7]))


def test_segmentation_trains_only_the_head_of_a_saved_binary_backbone(nyu, tmp_path):
    classifier = fastbin.create_model("test_resnet", "irnet")
    fastbin.save(classifier, tmp_path / "binary.safetensors")
    options = SMALL | {"model": str(tmp_path / "binary.safetensors")}
    result = segment.main(segment.SegmentConfig(**options, data=nyu, output=tmp_path / "run", epochs=25, lr=0.02))
    assert (result.metrics["miou"] > 80, result.metrics["samples"]) == (True, 2)
    for key, value in load_downstream(result.folder).backbone.state_dict().items():
        assert torch.equal(value, classifier.state_dict()[key]), key


def test_depth_beats_the_best_constant(nyu, tmp_path):
    config = depth.DepthConfig(**SMALL, data=nyu, output=tmp_path / "run", epochs=25, lr=0.01, zoom=1)
    near = 32 * 24 / (44 * 64)
    best_constant = math.log(3) * math.sqrt(near * (1 - near))
    assert depth.main(replace(config, schedule="cosine")).metrics["log_rmse"] < best_constant / 2


def test_the_default_schedule_is_cmims():
    config = segment.SegmentConfig()
    rates = [config.lr * lr_factor(config, step, 30_000) for step in (0, 9_999, 10_000, 20_000)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-5])


def test_what_cannot_work_is_refused_before_a_run_folder_is_made(tmp_path):
    mask = np.eye(40, dtype=np.uint8)
    data = write_dense(tmp_path, "masks", {"train": [mask] * 4, "val": [mask]})
    config = segment.SegmentConfig(**SMALL, data=str(data), output=tmp_path / "run")
    for change, message in [
        ({"epochs": 0}, "no heads"),
        ({"batch_size": 1}, "at least 2 images"),
        ({"scheme": "irnet", "sweep": ("w4a4",)}, "float backbone"),
        ({"image_size": 8}, "--image-size must be at least 32"),
    ]:
        with pytest.raises(FastbinError, match=message):
            segment.main(replace(config, **change))
    assert not config.output.exists()


def train_both(root, detector, coco):
    detect.main(detect.DetectConfig(model=detector, data=coco, output=root / "boxes", epochs=1, lr=1e-5, workers=0))
    segment.main(segment.SegmentConfig(**SMALL, data=str(root), output=root / "segments", epochs=1))


def test_two_ranks_score_each_image_once(mask_run, tmp_path):
    config, trained = mask_run
    mask = np.tri(40, dtype=np.uint8)
    write_dense(tmp_path, "masks", {"train": [mask] * 4, "val": [mask, 1 - mask, mask * 0]})
    assert on_ranks(2, train_both, tmp_path, str(trained.folder), config.data) == [0, 0]
    for recipe, kind, name, data, metric in [
        (detect, detect.DetectConfig, "boxes", config.data, "mask_ap"),
        (segment, segment.SegmentConfig, "segments", str(tmp_path), "miou"),
    ]:
        shared = json.loads((tmp_path / name / "result.json").read_text())
        alone = recipe.main(kind(model=str(tmp_path / name), data=data, output=tmp_path / metric, epochs=0, workers=0))
        assert (shared["samples"], shared[metric]) == (3, pytest.approx(alone.metrics[metric], abs=0.1))
