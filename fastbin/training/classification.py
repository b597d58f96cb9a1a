"""What every classification recipe sets up: data, model, teacher and evaluation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastbin.data import Augmentation, Preprocessing
from fastbin.errors import FastbinError
from fastbin.objectives.base import Objective
from fastbin.objectives.distillation import Teacher
from fastbin.objectives.supervised import Supervised
from fastbin.schemes import Scheme
from fastbin.training.accuracy import evaluate_classifier
from fastbin.training.image_task import ImageConfig, ImageTask
from fastbin.training.loop import Evaluate, Result, train
from fastbin.training.sources import has_weights, open_classifier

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
class ClassificationConfig(ImageConfig):
    """Train a classifier."""

    label_smoothing: float = 0.0
    """Share of each label that is spread over all classes."""
    mixup: float = 0.0
    """Blend pairs of images in proportions from Beta(mixup, mixup). 0 is off."""
    ema: float = 0.0
    """Decay of a moving average of the weights, which is then what is evaluated and saved. 0 is off."""
    teacher: str | None = None
    """A pretrained timm model or a saved run to distil from."""
    distill_weight: float = 1.0
    """Weight of the distillation from a --teacher."""
    label_weight: float = 1.0
    """Weight of the cross-entropy. 0 learns from the teacher alone."""
    temperature: float = 4.0
    """Of the distillation."""
    grad_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("label_smoothing", "ema", low=0, high=1)
        self.require_range("mixup", "distill_weight", "label_weight", low=0)
        self.require_range("temperature", low=0.01)
        if self.label_weight == 0 and not (self.has_teacher and self.distill_weight):
            raise FastbinError("--label-weight 0 leaves nothing to learn from without a --teacher.")

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher)

    @property
    def learns_from(self) -> tuple[str, ...]:
        return (self.model, self.teacher) if self.teacher else (self.model,)


class Classification(ImageTask):
    """`Classification(config).train()` is a whole supervised run. Other objectives start from its parts.

    Args:
        augmentation: Takes the place of the data set's usual one. It may be a function of the task.
    """

    config: ClassificationConfig

    def __init__(
        self,
        config: ClassificationConfig,
        scheme: str | Scheme | None = None,
        augmentation: Augmentation | Callable[[ImageTask], Augmentation] | None = None,
        **model_options: Any,
    ) -> None:
        super().__init__(config, scheme, **model_options)
        assert self.dataset.val is not None
        if config.grad_checkpointing:
            try:
                self.model.set_grad_checkpointing()  # type: ignore[operator]
            except (AttributeError, AssertionError) as error:
                raise FastbinError(f"{config.model} does not support --grad-checkpointing.") from error
        self.teacher = self._open_teacher(config.teacher) if config.teacher else None
        self.batches = self.train_batches(augmentation(self) if callable(augmentation) else augmentation)
        self.val_batches = self.eval_batches(self.dataset.val)

    @property
    def example(self) -> Tensor:
        """A batch of two blank images, `(2, 3, size, size)`."""
        return torch.zeros(2, 3, self.preprocessing.size, self.preprocessing.size)

    def supervised_options(self) -> dict[str, Any]:
        """The keyword arguments of `Supervised`, for it or a subclass."""
        names = ("label_smoothing", "mixup", "ema", "label_weight", "distill_weight", "temperature")
        return {"teacher": self.teacher} | {name: getattr(self.config, name) for name in names}

    def train(self, objective: Objective | None = None, final_evaluate: Evaluate | None = None) -> Result:
        """Run `objective`, by default `Supervised`, and score its model on the validation split."""
        chosen = Supervised(self.model, **self.supervised_options()) if objective is None else objective
        return train(
            self.config,
            chosen,
            self.batches,
            lambda: evaluate_classifier(chosen.trained_model(), self.val_batches),
            self.metadata,
            final_evaluate,
        )

    def _open_teacher(self, source: str) -> Teacher:
        classes = self.dataset.classes
        options: dict[str, Any] = {} if has_weights(source) else {"pretrained": True}
        model, knows_classes = open_classifier(source, classes, num_classes=len(classes), **options)
        if self.config.distill_weight and not knows_classes:
            raise FastbinError(
                f"The teacher {source} was not trained on the {len(classes)} classes of {self.dataset.name}. "
                "Fine-tune it on them first, and give that run as --teacher."
            )
        return Teacher(model, Preprocessing.for_model(model), self.preprocessing)
