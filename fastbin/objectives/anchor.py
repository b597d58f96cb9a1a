"""A frozen copy of a pretrained backbone, which keeps further pretraining from undoing what it knows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fastbin.layers.derived import safe_copy
from fastbin.models import full_precision
from fastbin.objectives.ssql_methods import Views
from fastbin.ops.backend import widened


class Anchor(nn.Module):
    """The model as it is now, in float and in evaluation mode. `weight` is that of its term in the loss."""

    def __init__(self, model: nn.Module, weight: float) -> None:
        super().__init__()
        self.model = safe_copy(model).requires_grad_(False).eval()
        self.weight = weight

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def drifts(self, views: Views, passes: list[list[Tensor]], features: Callable[[Any], Tensor]) -> Tensor:
        """For each pass, 1 less the mean cosine between its features and the copy's: `(passes,)`.

        A pass has `(batch, features)` for the first view or for both.
        """
        with torch.no_grad(), full_precision(self.model):
            first = widened(torch.cat([features(view.call(self.model)) for view in views[: len(passes[0])]]))
        # What all images share would bring every cosine near 1.
        mean = first.mean(0)
        moved = widened(torch.stack([torch.cat(each) for each in passes]))
        return 1 - F.cosine_similarity(moved - mean, first - mean, dim=-1).mean(1)


@contextmanager
def stored_statistics(model: nn.Module) -> Iterator[None]:
    """Normalise as in evaluation. Statistics of augmented views would move the features before any weight moves."""
    norms = [norm for norm in model.modules() if isinstance(norm, _BatchNorm) and norm.training]
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True
