"""The run that the segmentation and depth recipes share."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastbin.data import Batch, Batches
from fastbin.data.dense import DenseDataset
from fastbin.data.dense.loading import TrainingCrop, evaluation_sample
from fastbin.errors import FastbinError
from fastbin.objectives.base import Scalars
from fastbin.tasks.dense.deeplab import DeepLab
from fastbin.tasks.downstream.task import DownstreamConfig, DownstreamObjective, DownstreamTask
from fastbin.training import Process, Result
from fastbin.training.config import OptimizerName, Schedule

DEEPLAB_CROP = 321


@dataclass(frozen=True, kw_only=True)
class DenseConfig(DownstreamConfig):
    epochs: int = 300
    """Length of the schedule; 300 are 30,000 steps on NYUD-v2. 0 only evaluates and saves."""
    image_size: int | None = None
    """Resize images to this short side. None is a saved run's, or each image's own."""
    crop_size: int | None = None
    """Side of the squares that are trained on. None is the short side, up to 321."""
    zoom: float = 1.5
    """Training crops are magnified or shrunk by up to this factor."""
    optimizer: OptimizerName = "adam"
    weight_decay: float = 0.0
    schedule: Schedule = "step"
    """How the learning rate falls, step by step."""
    drop_every: int | None = 10_000
    """Steps after which the step schedule divides the learning rate by 10. None takes --milestones."""
    eval_every: int = 10
    """Epochs between evaluations. The end of the run is always evaluated."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("crop_size", low=32)
        self.require_range("zoom", low=1, high=16)


class DenseObjective(DownstreamObjective):
    model: DeepLab

    def forward(self, batch: Batch) -> tuple[Tensor, Scalars]:
        return self.model.loss(batch["images"], batch["targets"]), {}


def evaluate_dense(model: DeepLab, batches: Batches) -> dict[str, Any]:
    scores = model.scores()
    for batch in batches.epoch(0):
        for predicted, target in zip(model.predict(batch["images"]), batch["targets"], strict=True):
            scores.update(predicted, target)
    return scores.compute() | {"samples": batches.samples}


def train_dense(config: DenseConfig, process: Process, kind: type[DeepLab], dataset: DenseDataset) -> Result:
    if min(config.batch_size, len(dataset.train)) < 2 * process.world_size and config.epochs:
        raise FastbinError("DeepLab's BatchNorm needs a batch of at least 2 images in each process.")
    task = DownstreamTask(config, process, kind, dataset, evaluation_sample)
    image_size = task.model.spec.image_size
    crop_size = config.crop_size or max(32, min(DEEPLAB_CROP, image_size or min(dataset.train[0]()[1].shape)))
    batches = task.train_batches(TrainingCrop(image_size, crop_size, config.zoom, dataset.mirror), stack=True)
    return task.train(DenseObjective(task.model), batches, lambda model: evaluate_dense(model, task.val_batches))
