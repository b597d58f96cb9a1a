"""Contrastive mutual information maximisation (CMIM, arXiv 2207.02970), as a term to add to any loss."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor, nn

from fastbin.errors import FastbinError, unknown_choice
from fastbin.layers.base import tapped
from fastbin.models.examples import Arguments, arguments_of, unwrapped
from fastbin.objectives import ranks
from fastbin.objectives.base import ModelLoss
from fastbin.objectives.cmim_bank import MemoryBank
from fastbin.objectives.cmim_taps import Tap, classifier_inputs, classifier_width, find_taps
from fastbin.ops.backend import widened
from fastbin.ops.critic import CriticForm, contrastive_loss, score_losses

Form = Literal["pooled", "literal", "teacher"]
LeaveOut = Literal["class", "image"]

WEIGHT, TEACHER_WEIGHT = 0.1, 3.2


class _LastInput:
    """What a layer was last given."""

    def __init__(self) -> None:
        self.value: Tensor | None = None
        self.has_graph = False

    def append(self, x: Tensor) -> None:
        self.value, self.has_graph = x, torch.is_grad_enabled()


@dataclass
class _Pass:
    """What `watch` saw."""

    inputs: list[_LastInput]
    wants_gradient: bool
    batch_sizes: list[int] = field(default_factory=list)
    features: list[list[Tensor]] = field(default_factory=list)
    """In the teacher form: the student's, then the teacher's."""


class CMIMLoss(ModelLoss):
    """A contrastive loss between two views of each image, read from inside a binary network.

        cmim = fastbin.CMIMLoss(model, example)
        with cmim.watch():
            outputs = model(images)
        loss = my_loss(outputs) + cmim()

    It holds its heads and banks, and not the model: give `cmim.parameters()` to the optimizer too.

    Args:
        model: Any module with one-bit activations, whatever it returns.
        example: An input or a loader's batch: a tensor, tuple, list or dict. It shows the layers' order.
        form: The two views. "pooled": each tap's mean after and before the sign. "literal": each tap's whole
            activation after and before the sign, with no heads or banks. "teacher": the inputs of the model's
            and the teacher's classifiers. None is "teacher" if there is one, else "pooled".
        teacher: A model to call inside `watch` too. `teacher_example` is its input, if not `example`.
        weight: Multiplies the result. None is 0.1, or 3.2 in the teacher form.
        warmup: The share of the run over which the weight rises from 0, through `start_step`.
        critic: "nce" (the paper's) or "softmax" (InfoNCE), at the temperature `tau`.
        taps: Patterns of layer names. None taps the last binary layer of each stage.
        beta: Each tap weighs this many times as much as the one before. The weights sum to 1.
        features: Width of the embeddings.
        train_heads: Whether the linear maps to them learn. None is yes, but for the teacher form.
        bank_size: Rows in each memory bank, at best one for each training image. 0 takes the negatives from
            the batch. `negatives` rows are drawn for a step, and `bank_momentum` of a row survives its update.
        leave_out: What is no negative for an image: its whole class, if labels are given, or only itself.
    """

    current_weight: Tensor
    tap_weights: Tensor

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        *,
        form: Form | None = None,
        teacher: nn.Module | None = None,
        teacher_example: Any = None,
        weight: float | None = None,
        warmup: float = 0.0,
        critic: CriticForm = "nce",
        tau: float = 0.1,
        taps: Sequence[str] | None = None,
        beta: float = 2.0,
        features: int = 128,
        train_heads: bool | None = None,
        bank_size: int = 0,
        bank_momentum: float = 0.5,
        negatives: int = 4096,
        leave_out: LeaveOut = "class",
    ) -> None:
        super().__init__(unwrapped(model))
        form = form or ("pooled" if teacher is None else "teacher")
        for kind, name, choices in (
            ("CMIM form", form, Form),
            ("critic", critic, CriticForm),
            ("leave_out", leave_out, LeaveOut),
        ):
            if name not in get_args(choices):
                raise unknown_choice(kind, name, get_args(choices))
        if not (min(tau, beta, features, negatives) > 0 and bank_size >= 0 and 0 <= bank_momentum <= 1):
            raise FastbinError(
                "CMIM needs tau, beta, features and negatives above 0, a bank_size of 0 or more, "
                "and a bank_momentum from 0 to 1."
            )
        self.form, self.warmup = form, warmup
        self.weight = (TEACHER_WEIGHT if form == "teacher" else WEIGHT) if weight is None else float(weight)
        self.critic, self.tau, self.negatives, self.leave_out = critic, tau, negatives, leave_out
        self.taps: list[Tap] = []
        self._classified: list[nn.Module] = []
        inputs = _input_of(self.model, example)
        if form == "teacher":
            if teacher is None or taps:
                raise FastbinError("CMIM's teacher form needs a teacher, and reads its final features, not taps.")
            teacher = unwrapped(teacher)
            self._classified = [self.model, teacher]
            taught = _input_of(teacher, example if teacher_example is None else teacher_example)
            widths = [classifier_width(self.model, inputs), classifier_width(teacher, taught)]
        else:
            self.taps = find_taps(self.model, inputs, taps)
            widths = [tap.channels for tap in self.taps] * 2 if form == "pooled" else []
        # Every tap's first view, then every tap's second.
        self.heads = nn.ModuleList(nn.Linear(width, features) for width in widths)
        self.heads.requires_grad_(form != "teacher" if train_heads is None else train_heads)
        self.bank = MemoryBank(len(widths), bank_size, features, bank_momentum) if bank_size and widths else None
        self.log_partition = 0.0 if form == "literal" else log_partition(features, tau)
        depths = torch.arange(max(len(self.taps), 1))
        self.register_buffer("tap_weights", (depths * math.log(beta)).softmax(0), persistent=False)
        self.register_buffer("current_weight", torch.tensor(self.weight), persistent=False)
        self._seen: _Pass | None = None
        self.join_model()

    def __str__(self) -> str:
        source = ", ".join(tap.name for tap in self.taps) or "the final features"
        negatives = "negatives from the batch"
        if bank := self.bank:
            drawn, megabytes = min(self.negatives, bank.size), bank.embeddings.nbytes / 1e6
            negatives = f"{drawn:,} negatives from banks of {bank.size:,} rows ({megabytes:,.0f} MB)"
        return f"CMIM, {self.form} form, weight {self.weight:g}, on {source}; {negatives}."

    def start_step(self, step: int, steps: int) -> None:
        """Set the weight for `step` (from 0) of `steps`. Only a warm-up needs it."""
        if self.warmup:
            self.current_weight.fill_(self.weight * min(1, step / (self.warmup * steps)))

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Record the forward pass inside, for the next call. Of several passes the last one counts."""
        self._seen = None
        seen = _Pass([_LastInput() for _ in self.taps], self.training and torch.is_grad_enabled())

        def count(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.batch_sizes.append(Arguments(args, kwargs).batch_size)

        with tapped([tap.layer for tap in self.taps], seen.inputs), ExitStack() as hooks:
            seen.features = [hooks.enter_context(classifier_inputs(model)) for model in self._classified]
            if self.taps and all(tap.rows > 1 for tap in self.taps) and not torch.compiler.is_compiling():
                hooks.enter_context(self.model.register_forward_pre_hook(count, with_kwargs=True))
            yield
        self._seen = seen

    def forward(self, indices: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        """The weighted loss of the watched pass, a scalar. In training mode it also updates the banks.

        Args:
            indices: `(B,)`, each image's row in the training set. Banks need them.
            labels: `(B,)` classes. Without them every other image is a negative.
        """
        return self.current_weight * self.unweighted(indices, labels)

    def unweighted(self, indices: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        """`forward` without the weight. A pass serves one call of either."""
        seen, self._seen = self._seen, None
        if seen is None:
            raise FastbinError("Run the model inside `with cmim.watch():` before each call of the loss.")
        if self.bank is not None and indices is None:
            raise FastbinError("Memory banks need each image's row in the training set: cmim(indices, labels).")
        device = self.tap_weights.device
        indices, labels = _whole_numbers("indices", indices, device), _whole_numbers("labels", labels, device)
        views = self._views(seen, [len(given) for given in (indices, labels) if given is not None])
        images = len(views[0])
        if any(given is not None and len(given) != images for given in (indices, labels)):
            raise FastbinError(f"CMIM needs one index and one label for each of the {images} images.")
        if indices is None:
            indices = torch.arange(images, device=device) + ranks.rank() * images
        if self.form == "literal":
            by_tap = self._literal_losses(views, indices if labels is None or self.leave_out == "image" else labels)
        else:
            by_tap = self._embedded_losses(views, indices, labels)
        return (by_tap * self.tap_weights).sum()

    def _views(self, seen: _Pass, counts: list[int]) -> list[Tensor]:
        """Every tap's first view, then every tap's second, each with a row for each image."""
        if self.form == "teacher":
            if not all(seen.features):
                raise FastbinError("CMIM's teacher form needs both the model and the teacher called inside `watch`.")
            student, teacher = seen.features
            return [widened(student[-1]), widened(teacher[-1].detach())]
        inputs = []
        for tap, last in zip(self.taps, seen.inputs, strict=True):
            if last.value is None:
                raise FastbinError(f"{tap.name} did not run inside `watch`. Call the model there, or choose `taps`.")
            if seen.wants_gradient and not last.has_graph:
                raise FastbinError(
                    f"{tap.name} ran without gradients, so CMIM cannot train it. Give gradient checkpointing "
                    "use_reentrant=False, or choose other `taps`."
                )
            inputs.append(last.value)
        fewest_rows = min(len(x) // tap.rows for tap, x in zip(self.taps, inputs, strict=True))
        plain = [len(x) for tap, x in zip(self.taps, inputs, strict=True) if tap.rows == 1]
        images = (plain[:1] + counts + seen.batch_sizes[-1:] + [fewest_rows])[0]
        read = Tap.whole_views if self.form == "literal" else Tap.pooled_views
        binary, real = zip(*(read(tap, x, images) for tap, x in zip(self.taps, inputs, strict=True)), strict=True)
        return [*binary, *real]

    def _embedded_losses(self, views: list[Tensor], indices: Tensor, labels: Tensor | None) -> Tensor:
        """For each tap, the sum over both directions: each view against the other view's keys."""
        with torch.autocast(views[0].device.type, enabled=False):
            projected = [head(view.to(head.weight)) for head, view in zip(self.heads, views, strict=True)]  # type: ignore[arg-type]
            anchors = F.normalize(torch.stack(projected), dim=-1)
        # The banks are kept in this order too, so that bank g holds the keys of the anchors g.
        others = anchors.roll(len(views) // 2, 0)
        classes = labels if self.leave_out == "class" else None
        ids = indices if classes is None else classes
        if self.bank is None:
            positives, rows = others, None
            keys = ranks.gather_with_gradient(others.transpose(0, 1)).transpose(0, 1)
            key_ids = ranks.gather(ids)
        else:
            # Outside training, indices are of other images than the bank's.
            positives = self.bank.recall(indices, others) if self.training else others
            rows, keys = self.bank.draw(self.negatives), self.bank.embeddings
            key_ids = self.bank.owners if classes is None else self.bank.labels
        losses = contrastive_loss(
            anchors,
            positives,
            keys,
            temperature=self.tau,
            form=self.critic,
            ids=(ids, key_ids),
            rows=rows,
            log_partition=self.log_partition,
        )
        if self.bank is not None and self.training:
            self.bank.update(indices, labels, others, positives)
        return reduce(losses.mean(1), "(direction tap) -> tap", "sum", direction=2)

    def _literal_losses(self, views: list[Tensor], ids: Tensor) -> Tensor:
        """For each tap, binary activations against real ones.

        An activation has far more features than the batch has images, so the scores are the small tensor
        here, and one plain product beats streaming.
        """
        products = []
        for anchors, real in zip(views[: len(self.taps)], views[len(self.taps) :], strict=True):
            keys = ranks.gather_with_gradient(real)
            # Scaled within the product, whose plain sum can pass float16's largest number.
            scale = 1 / (self.tau * anchors.shape[1])
            products.append(torch.addmm(anchors.new_zeros(()), anchors, keys.T, beta=0, alpha=scale))
        scores = widened(torch.stack(products))
        positive = scores.diagonal(ranks.rank() * len(ids), 1, 2)
        left_out = ids[:, None] == ranks.gather(ids)
        return score_losses(positive, scores, left_out, self.critic == "nce", self.log_partition)[0].mean(1)


def _input_of(model: nn.Module, example: Any) -> Arguments:
    return arguments_of(model, example, labelled=True).to(model)


def _whole_numbers(name: str, given: Any, device: torch.device) -> Tensor | None:
    if given is None:
        return None
    numbers = given if isinstance(given, Tensor) else torch.tensor(given)
    if numbers.dim() != 1 or numbers.is_floating_point():
        raise FastbinError(
            f"CMIM's {name} are one whole number for each image, not {numbers.dtype} of shape {list(numbers.shape)}. "
            "Labels that are no classes can be left out."
        )
    return numbers.to(device, torch.int64)


def log_partition(features: int, tau: float) -> float:
    """log E[exp(<a, b> / tau)] for independent unit vectors, from the series of 0F1(features / 2; 1 / 4tau²).

    The released code estimates this on its first batch, against a bank that is still random. The exact
    value needs no state, and no agreement between ranks.
    """
    order = torch.arange(math.ceil(1 / tau) + 20, dtype=torch.float64)
    terms = -order * math.log(4 * tau**2) - (order + 1).lgamma() - (order + features / 2).lgamma()
    return terms.logsumexp(0).item() + math.lgamma(features / 2)
