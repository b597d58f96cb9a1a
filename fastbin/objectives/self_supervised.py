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
        relative_lr: Multiply each backbone tensor's learning rate by its present root mean square. Pretrained
            weights differ tenfold in size from one training recipe to another.
        anchor: As for `SelfSupervisedLoss`, if `method` is not one already.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method | SelfSupervisedLoss,
        constant_predictor_lr: bool = False,
        relative_lr: bool = False,
        anchor: float = 0.0,
    ) -> None:
        super().__init__(model)
        self.loss = SelfSupervisedLoss(model, method, anchor=anchor) if isinstance(method, Method) else method
        self.constant_predictor_lr = constant_predictor_lr
        self._relative_rates = [
            ParameterGroup([weight], lr_scale=weight.detach().square().mean().sqrt().clamp(0.01, 1).item())
            for weight in model.parameters()
            if relative_lr
        ]

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        return self.loss.terms([Arguments((view,)) for view in batch["images"].chunk(2)])

    def start_epoch(self, epoch: int, epochs: int) -> None:
        super().start_epoch(epoch, epochs)
        self.loss.warn_if_collapsed()

    def after_step(self) -> None:
        super().after_step()
        self.loss.update_average()

    def parameter_groups(self) -> list[ParameterGroup]:
        predictor = ParameterGroup(list(self.loss.method.parameters()), scheduled=not self.constant_predictor_lr)
        return [predictor, *self._relative_rates]

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        nest_keys(state, prefix, "loss", self.loss)
        super()._load_from_state_dict(state, prefix, *rest)
