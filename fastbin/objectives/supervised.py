"""Classification from labels, from a teacher, or from both."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Beta

from fastbin.objectives.base import Objective, Scalars
from fastbin.objectives.distillation import Teacher, distillation_loss
from fastbin.objectives.moving_average import MovingAverage


class Supervised(Objective):
    """label_weight * cross-entropy + distill_weight * distillation.

    Args:
        mixup: Blend each image with another in a proportion drawn from Beta(mixup, mixup). 0 is off.
        ema: The decay of a moving average that is evaluated and saved in the model's place. 0 is off.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        label_smoothing: float = 0.0,
        mixup: float = 0.0,
        ema: float = 0.0,
        teacher: Teacher | None = None,
        label_weight: float = 1.0,
        distill_weight: float = 1.0,
        temperature: float = 4.0,
    ) -> None:
        super().__init__(model)
        self.label_smoothing, self.mixup = label_smoothing, mixup
        self.label_weight, self.distill_weight, self.temperature = label_weight, distill_weight, temperature
        self.teacher = teacher
        self.average = MovingAverage(model, ema) if ema else None

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        images, labels = batch["images"], batch["labels"]
        if self.mixup:
            concentration = torch.full((len(images),), self.mixup, device=images.device)
            own = Beta(concentration, concentration, validate_args=False).sample()
            images = torch.lerp(images.flip(0), images, own.to(images.dtype).view(-1, 1, 1, 1))
        logits = self.model(images).float()
        losses = self._cross_entropy(logits, labels)
        if self.mixup:
            losses = torch.lerp(self._cross_entropy(logits, labels.flip(0)), losses, own)
            labels = labels.where(own >= 0.5, labels.flip(0))
        cross_entropy = losses.mean()
        loss = cross_entropy if self.label_weight == 1 else self.label_weight * cross_entropy
        scalars = {"top1": 100 * (logits.argmax(-1) == labels).mean(dtype=torch.float32)}
        if self.teacher is not None and self.distill_weight:
            distillation = distillation_loss(logits, self.teacher(images), self.temperature)
            loss = loss + self.distill_weight * distillation
            scalars |= {"cross_entropy": cross_entropy, "distillation": distillation}
        return loss, scalars

    def after_step(self) -> None:
        super().after_step()
        if self.average is not None:
            self.average.update(self.model)

    def trained_model(self) -> nn.Module:
        return self.model if self.average is None else self.average.model

    def _cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.label_smoothing)
