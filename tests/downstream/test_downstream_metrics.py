import math

import numpy as np
import pytest
import torch

from fastbin.data.dense import VOID
from fastbin.data.detection.annotations import Box, annotate, encode_mask
from fastbin.errors import FastbinError
from fastbin.tasks.dense.metrics import DepthScores, SegmentationScores
from fastbin.tasks.detection.metrics import Detections, coco_metrics, voc_metrics

A, B, C, NOWHERE = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (80, 80, 90, 90)
CPU = torch.device("cpu")
both_benchmarks = pytest.mark.parametrize("metrics", [voc_metrics, coco_metrics])


def truth(*boxes):
    boxes = [box if isinstance(box, Box) else Box("cat", box) for box in boxes]
    return annotate(None, None, (100, 100), boxes, {"cat": 1, "dog": 2})


def found(*boxes, labels=None, best=0.9, masks=None):
    """In order of falling score."""
    labels = np.array(labels or [1] * len(boxes), dtype=np.int64)
    return Detections(np.array(boxes, np.float32).reshape(-1, 4), labels, best - np.arange(len(boxes)) / 10, masks)


def rectangle(left, top, right, bottom):
    mask = np.zeros((100, 100))
    mask[top:bottom, left:right] = 1
    return encode_mask(mask)


def test_the_three_ways_to_average_precision():
    # Right, a duplicate, right, and one object missed: precision 1 to recall 1/3, then 2/3 to recall 2/3.
    case = [truth(A, B, C)], [found(A, A, B)]
    assert voc_metrics(*case)["ap50"] == pytest.approx(100 * (1 + 2 / 3) / 3)
    assert voc_metrics(*case)["voc07_map"] == pytest.approx(100 * (4 + 3 * 2 / 3) / 11)
    assert coco_metrics(*case)["ap50"] == pytest.approx(100 * (34 + 33 * 2 / 3) / 101)


def test_eleven_points_include_a_recall_of_exactly_three_tenths():
    images = [truth(A)] * 10
    assert voc_metrics(images, [found(A)] * 3 + [found()] * 7)["voc07_map"] == pytest.approx(100 * 4 / 11)


@both_benchmarks
def test_ap_averages_ten_thresholds(metrics):
    scores = metrics([truth(A)], [found((0, 0, 10, 7.2))])  # an IoU of 0.72 passes five of them
    assert (scores["ap50"], scores["ap75"], scores["ap"]) == pytest.approx((100, 0, 50))


@both_benchmarks
def test_a_detection_in_an_empty_image_is_wrong(metrics):
    assert metrics([truth(), truth(A)], [found(A), found(A, best=0.5)])["ap50"] == pytest.approx(50)


@both_benchmarks
def test_classes_count_equally_unless_there_is_nothing_to_find(metrics):
    assert metrics([truth(A, B, Box("dog", C))], [found(A, B, C)])["ap50"] == pytest.approx(50)
    assert metrics([truth(A)], [found(B, A, labels=[2, 1])])["ap50"] == pytest.approx(100)
    assert metrics([truth(A)], [found()])["ap50"] == 0


def test_difficult_objects_neither_help_nor_harm():
    image = truth(A, Box("cat", B, ignored=True))
    assert voc_metrics([image], [found(A)])["ap50"] == 100
    assert voc_metrics([image], [found(B, B, A)])["ap50"] == 100
    assert voc_metrics([image], [found(B)])["ap50"] == 0


def test_a_small_box_is_excused_inside_a_crowd_but_not_inside_a_difficult_object():
    case = [truth(A, Box("cat", (50, 50, 100, 100), ignored=True))], [found(NOWHERE, A)]
    assert coco_metrics(*case)["ap50"] == pytest.approx(100)
    assert voc_metrics(*case)["ap50"] == 50


def test_voc_does_not_fall_back_on_the_second_nearest_object():
    case = [truth(A, (0, 0, 10, 13))], [found(A, (0, 0, 10, 11))]
    assert voc_metrics(*case)["ap50"] == 50
    assert coco_metrics(*case)["ap50"] == pytest.approx(100)


def test_masks_are_scored_apart_from_their_boxes():
    image = truth(Box("cat", A, outline=[[0, 0, 10, 0, 10, 10, 0, 10]]))
    scores = coco_metrics([image], [found(A, masks=[rectangle(0, 0, 9, 7)])])  # an IoU of 0.63 passes three
    assert scores == pytest.approx(
        {"ap50": 100, "ap75": 100, "ap": 100, "mask_ap50": 100, "mask_ap75": 0, "mask_ap": 30}
    )


def test_miou_pools_pixels_and_skips_void_and_absent_classes():
    scores = SegmentationScores(4, CPU)
    scores.update(torch.tensor([[0, 0, 1, 3]]), torch.tensor([[0, 0, 0, VOID]]))
    scores.update(torch.tensor([[1], [2]]), torch.tensor([[1], [1]]))
    # Class 0: 2 of 3. Class 1: 1 of 3. Class 2, predicted but absent: 0. Class 3 is predicted only on void.
    assert scores.compute() == pytest.approx({"miou": 100 * (2 / 3 + 1 / 3 + 0) / 3, "pixel_accuracy": 60})


def test_depth_errors_pool_the_measured_pixels():
    scores = DepthScores(CPU)
    scores.update(torch.tensor([[2.0, 9.0]]), torch.tensor([[1.0, 0.0]]))
    scores.update(torch.tensor([[5.0]]), torch.tensor([[0.0]]))
    scores.update(torch.tensor([[3.0, 1.0]]), torch.tensor([[3.0, 4.0]]))
    expected = {
        "log_rmse": math.sqrt((math.log(2) ** 2 + 0 + math.log(4) ** 2) / 3),
        "rmse": math.sqrt((1 + 0 + 9) / 3),
        "abs_rel": (1 + 0 + 3 / 4) / 3,
        "delta1": 100 / 3,
    }
    assert scores.compute() == pytest.approx(expected)


@pytest.mark.parametrize(("scores", "target"), [(SegmentationScores(2, CPU), VOID), (DepthScores(CPU), 0.0)])
def test_nothing_to_score_is_an_error(scores, target):
    scores.update(torch.ones(2, 2, dtype=torch.int64), torch.full((2, 2), target))
    with pytest.raises(FastbinError, match="pixel"):
        scores.compute()
