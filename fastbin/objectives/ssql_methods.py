"""The self-supervised methods that SSQL stacks on: their heads, their targets and their losses.

Embeddings are tensors of shape (views, batch, features).
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.errors import FastbinError
from fastbin.models.examples import Arguments
from fastbin.objectives import ranks
from fastbin.ops.backend import widened
from fastbin.ops.critic import contrastive_loss

Encoder = Callable[[Arguments], Tensor]
Views = Sequence[Arguments]


def unit_length(embeddings: Tensor) -> Tensor:
    """Each vector along the last axis scaled to length 1, in float32 or wider."""
    return F.normalize(widened(embeddings), dim=-1)


class Method(nn.Module):
    """How embeddings of two views of the same images make a loss."""

    momentum: float | None = None
    """Decay of the averaged encoder that makes the targets; None if the trained encoder makes them."""

    def make_projector(self, features: int) -> nn.Sequential:
        """The map from the backbone's `(batch, features)` to one view's embeddings."""
        raise NotImplementedError

    def loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of `embeddings` against `targets`, both `(views, batch, features)`.

        The targets get no gradient, unless they are the very same tensor and the method wants it.
        """
        raise NotImplementedError

    def embed(self, encoder: Encoder, views: Views) -> Tensor:
        """The views' embeddings. Each view has its own pass, and so its own batch statistics."""
        return torch.stack([encoder(view) for view in views])

    def embed_targets(self, averaged_encoder: Encoder, views: Views) -> Tensor:
        """The averaged encoder's embeddings, in the shape that `embed` gives."""
        return self.embed(averaged_encoder, views)

    def remember(self, targets: Tensor) -> None:
        """Called with a batch's float targets, after its losses."""


class SimSiam(Method):
    """A predictor maps each view's embedding onto the other's (Chen and He, 2021)."""

    def __init__(self, width: int = 2048, predictor_width: int = 2048) -> None:
        super().__init__()
        self.width = width
        self.predictor = nn.Sequential(*_hidden(width, predictor_width), nn.Linear(predictor_width, width))

    def make_projector(self, features: int) -> nn.Sequential:
        return nn.Sequential(
            *_hidden(features, self.width),
            *_hidden(self.width, self.width),
            nn.Linear(self.width, self.width, bias=False),
            nn.BatchNorm1d(self.width, affine=False),
        )

    def loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        predictions = unit_length(torch.stack([self.predictor(view) for view in embeddings]))
        return -(predictions * unit_length(targets.detach()).flip(0)).sum(-1).mean()


class BYOL(SimSiam):
    """SimSiam with targets from an averaged encoder (Grill et al., 2020)."""

    def __init__(self, width: int = 2048, predictor_width: int = 2048, momentum: float = 0.99) -> None:
        super().__init__(width, predictor_width)
        self.momentum = momentum


class Contrastive(Method):
    def __init__(self, width: int, features: int, temperature: float) -> None:
        super().__init__()
        self.width, self.features, self.temperature = width, features, temperature

    def make_projector(self, features: int) -> nn.Sequential:
        return nn.Sequential(
            nn.Linear(features, self.width), nn.ReLU(inplace=True), nn.Linear(self.width, self.features)
        )


class MoCo(Contrastive):
    """MoCo v2: the first view picks the second's key out of a queue of earlier keys (Chen et al., 2020).

    If a query and its key were normalised over the same images, batch statistics would give the match away.
    So the keys of the whole batch are dealt out in turn to `key_groups` groups, or to one for each process if
    there are more of those. The batch comes shuffled, so dealing is as good as a random split.
    """

    queue: Tensor
    position: Tensor

    def __init__(
        self,
        width: int = 2048,
        features: int = 256,
        temperature: float = 0.2,
        momentum: float = 0.999,
        queue_size: int = 4096,
        key_groups: int = 4,
    ) -> None:
        super().__init__(width, features, temperature)
        self.momentum, self.key_groups = momentum, key_groups
        self.register_buffer("queue", unit_length(torch.randn(queue_size, features)))
        self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def embed(self, encoder: Encoder, views: Views) -> Tensor:
        return encoder(views[0])[None]

    def embed_targets(self, averaged_encoder: Encoder, views: Views) -> Tensor:
        rank, world = ranks.rank(), ranks.world_size()
        count = views[1].batch_size
        images = _rows(views[1], lambda rows: ranks.gather(rows)[rank::world])
        groups = max(1, min(self.key_groups // world, count // 2))
        dealt = [_rows(images, lambda rows, first=first: rows[first::groups].clone()) for first in range(groups)]  # type: ignore[misc]
        parts = [averaged_encoder(group) for group in dealt]
        keys = parts[0].new_empty(count, self.features)
        for group, part in enumerate(parts):
            keys[group::groups] = part
        in_batch_order = ranks.gather(keys[None]).transpose(0, 1).flatten(0, 1)
        return in_batch_order.chunk(world)[rank][None]

    def loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        queries, keys = unit_length(embeddings[0]), unit_length(targets[0])
        return contrastive_loss(queries, keys, self.queue, temperature=self.temperature).mean()

    def remember(self, targets: Tensor) -> None:
        keys = ranks.gather(unit_length(targets[0]))
        if len(keys) > len(self.queue):
            raise FastbinError(f"MoCo's queue of {len(self.queue)} keys is shorter than a batch of {len(keys)}.")
        rows = (self.position + torch.arange(len(keys), device=keys.device)) % len(self.queue)
        self.queue.index_copy_(0, rows, keys)
        self.position.add_(len(keys))


class SimCLR(Contrastive):
    """Each embedding picks its other view out of all the others in the batch (Chen et al., 2020).

    Against separate targets, as in SSQL-NCE, each view's embeddings are paired with the other's targets.
    """

    def __init__(
        self, width: int = 2048, features: int = 256, temperature: float = 0.5, all_ranks: bool = True
    ) -> None:
        super().__init__(width, features, temperature)
        self.all_ranks = all_ranks

    def loss(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        pairs = unit_length(embeddings)[None]
        if targets is not embeddings:
            pairs = torch.stack([pairs[0], unit_length(targets.detach()).flip(0)], dim=1)
        keys = ranks.gather_with_gradient(pairs.movedim(2, 0)).movedim(0, 2) if self.all_ranks else pairs
        samples = torch.arange(keys.shape[2], device=keys.device)
        own = samples.view(-1, pairs.shape[2])[ranks.rank() if self.all_ranks else 0]
        return contrastive_loss(
            pairs.flatten(1, 2),
            pairs.flip(1).flatten(1, 2),
            keys.flatten(1, 2),
            temperature=self.temperature,
            ids=(own.repeat(2), samples.repeat(2)),
        ).mean()


METHODS: dict[str, type[Method]] = {"simsiam": SimSiam, "byol": BYOL, "moco": MoCo, "simclr": SimCLR}


def _rows(view: Arguments, choose: Callable[[Tensor], Tensor]) -> Arguments:
    """`choose` applied to each argument that has a row for each image."""
    count = view.batch_size
    return view.map(lambda tensor: choose(tensor) if tensor.shape[:1] == (count,) else tensor)


def _hidden(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
