"""CMIM's memory banks: a running embedding of each training image, for every tap and view."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.objectives import ranks

EMPTY = -1


class MemoryBank(nn.Module):
    """`groups` banks of unit vectors that share their slots: image i lives in slot i mod `size`.

    In a bank smaller than the training set, an image takes its slot over from the last one that held it.
    """

    embeddings: Tensor
    owners: Tensor
    labels: Tensor

    def __init__(self, groups: int, size: int, features: int, momentum: float) -> None:
        super().__init__()
        self.size, self.momentum = size, momentum
        # Its own generator makes every rank start alike, however the ranks were seeded.
        start = torch.randn(groups, size, features, generator=torch.Generator().manual_seed(0))
        self.register_buffer("embeddings", start.div_(start.norm(dim=-1, keepdim=True)))
        self.register_buffer("owners", torch.full((size,), EMPTY))
        self.register_buffer("labels", torch.full((size,), EMPTY))

    def draw(self, count: int) -> Tensor | None:
        """`count` distinct slots, each as likely as any other; None for all of them.

        One slot comes from each of `count` stretches of the bank, turned by a random angle. Unlike a
        permutation this needs no sort, and its cost does not grow with the bank.
        """
        if count >= self.size:
            return None
        edges = torch.arange(0, (count + 1) * self.size, self.size, device=self.owners.device) // count
        draws = torch.randint(2**62, (count + 1,), device=edges.device)
        return (edges[:-1] + draws[:-1] % edges.diff() + draws[-1]) % self.size

    def recall(self, indices: Tensor, fresh: Tensor) -> Tensor:
        """The stored rows of the images `indices` `(B,)`, as `(groups, B, features)`.

        `fresh`, of that shape, stands in for those that the bank lacks.
        """
        slots = indices % self.size
        held = self.owners[slots] == indices
        return torch.where(held[:, None], self.embeddings.index_select(1, slots), fresh.detach())

    @torch.no_grad()
    def update(self, indices: Tensor, labels: Tensor | None, fresh: Tensor, recalled: Tensor) -> None:
        """Store each image's `recalled` rows moved towards `fresh`, and its label. Every rank stores every rank's."""
        labels = torch.full_like(indices, EMPTY) if labels is None else labels
        rows = F.normalize(torch.lerp(fresh, recalled, self.momentum), dim=-1)
        indices, labels, rows = (
            ranks.gather(indices),
            ranks.gather(labels),
            ranks.gather(rows.transpose(0, 1)),
        )
        slots = indices % self.size
        # Images that share a slot all write the last one's values, so a race on a GPU changes nothing.
        positions = torch.arange(len(slots), device=slots.device, dtype=torch.int32)  # MPS cannot reduce int64
        claims = positions.new_empty(self.size).scatter_reduce_(0, slots, positions, "amax", include_self=False)
        winners = claims[slots]
        self.embeddings.index_copy_(1, slots, rows[winners].transpose(0, 1))
        self.owners.index_copy_(0, slots, indices[winners])
        self.labels.index_copy_(0, slots, labels[winners])
