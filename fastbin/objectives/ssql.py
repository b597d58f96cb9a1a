"""SSQL in fastbin's own loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql_loss import RESTING_BITS, SSQLLoss, Synergy, ssql_scheme
from fastbin.objectives.ssql_methods import Method

__all__ = ["SSQL", "Synergy", "ssql_scheme"]


class SSQL(SelfSupervised):
    """`SSQLLoss` on a float timm backbone, which is converted in place.

    The bit widths follow from the seed and the step, so all parts of an accumulated batch share them.
    The other arguments are those of `SSQLLoss` and `SelfSupervised`.
    """

    loss: SSQLLoss

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        synergy: Synergy | None = None,
        seed: int = 0,
        constant_predictor_lr: bool = False,
        relative_lr: bool = False,
        anchor: float = 0.0,
    ) -> None:
        loss = SSQLLoss(model, method=method, synergy=synergy, anchor=anchor, seed=seed)
        super().__init__(model, loss, constant_predictor_lr, relative_lr)
        self.seed = seed

    def start_step(self, step: int, steps: int) -> None:
        super().start_step(step, steps)
        self.loss.set_bits(*self.loss.synergy.bits(self.seed, step))

    def save(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.loss.set_bits(RESTING_BITS, RESTING_BITS)  # not the last step's draw
        super().save(path, metadata)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        state.setdefault(f"{prefix}loss.calls", self.loss.calls)  # 0.1.0 had none
        super()._load_from_state_dict(state, prefix, *rest)
