"""Classification with CMIM in fastbin's own loop."""

from inspect import signature
from typing import Any

from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.objectives.base import Scalars, nest_keys
from fastbin.objectives.cmim_loss import WEIGHT, CMIMLoss, Form
from fastbin.objectives.supervised import Supervised


class CMIM(Supervised):
    """The supervised loss plus `CMIMLoss`. A batch holds "images", "labels" and, for banks, "indices".

    Args:
        example: A few prepared images, `(B, 3, H, W)`.
        options: The other keyword arguments of `CMIMLoss` and of `Supervised`, whose `teacher` serves both.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        form: Form = "pooled",
        weight: float = WEIGHT,
        train_heads: bool = True,
        **options: Any,
    ) -> None:
        supervised = {name: options.pop(name) for name in signature(Supervised).parameters if name in options}
        super().__init__(model, **supervised)
        if form == "teacher":
            if options.get("taps"):
                raise FastbinError("The teacher form reads the final features: --cmim-taps needs --cmim-form pooled.")
            if self.teacher is None:
                raise FastbinError("CMIM's teacher form needs a --teacher: a saved run or a pretrained timm model.")
            options |= {"teacher": self.teacher.model, "teacher_example": self.teacher.adapt(example)}
        self.loss = CMIMLoss(model, example, form=form, weight=weight, train_heads=train_heads, **options)
        if self.mixup and (self.loss.bank or form == "teacher"):
            raise FastbinError(
                "Blended images have no row in a memory bank: with --mixup, CMIM needs "
                "--cmim-bank-size 0 and the pooled or literal form."
            )

    def start_step(self, step: int, steps: int) -> None:
        super().start_step(step, steps)
        self.loss.start_step(step, steps)

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        with self.loss.watch():
            loss, scalars = super().forward(batch)
            if self.teacher is not None and self.loss.form == "teacher" and "distillation" not in scalars:
                self.teacher(batch["images"])
        contrastive = self.loss.unweighted(batch.get("indices"), batch["labels"])
        scalars = {"cross_entropy": loss} | scalars | {"cmim": contrastive}
        return loss + self.loss.current_weight * contrastive, scalars

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:  # type: ignore[override]
        nest_keys(state, prefix, "loss", self.loss)
        super()._load_from_state_dict(state, prefix, *rest)
