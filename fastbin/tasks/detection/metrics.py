"""Average precision, by the rules of the benchmark whose layout the data came in."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

from fastbin.data.detection.annotations import AnnotatedImage, Detections, RunLengths

IOU_THRESHOLDS = np.arange(50, 100, 5) / 100


def coco_metrics(images: Sequence[AnnotatedImage], found: Sequence[Detections]) -> dict[str, float]:
    """pycocotools' AP over all areas with 100 detections a class and image, in percent."""
    metrics = _summary(_coco_precisions(images, found, masks=False))
    if found[0].masks is not None:
        of_masks = _summary(_coco_precisions(images, found, masks=True))
        metrics |= {f"mask_{name}": value for name, value in of_masks.items()}
    return metrics


def voc_metrics(images: Sequence[AnnotatedImage], found: Sequence[Detections]) -> dict[str, float]:
    """The area under VOC's precision envelope, and VOC07's 11-point mAP, in percent.

    Written here because pycocotools cannot express `difficult`: a crowd overlaps by another formula.
    """
    outcomes = np.concatenate([_voc_outcomes(*pair) for pair in zip(images, found, strict=True)], axis=1)
    labels = np.concatenate([detections.labels for detections in found])
    by_score = np.argsort(-np.concatenate([detections.scores for detections in found]), kind="stable")
    outcomes, labels = outcomes[:, by_score], labels[by_score]
    counted = np.concatenate([image.labels[~image.ignored] for image in images])
    precisions = np.array(
        [
            [_voc_precisions(row[row >= 0], objects) for row in outcomes[:, labels == label]]
            for label, objects in zip(*np.unique(counted, return_counts=True), strict=True)
        ]
    )
    area, eleven_point = precisions.mean(axis=0).T
    return _summary(area) | {"voc07_map": 100 * float(eleven_point[0])}


def _summary(by_threshold: np.ndarray) -> dict[str, float]:
    values = {"ap50": by_threshold[0], "ap75": by_threshold[5], "ap": by_threshold.mean()}
    return {name: 100 * float(value) for name, value in values.items()}


def _voc_outcomes(image: AnnotatedImage, found: Detections) -> np.ndarray:
    """For each threshold and detection: 1 if right, 0 if wrong, -1 if it lies on a difficult object."""
    outcomes = np.zeros((len(IOU_THRESHOLDS), len(found.labels)), dtype=np.int8)
    if not len(image.labels):
        return outcomes
    overlaps = box_iou(torch.from_numpy(found.boxes).double(), torch.from_numpy(image.boxes)).numpy()
    overlaps[found.labels[:, None] != image.labels] = 0
    nearest = overlaps.argmax(axis=1)
    by_score = np.argsort(-found.scores, kind="stable")
    for row, threshold in zip(outcomes, IOU_THRESHOLDS, strict=True):
        close = by_score[overlaps.max(axis=1)[by_score] >= threshold]
        _, first_on_each_object = np.unique(nearest[close], return_index=True)
        row[close[first_on_each_object]] = 1
        row[close[image.ignored[nearest[close]]]] = -1
    return outcomes


def _voc_precisions(right: np.ndarray, objects: int) -> tuple[float, float]:
    hits = np.cumsum(right)
    precision = hits / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    # In integers, so that a recall of exactly 3 in 10 reaches the level 0.3.
    first_at_level = np.searchsorted(10 * hits, np.arange(11) * objects)
    return envelope[right == 1].sum() / objects, np.append(envelope, 0)[first_at_level].mean()


def _coco_precisions(images: Sequence[AnnotatedImage], found: Sequence[Detections], masks: bool) -> np.ndarray:
    truth, guesses = [], []
    for index, (image, detections) in enumerate(zip(images, found, strict=True)):
        outlines = image.run_lengths() if masks else None
        truth += _coco_objects(index, image, outlines, iscrowd=image.ignored)
        guesses += _coco_objects(index, detections, detections.masks if masks else None, score=detections.scores)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(_coco(images, truth), _coco(images, guesses), "segm" if masks else "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.maxDets = evaluation.params.maxDets[-1:]
        evaluation.evaluate()
        evaluation.accumulate()
    # A class with nothing to find is marked -1.
    return np.ma.masked_less(evaluation.eval["precision"], 0).reshape(len(IOU_THRESHOLDS), -1).mean(axis=1)


def _coco_objects(
    index: int,
    objects: AnnotatedImage | Detections,
    masks: Sequence[RunLengths] | None,
    **columns: np.ndarray,
) -> list[dict[str, Any]]:
    entries = []
    for row, (left, top, right, bottom) in enumerate(objects.boxes.tolist()):
        entry: dict[str, Any] = {name: values[row].item() for name, values in columns.items()}
        entry |= {"image_id": index, "category_id": int(objects.labels[row])}
        if masks is None:
            entry |= {
                "bbox": [left, top, right - left, bottom - top],
                "area": (right - left) * (bottom - top),
            }
        else:
            entry |= {"segmentation": masks[row], "area": float(rle.area(masks[row]))}
        entries.append(entry)
    return entries


def _coco(images: Sequence[AnnotatedImage], objects: list[dict[str, Any]]) -> COCO:
    coco = COCO()
    sizes = [image.size or (0, 0) for image in images]
    coco.dataset = {
        "images": [{"id": index, "height": size[0], "width": size[1]} for index, size in enumerate(sizes)],
        "categories": [{"id": label} for label in {entry["category_id"] for entry in objects}],
        # From 1: COCOeval takes the id 0 to mean "unmatched".
        "annotations": [entry | {"id": number} for number, entry in enumerate(objects, start=1)],
    }
    coco.createIndex()
    return coco
