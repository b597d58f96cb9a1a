"""Pretraining, watched by a k-NN classifier on the backbone's features."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from fastbin.evaluation.knn import knn_scores
from fastbin.evaluation.outputs import Outputs, plain_batches
from fastbin.evaluation.sweep import calibrate_on_training_set
from fastbin.models import full_precision
from fastbin.training import Result
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.pretraining import Pretraining, PretrainingConfig


class KnnMonitor:
    """Scores the validation split by its neighbours among the training images, if the data has classes.

    An SSQL backbone is scored in float, and calibrated so that it can be saved ready for any bit width.
    """

    def __init__(self, task: Pretraining) -> None:
        self.task = task
        data = task.dataset
        self.val_batches = task.eval_batches(data.val) if data.val is not None and data.classes else None
        if self.val_batches is not None:
            self.bank_batches = plain_batches(task, data.train.limit(task.config.monitor_images))

    def __call__(self) -> dict[str, Any]:
        task, config = self.task, self.task.config
        if config.is_ssql:
            calibrate_on_training_set(task.model, task)
        if self.val_batches is None:
            return {}
        with full_precision(task.model) if config.is_ssql else nullcontext():
            bank = Outputs(task.model, self.bank_batches).of_all_ranks(task.process.device)

            def log_votes(images: Tensor) -> Tensor:
                classes = len(task.dataset.classes)
                votes = knn_scores(
                    task.model(images), bank["images"], bank["labels"], classes, config.neighbours
                )
                return votes.clamp(min=1e-6).log()

            return evaluate_classifier(log_votes, self.val_batches)


def pretrain(config: PretrainingConfig) -> Result:
    """A whole pretraining run. Its top1 and top5 are the monitor's."""
    task = Pretraining(config)
    return task.train(KnnMonitor(task))
