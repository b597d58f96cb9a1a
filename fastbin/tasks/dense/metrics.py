"""Scores of per-pixel predictions, pooled over all counted pixels of all images and ranks."""

import torch
from torch import Tensor
from torchmetrics import MeanAbsolutePercentageError, MeanMetric, MeanSquaredError
from torchmetrics.classification import MulticlassConfusionMatrix

from fastbin.data.dense import VOID
from fastbin.errors import FastbinError


class SegmentationScores:
    """Void pixels do not count, nor does a class that is neither present nor predicted."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self.confusion = MulticlassConfusionMatrix(classes, ignore_index=VOID, validate_args=False).to(device)

    def update(self, predicted: Tensor, target: Tensor) -> None:
        self.confusion.update(predicted[None], target[None].long())

    def compute(self) -> dict[str, float]:
        confusion = self.confusion.compute().cpu().double()
        if not confusion.any():
            raise FastbinError("Every pixel of the evaluation masks is void.")
        right = confusion.diagonal()
        iou = right / (confusion.sum(0) + confusion.sum(1) - right)
        return {
            "miou": 100 * iou.nanmean().item(),
            "pixel_accuracy": 100 * (right.sum() / confusion.sum()).item(),
        }


class DepthScores:
    """Eigen's measures, with natural logarithms, over the pixels that have a depth."""

    def __init__(self, device: torch.device) -> None:
        self.log_rmse, self.rmse = MeanSquaredError(squared=False), MeanSquaredError(squared=False)
        self.abs_rel, self.delta1 = MeanAbsolutePercentageError(), MeanMetric()
        self.metrics = {name: getattr(self, name) for name in ("log_rmse", "rmse", "abs_rel", "delta1")}
        self.device = torch.device("cpu") if device.type == "mps" else device  # MPS has no float64
        for metric in self.metrics.values():
            metric.to(self.device).set_dtype(torch.float64)

    def update(self, predicted: Tensor, target: Tensor) -> None:
        measured = target > 0
        predicted, target = (depths[measured].to(self.device).double() for depths in (predicted, target))
        self.log_rmse.update(predicted.log(), target.log())
        self.rmse.update(predicted, target)
        self.abs_rel.update(predicted, target)
        self.delta1.update(100.0 * (torch.maximum(predicted / target, target / predicted) < 1.25))

    def compute(self) -> dict[str, float]:
        scores = {name: metric.compute() for name, metric in self.metrics.items()}
        if scores["delta1"].isnan():
            raise FastbinError("No pixel of the evaluation split has a depth. Check --depth-scale and --max-depth.")
        return {name: score.item() for name, score in scores.items()}
