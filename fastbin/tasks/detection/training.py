"""A detector's loss and its score."""

from typing import Any

import torch
from torch import Tensor

from fastbin.data import Batch, Batches
from fastbin.data.detection import DetectionDataset
from fastbin.objectives import ranks
from fastbin.objectives.base import Scalars
from fastbin.tasks.detection.detector import Detector
from fastbin.tasks.detection.metrics import coco_metrics, voc_metrics
from fastbin.tasks.downstream.task import DownstreamObjective


class DetectionObjective(DownstreamObjective):
    capturable = False

    def forward(self, batch: Batch) -> tuple[Tensor, Scalars]:
        losses = self.model(batch["images"], batch["targets"])
        return torch.stack(list(losses.values())).sum(), losses


def evaluate_detector(model: Detector, dataset: DetectionDataset, batches: Batches) -> dict[str, Any]:
    """The scores on `dataset.val`, whose images `batches` gives in order, rank by rank."""
    own = [found for batch in batches.epoch(0) for found in model.predict(batch["images"])]
    found = [detections for share in ranks.gather_objects(own) for detections in share]
    metrics = voc_metrics if dataset.benchmark == "voc" else coco_metrics
    return metrics(dataset.val, found) | {"samples": len(found)}
