"""A k-NN classifier on a backbone's features, which watches it being pretrained."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from fastbin.models import full_precision
from fastbin.models.examples import evaluating
from fastbin.tasks.knn import knn_scores
from fastbin.tasks.outputs import Outputs, plain_batches
from fastbin.tasks.sweep import calibrate_on_training_set
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.image_task import ImageTask
from fastbin.training.processes import say

CHECKED_IMAGES = 4096
ALLOWED_LOSS = 1.0  # points of top-1, which is about the check's own noise
KEPT_SHARES = (1.0, 0.5, 0.25, 0.0)


class KnnMonitor:
    """Scores the validation split by its neighbours among the training images, if the data has classes.

    An SSQL backbone is scored in float, and calibrated so that it can be saved ready for any bit width.
    """

    def __init__(self, task: ImageTask, neighbours: int, images: int, is_ssql: bool) -> None:
        self.task, self.neighbours, self.is_ssql = task, neighbours, is_ssql
        data = task.dataset
        self.val_batches = task.eval_batches(data.val) if data.val is not None and data.classes else None
        self.has_classes = self.val_batches is not None
        if self.has_classes:
            self.bank_batches = plain_batches(task, data.train.limit(images))

    def __call__(self) -> dict[str, Any]:
        if self.is_ssql:
            calibrate_on_training_set(self.task.model, self.task)
        return self.score()

    def score(self) -> dict[str, Any]:
        """top1, top5 and samples of the validation split, or nothing if there are no classes."""
        if self.val_batches is None:
            return {}
        task = self.task
        with self._as_scored():
            bank = Outputs(task.model, self.bank_batches).of_all_ranks(task.process.device)

            def votes(images: Tensor) -> Tensor:
                features, classes = task.model(images), len(task.dataset.classes)
                return knn_scores(features, bank["images"], bank["labels"], classes, self.neighbours)

            scores = evaluate_classifier(votes, self.val_batches)
        return {name: scores[name] for name in ("top1", "top5", "samples")}

    def training_top1(self) -> float:
        """The percentage of some training images that the others classify rightly."""
        task = self.task
        batches = plain_batches(task, task.dataset.train.limit(CHECKED_IMAGES))
        with self._as_scored():
            rows = Outputs(task.model, batches).of_all_ranks(task.process.device)
        features, labels = rows["images"], rows["labels"]
        votes = knn_scores(features, features, labels, len(task.dataset.classes), self.neighbours, skip=1)
        return 100 * (votes.argmax(1) == labels).float().mean().item()

    def _as_scored(self) -> AbstractContextManager[None]:
        return full_precision(self.task.model) if self.is_ssql else nullcontext()


class NoWorse:
    """The last evaluation of a run from trained weights. Make it before the first step.

    If the features have got worse, it moves the weights back towards the start until they are not. It judges
    by the training images alone, so the validation score is not one that was chosen on.
    """

    def __init__(self, monitor: KnnMonitor) -> None:
        self.monitor, self.model = monitor, monitor.task.model.to(monitor.task.process.device)
        with evaluating(self.model):
            self.start_top1, self.start_check = monitor.score()["top1"], monitor.training_top1()
        self.start = self._copied_state()
        say(f"The starting weights score {self.start_top1:.2f}% with the k-NN monitor.")

    def __call__(self) -> dict[str, Any]:
        trained, checks = self._copied_state(), []
        for share in KEPT_SHARES:
            blend = {key: torch.lerp(self.start[key], tensor, share) for key, tensor in trained.items()}
            self.model.load_state_dict(blend, strict=False)
            checks.append(self.monitor.training_top1())
            if checks[-1] >= self.start_check - ALLOWED_LOSS:
                break
        if share < 1:
            say(
                f"Training took the training images' k-NN score from {self.start_check:.1f}% to {checks[0]:.1f}%, "
                f"so the saved model keeps {share:.0%} of the change. Try a lower --lr or a higher --anchor."
            )
        return self.monitor() | {"start_top1": self.start_top1, "kept_share": share}

    def _copied_state(self) -> dict[str, Tensor]:
        state = self.model.state_dict()
        return {key: tensor.to("cpu", copy=True) for key, tensor in state.items() if tensor.is_floating_point()}
