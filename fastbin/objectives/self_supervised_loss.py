"""A backbone's heads, averaged encoder and loss under any of the methods in `ssql_methods`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.layers.derived import safe_copy
from fastbin.models import full_precision
from fastbin.models.examples import Arguments, evaluating, tensors_in
from fastbin.objectives import ranks
from fastbin.objectives.anchor import Anchor, stored_statistics
from fastbin.objectives.base import ModelLoss, Scalars
from fastbin.objectives.ssql_methods import Method, Views, unit_length

WATCHED_ROWS = 64
COLLAPSED_SPREAD = 0.05
COLLAPSED_DIRECTIONS = 1.2
_FEATURE_KEYS = ("pooler_output", "features", "embeddings", "last_hidden_state")


def feature_count(model: Any) -> int:
    """The width of a timm model's output without its classifier."""
    return getattr(model, "head_hidden_size", model.num_features)


def pooled_features(outputs: Any) -> Tensor:
    """`(batch, features)` from whatever a backbone returns.

    That is the entry of a dict whose key names features, or else the last float tensor with two or more
    dimensions. `(batch, tokens, features)` and `(batch, features, height, width)` are averaged.
    """
    if not isinstance(outputs, Tensor):
        named = outputs if isinstance(outputs, Mapping) else getattr(outputs, "__dict__", None)
        if named:
            outputs = [named[key] for key in _FEATURE_KEYS if named.get(key) is not None][:1] or dict(named)
        candidates = [each for each in tensors_in(outputs) if each.is_floating_point() and each.dim() >= 2]
        if not candidates:
            raise FastbinError("The model's output holds no features. Pass `features`, a function that picks them.")
        outputs = candidates[-1]
    if outputs.dim() <= 2:
        return outputs
    return outputs.mean(1) if outputs.dim() == 3 else outputs.flatten(2).mean(2)


class SelfSupervisedLoss(ModelLoss):
    """A plain method's loss on two views, through whatever quantizers the model has.

    Args:
        example: An input, which shows the width of the features. None takes that from a timm model.
        features: Maps the model's output to `(batch, features)`.
        anchor: Weight of a term that holds the features near those of the model as it is now. Its
            BatchNorm statistics then stay as they are. 0 is off.
    """

    variety: Tensor

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        example: Arguments | None = None,
        features: Callable[[Any], Tensor] = pooled_features,
        anchor: float = 0.0,
    ) -> None:
        super().__init__(model)
        self.method, self.features = method, features
        self.projector = method.make_projector(self._width(example))
        self.averaged = None
        if method.momentum is not None:
            self.averaged = safe_copy(nn.Sequential(model, self.projector)).requires_grad_(False)
        self.anchor = Anchor(model, anchor) if anchor else None
        self.register_buffer("variety", torch.tensor([1.0, WATCHED_ROWS]), persistent=False)

    def terms(self, views: Views) -> tuple[Tensor, Scalars]:
        """The loss of two views of a batch, and scalars to log."""
        embeddings, features = self._embed(views)
        targets = self._targets(embeddings, views)
        loss = self.method.loss(embeddings, targets)
        self._remember(targets)
        return self._anchored(loss, self._watch(embeddings), views, [features])

    @torch.no_grad()
    def update_average(self) -> None:
        """Move the averaged encoder of BYOL or MoCo one step towards the trained one."""
        if self.averaged is not None and self.method.momentum is not None:
            trained = [*self.model.parameters(), *self.projector.parameters()]
            torch._foreach_lerp_(list(self.averaged.parameters()), trained, 1 - self.method.momentum)  # type: ignore[arg-type]

    def warn_if_collapsed(self) -> None:
        """Warn if the last step's embeddings were all but equal. This waits for the device."""
        spread, directions = self.variety.tolist()
        if (spread < COLLAPSED_SPREAD or directions < COLLAPSED_DIRECTIONS) and ranks.rank() == 0:
            warnings.warn(
                f"The embeddings have collapsed: their spread is {spread:.3f} (healthy: near 1) along "
                f"{directions:.1f} directions. Try a lower learning rate or weight decay, or a larger batch, and "
                "check that the images differ.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _width(self, example: Arguments | None) -> int:
        if example is None:
            return feature_count(self.model)
        with evaluating(self.model), full_precision(self.model):
            features = self.features(example.call(self.model))
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != example.batch_size:
            found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise FastbinError(f"`features` must give one row for each of {example.batch_size} images, not {found}.")
        return features.shape[1]

    def _embed(self, views: Views) -> tuple[Tensor, list[Tensor]]:
        """The method's embeddings, and the backbone's features of each view that it used."""
        features: list[Tensor] = []

        def encode(view: Arguments) -> Tensor:
            features.append(self.features(view.call(self.model)))
            return self.projector(features[-1])

        with nullcontext() if self.anchor is None else stored_statistics(self.model):
            return self.method.embed(encode, views), features

    def _targets(self, embeddings: Tensor, views: Views) -> Tensor:
        if self.averaged is None:
            return embeddings
        backbone, projector = self.averaged
        with torch.no_grad():
            return self.method.embed_targets(lambda view: projector(self.features(view.call(backbone))), views)

    def _remember(self, targets: Tensor) -> None:
        if self.training:
            self.method.remember(targets)

    def _anchored(
        self, loss: Tensor, scalars: Scalars, views: Views, passes: list[list[Tensor]]
    ) -> tuple[Tensor, Scalars]:
        if self.anchor is None:
            return loss, scalars
        drifts = self.anchor.drifts(views, passes, self.features)
        return loss + self.anchor.weight * drifts.mean(), scalars | {"drift": drifts[0]}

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
