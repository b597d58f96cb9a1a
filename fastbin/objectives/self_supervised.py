"""Pretraining without labels in fastbin's own loop."""

from typing import Any

from torch import Tensor, nn

from fastbin.models.examples import Arguments
from fastbin.objectives.base import Objective, ParameterGroup, Scalars, nest_keys
from fastbin.objectives.self_supervised_loss import SelfSupervisedLoss
from fastbin.objectives.ssql_methods import Method


class SelfSupervised(Objective):
    """A plain method on a timm backbone that returns pooled features.

    A batch's images are the first view of every image, then the second.

    Args:
        method: A `Method`, or a loss that was built on one.
        constant_predictor_lr: Keep the predictor out of the schedule, as SimSiam's own code does.
        head_lr_scale: The projector and the predictor learn this many times as fast as the backbone.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method | SelfSupervisedLoss,
        constant_predictor_lr: bool = False,
        head_lr_scale: float = 1.0,
    ) -> None:
        super().__init__(model)
        self.loss = SelfSupervisedLoss(model, method) if isinstance(method, Method) else method
        self.constant_predictor_lr, self.head_lr_scale = constant_predictor_lr, head_lr_scale

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        return self.loss.terms([Arguments((view,)) for view in batch["images"].chunk(2)])

    def start_epoch(self, epoch: int, epochs: int) -> None:
        super().start_epoch(epoch, epochs)
        self.loss.warn_if_collapsed()

    def after_step(self) -> None:
        super().after_step()
        self.loss.update_average()

    def parameter_groups(self) -> list[ParameterGroup]:
        scale, predictor = self.head_lr_scale, list(self.loss.method.parameters())
        groups = [ParameterGroup(predictor, scale, scheduled=not self.constant_predictor_lr)]
        # A group of its own would change the order of the optimizer's state.
        return groups if scale == 1 else [*groups, ParameterGroup(list(self.loss.projector.parameters()), scale)]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        nest_keys(state, prefix, "loss", self.loss)
        super()._load_from_state_dict(state, prefix, *rest)
