"""What every classification recipe sets up: data, model, teacher and evaluation."""

from dataclasses import dataclass
from typing import Any

import timm
from torch import nn

from fastbin.data import Augmentation, Preprocessing, eval_batches, open_dataset, train_batches
from fastbin.errors import FastbinError
from fastbin.objectives.base import Objective
from fastbin.objectives.distillation import Teacher
from fastbin.objectives.supervised import Supervised
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.config import TrainConfig
from fastbin.training.loop import Result, train
from fastbin.training.processes import say
from fastbin.training.recipe import start

DIGITS_DEMO: dict[str, Any] = {
    "epochs": 6,
    "batch_size": 64,
    "image_size": 32,
    "optimizer": "adam",
    "lr": 2e-3,
    "weight_decay": 0.0,
    "schedule": "cosine",
    "warmup_epochs": 0.5,
}


@dataclass(frozen=True, kw_only=True)
class ClassificationConfig(TrainConfig):
    """Train a classifier."""

    label_smoothing: float = 0.0
    mixup: float = 0.0
    """Blend pairs of images in proportions from Beta(mixup, mixup). 0 is off."""
    ema: float = 0.0
    """Decay of a moving average of the weights, which is then what is evaluated and saved. 0 is off."""
    teacher: str | None = None
    """A pretrained timm model or a saved run to distil from."""
    distill_weight: float = 1.0
    label_weight: float = 1.0
    """Weight of the cross-entropy. 0 learns from the teacher alone."""
    temperature: float = 4.0
    """Of the distillation."""
    grad_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""
    limit: int | None = None
    """Train on at most this many images, balanced over the classes."""
    val_limit: int | None = None
    """Evaluate on at most this many images."""
    held_out: float | None = None
    """Evaluate on this share of the training images, leaving the validation split unseen."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("label_smoothing", "ema", "held_out", low=0, high=1)
        self.require_range("mixup", "distill_weight", "label_weight", low=0)
        self.require_range("temperature", low=0.01)
        self.require_range("limit", "val_limit", low=1)
        if self.label_weight == 0 and not (self.teacher and self.distill_weight):
            raise FastbinError("--label-weight 0 leaves nothing to learn from without a --teacher.")


class Classification:
    """`Classification(config).train()` is a whole supervised run. Other objectives start from its parts.

    Args:
        scheme: Takes the place of `config.scheme`.
        augmentation: Takes the place of the data set's usual one.
        model_options: More arguments for timm.
    """

    def __init__(
        self,
        config: ClassificationConfig,
        scheme: Any = None,
        augmentation: Augmentation | None = None,
        **model_options: Any,
    ) -> None:
        self.config = config
        self.process = start(config)
        self.dataset = data = open_dataset(
            config.data, limit=config.limit, val_limit=config.val_limit, held_out=config.held_out
        )
        assert data.val is not None
        self.model = timm.create_model(config.model, num_classes=len(data.classes), **model_options)
        self.preprocessing = data.preprocessing(config.image_size, self.model)
        self.teacher = self._open_teacher(config.teacher) if config.teacher else None
        loading: dict[str, Any] = {
            "batch_size": config.batch_size,
            "rank": self.process.rank,
            "world_size": self.process.world_size,
            "device": self.process.device,
            "workers": config.workers,
        }
        augmentation = augmentation or data.augmentation(self.preprocessing.size)
        self.batches = train_batches(
            data.train, self.preprocessing, augmentation, seed=config.seed, **loading
        )
        loading["batch_size"] = max(config.batch_size // config.accumulate, self.process.world_size)
        self.val_batches = eval_batches(data.val, self.preprocessing, **loading)
        say(
            f"{data.name}: {len(data.train):,} training and {len(data.val):,} validation images, "
            f"{len(data.classes)} classes, {self.preprocessing.size} px."
        )

    def supervised_options(self) -> dict[str, Any]:
        """The keyword arguments of `Supervised`, for it or a subclass."""
        names = ("label_smoothing", "mixup", "ema", "label_weight", "distill_weight", "temperature")
        return {"teacher": self.teacher} | {name: getattr(self.config, name) for name in names}

    def train(self, objective: Objective | None = None) -> Result:
        chosen = Supervised(self.model, **self.supervised_options()) if objective is None else objective
        metadata = {"classes": list(self.dataset.classes), "preprocessing": self.preprocessing.to_json()}
        return train(
            self.config,
            chosen,
            self.batches,
            lambda: evaluate_classifier(chosen.trained_model(), self.val_batches),
            metadata,
        )

    def _open_teacher(self, source: str) -> Teacher:
        model: nn.Module = timm.create_model(source, pretrained=True)
        return Teacher(model, Preprocessing.for_model(model), self.preprocessing)
