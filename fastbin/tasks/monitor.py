"""A k-NN classifier on a backbone's features, which watches it being pretrained."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from fastbin.models import full_precision
from fastbin.tasks.knn import knn_scores
from fastbin.tasks.outputs import Outputs, plain_batches
from fastbin.tasks.sweep import calibrate_on_training_set
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.image_task import ImageTask


class KnnMonitor:
    """Scores the validation split by its neighbours among the training images, if the data has classes.

    An SSQL backbone is scored in float, and calibrated so that it can be saved ready for any bit width.
    """

    def __init__(self, task: ImageTask, neighbours: int, images: int, is_ssql: bool) -> None:
        self.task, self.neighbours, self.is_ssql = task, neighbours, is_ssql
        data = task.dataset
        self.val_batches = task.eval_batches(data.val) if data.val is not None and data.classes else None
        if self.val_batches is not None:
            self.bank_batches = plain_batches(task, data.train.limit(images))

    def __call__(self) -> dict[str, Any]:
        task = self.task
        if self.is_ssql:
            calibrate_on_training_set(task.model, task)
        if self.val_batches is None:
            return {}
        with full_precision(task.model) if self.is_ssql else nullcontext():
            bank = Outputs(task.model, self.bank_batches).of_all_ranks(task.process.device)

            def votes(images: Tensor) -> Tensor:
                features, classes = task.model(images), len(task.dataset.classes)
                return knn_scores(features, bank["images"], bank["labels"], classes, self.neighbours)

            scores = evaluate_classifier(votes, self.val_batches)
        return {name: scores[name] for name in ("top1", "top5", "samples")}
