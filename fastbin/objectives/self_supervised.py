"""Pretraining without labels, by any of the methods in `ssql_methods`."""

import warnings
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.objectives import ranks
from fastbin.objectives.base import Objective, ParameterGroup, Scalars
from fastbin.objectives.ssql_methods import Method, unit_length

WATCHED_ROWS = 64
COLLAPSED_SPREAD = 0.05
COLLAPSED_DIRECTIONS = 1.2


def feature_count(model: Any) -> int:
    """The width of a timm model's output without its classifier."""
    return getattr(model, "head_hidden_size", model.num_features)


class SelfSupervised(Objective):
    """A plain method on a backbone that returns pooled features, through whatever quantizers it has.

    A batch's images are the first view of every image, then the second.

    Args:
        constant_predictor_lr: Keep the predictor out of the schedule, as SimSiam's own code does.
    """

    variety: Tensor

    def __init__(self, model: nn.Module, method: Method, constant_predictor_lr: bool = False) -> None:
        super().__init__(model)
        self.method, self.constant_predictor_lr = method, constant_predictor_lr
        self.projector = method.make_projector(feature_count(model))
        self.averaged = None
        if method.momentum is not None:
            self.averaged = deepcopy(nn.Sequential(model, self.projector)).requires_grad_(False)
        self.register_buffer("variety", torch.tensor([1.0, WATCHED_ROWS]), persistent=False)

    def encode(self, images: Tensor) -> Tensor:
        return self.projector(self.model(images))

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        views = batch["images"].unflatten(0, (2, -1))
        embeddings = self.method.embed(self.encode, views)
        targets = self._targets(embeddings, views)
        loss = self.method.loss(embeddings, targets)
        self.method.remember(targets)
        return loss, self._watch(embeddings)

    def start_epoch(self, epoch: int, epochs: int) -> None:
        super().start_epoch(epoch, epochs)
        self.warn_if_collapsed()

    def after_step(self) -> None:
        super().after_step()
        if self.averaged is not None and self.method.momentum is not None:
            trained = [*self.model.parameters(), *self.projector.parameters()]
            torch._foreach_lerp_(list(self.averaged.parameters()), trained, 1 - self.method.momentum)  # type: ignore[arg-type]

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup(list(self.method.parameters()), scheduled=not self.constant_predictor_lr)]

    def warn_if_collapsed(self) -> None:
        """Judges the last step's embeddings, and waits for the device to do so."""
        spread, directions = self.variety.tolist()
        if (spread < COLLAPSED_SPREAD or directions < COLLAPSED_DIRECTIONS) and ranks.rank() == 0:
            warnings.warn(
                f"The embeddings have collapsed: their spread is {spread:.3f} (healthy: near 1) along "
                f"{directions:.1f} directions. Try a lower --lr or --weight-decay, or a larger batch, and "
                "check that the images differ.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _targets(self, embeddings: Tensor, views: Tensor) -> Tensor:
        if self.averaged is None:
            return embeddings
        with torch.no_grad():
            return self.method.embed_targets(self.averaged, views)

    @torch.no_grad()
    def _watch(self, embeddings: Tensor) -> Scalars:
        """How far unit embeddings lie from their mean, and along how many directions, in effect.

        A projector that ends in BatchNorm keeps the spread up even when one direction is all that is left.
        """
        rows = unit_length(embeddings[0, :WATCHED_ROWS])
        rows = rows - rows.mean(0)
        with torch.autocast(rows.device.type, enabled=False):
            gram = rows @ rows.T / len(rows)
        variance = gram.diagonal().sum()
        spread, directions = variance.sqrt(), variance.square() / gram.square().sum().clamp(min=1e-30)
        self.variety.copy_(torch.stack([spread, directions]))
        return {"spread": spread, "directions": directions}
