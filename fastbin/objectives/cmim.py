"""Contrastive mutual information maximisation for binary networks (CMIM, arXiv 2207.02970)."""

import math
from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers import tap_inputs
from fastbin.objectives import ranks
from fastbin.objectives.base import Scalars
from fastbin.objectives.cmim_bank import MemoryBank
from fastbin.objectives.cmim_taps import Tap, classifier_inputs, feature_count, find_taps
from fastbin.objectives.supervised import Supervised
from fastbin.ops.backend import widened
from fastbin.ops.critic import CriticForm, contrastive_loss, score_losses

Form = Literal["pooled", "literal", "teacher"]
LeaveOut = Literal["class", "image"]


class CMIM(Supervised):
    """The supervised loss plus `weight` times a contrastive loss between two views of each image.

    | form | the two views | embedding | negatives |
    |---|---|---|---|
    | pooled | each tap's mean after and before the sign | linear heads | banks, or the batch |
    | literal | each tap's whole activation after and before the sign | none | the batch |
    | teacher | the student's and the teacher's final features | linear heads | banks, or the batch |

    Args:
        example: A few prepared images, which show the taps' order and widths.
        bank_size: Slots in each bank. More than the training set has images are wasted. 0 takes the
            negatives from the batch.
        warmup: The share of the run over which the weight rises from 0, through `start_step`.
        taps: Patterns of layer names. None taps the last binary layer of each stage.
        beta: Each tap weighs this many times as much as the one before. The weights sum to 1.
        leave_out: What is no negative for an image: its whole class, or only itself.
        supervised: The keyword arguments of `Supervised`, among them the teacher.
    """

    current_weight: Tensor
    tap_weights: Tensor

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        *,
        form: Form = "pooled",
        weight: float = 0.1,
        warmup: float = 0.0,
        critic: CriticForm = "nce",
        tau: float = 0.1,
        taps: Sequence[str] | None = None,
        beta: float = 2.0,
        features: int = 128,
        train_heads: bool = True,
        bank_size: int = 0,
        bank_momentum: float = 0.5,
        negatives: int = 4096,
        leave_out: LeaveOut = "class",
        **supervised: Any,
    ) -> None:
        super().__init__(model, **supervised)
        for kind, name, choices in (
            ("CMIM form", form, Form),
            ("critic", critic, CriticForm),
            ("leave_out", leave_out, LeaveOut),
        ):
            if name not in get_args(choices):
                raise unknown_choice(kind, name, get_args(choices))
        if form == "teacher" and taps:
            raise FastbinError("The teacher form reads the final features: --cmim-taps needs --cmim-form pooled.")
        if form == "literal":
            bank_size = 0
        if self.mixup and (bank_size or form == "teacher"):
            raise FastbinError(
                "Blended images have no row in a memory bank: with --mixup, CMIM needs "
                "--cmim-bank-size 0 and the pooled or literal form."
            )
        self.form, self.weight, self.warmup = form, weight, warmup
        self.critic, self.tau, self.negatives, self.leave_out = critic, tau, negatives, leave_out
        self.taps = [] if form == "teacher" else find_taps(model, example, taps)
        widths = self._view_widths(example)
        self.heads = nn.ModuleList(nn.Linear(width, features) for width in widths).requires_grad_(train_heads)
        self.bank = MemoryBank(len(widths), bank_size, features, bank_momentum) if bank_size else None
        self.log_partition = 0.0 if form == "literal" else log_partition(features, tau)
        depths = torch.arange(max(len(self.taps), 1))
        self.register_buffer("tap_weights", (depths * math.log(beta)).softmax(0), persistent=False)
        self.register_buffer("current_weight", torch.tensor(weight), persistent=False)

    def start_step(self, step: int, steps: int) -> None:
        super().start_step(step, steps)
        if self.warmup:
            self.current_weight.fill_(self.weight * min(1, step / (self.warmup * steps)))

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        if self.form == "teacher":
            loss, scalars, views = self._run_beside_teacher(batch)
            by_tap = self._embedded_losses(views, batch)
        else:
            with tap_inputs([tap.layer for tap in self.taps]) as inputs:
                loss, scalars = super().forward(batch)
            read = Tap.whole_views if self.form == "literal" else Tap.pooled_views
            images = len(batch["labels"])
            pairs = [read(tap, calls[-1], images) for tap, calls in zip(self.taps, inputs, strict=True)]
            if self.form == "literal":
                by_tap = self._literal_losses(pairs, batch)
            else:
                by_tap = self._embedded_losses([pair[side] for side in (0, 1) for pair in pairs], batch)
        contrastive = (by_tap * self.tap_weights).sum()
        scalars = {"cross_entropy": loss} | scalars | {"cmim": contrastive}
        return loss + self.current_weight * contrastive, scalars

    def _view_widths(self, example: Tensor) -> list[int]:
        """The inputs of the heads: every tap's first view, then every tap's second."""
        if self.form != "teacher":
            return [tap.channels for tap in self.taps] * 2 if self.form == "pooled" else []
        if self.teacher is None:
            raise FastbinError("CMIM's teacher form needs a --teacher.")
        adapted = self.teacher.adapt(example)
        return [feature_count(self.model, example), feature_count(self.teacher.model, adapted)]

    def _run_beside_teacher(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars, list[Tensor]]:
        assert self.teacher is not None
        with classifier_inputs(self.model) as student, classifier_inputs(self.teacher.model) as teacher:
            loss, scalars = super().forward(batch)
            if not teacher:  # distillation, if it is on, has run the teacher already
                self.teacher(batch["images"])
        return loss, scalars, [widened(student[-1]), widened(teacher[-1])]

    def _embedded_losses(self, views: list[Tensor], batch: dict[str, Any]) -> Tensor:
        """For each tap, the sum over both directions: each view against the other view's keys."""
        with torch.autocast(views[0].device.type, enabled=False):
            projected = [head(view) for head, view in zip(self.heads, views, strict=True)]
            anchors = F.normalize(torch.stack(projected), dim=-1)
        # The banks are kept in this order too, so that bank g holds the keys of the anchors g.
        others = anchors.roll(len(views) // 2, 0)
        if self.bank is None:
            positives, rows = others, None
            keys = ranks.gather_with_gradient(others.transpose(0, 1)).transpose(0, 1)
            key_ids = ranks.gather(self._ids(batch))
        else:
            positives, rows = self.bank.recall(batch["indices"], others), self.bank.draw(self.negatives)
            keys = self.bank.embeddings
            key_ids = self.bank.labels if self.leave_out == "class" else self.bank.owners
        losses = contrastive_loss(
            anchors,
            positives,
            keys,
            temperature=self.tau,
            form=self.critic,
            ids=(self._ids(batch), key_ids),
            rows=rows,
            log_partition=self.log_partition,
        )
        if self.bank is not None and self.training:
            self.bank.update(batch["indices"], batch["labels"], others, positives)
        return losses.mean(1).view(2, -1).sum(0)

    def _literal_losses(self, pairs: list[tuple[Tensor, Tensor]], batch: dict[str, Any]) -> Tensor:
        """For each tap, binary activations against real ones.

        An activation has far more features than the batch has images, so the scores are the small tensor
        here, and one plain product beats streaming.
        """
        products = []
        for anchors, real in pairs:
            keys = ranks.gather_with_gradient(real)
            # Scaled within the product, whose plain sum can pass float16's largest number.
            scale = 1 / (self.tau * anchors.shape[1])
            products.append(torch.addmm(anchors.new_zeros(()), anchors, keys.T, beta=0, alpha=scale))
        scores, ids = widened(torch.stack(products)), self._ids(batch)
        positive = scores.diagonal(ranks.rank() * len(ids), 1, 2)
        left_out = ids[:, None] == ranks.gather(ids)
        return score_losses(positive, scores, left_out, self.critic == "nce", self.log_partition)[0].mean(1)

    def _ids(self, batch: dict[str, Any]) -> Tensor:
        return batch["labels" if self.leave_out == "class" else "indices"]


def log_partition(features: int, tau: float) -> float:
    """log E[exp(<a, b> / tau)] for independent unit vectors, from the series of 0F1(features / 2; 1 / 4tau²).

    The released code estimates this on its first batch, against a bank that is still random. The exact
    value needs no state, and no agreement between ranks.
    """
    order = torch.arange(math.ceil(1 / tau) + 20, dtype=torch.float64)
    terms = -order * math.log(4 * tau**2) - (order + 1).lgamma() - (order + features / 2).lgamma()
    return terms.logsumexp(0).item() + math.lgamma(features / 2)
