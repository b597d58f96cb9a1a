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

            def votes(images: Tensor) -> Tensor:
                features, classes = task.model(images), len(task.dataset.classes)
                return knn_scores(features, bank["images"], bank["labels"], classes, config.neighbours)

            scores = evaluate_classifier(votes, self.val_batches)
        return {name: scores[name] for name in ("top1", "top5", "samples")}


def pretrain(config: PretrainingConfig) -> Result:
    """A whole pretraining run. Its top1 and top5 are the monitor's."""
    task = Pretraining(config)
    return task.train(KnnMonitor(task))
