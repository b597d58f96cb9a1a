"""The contrastive critic, forward and backward, leaving out each anchor's own class."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.micro.case import Case, Work, with_compiled
from bench.peers.critic import dense_critic, gathered_critic
from bench.tasks import OURS, Settings
from fastbin.ops.critic import contrastive_loss

TAU, CLASSES = 0.1, 100
MOST_GATHERED_BYTES = 2**32


def critic_inputs(settings: Settings, batch: int, count: int, features: int, gathers: bool) -> tuple[Tensor, ...]:
    device = settings.device
    anchors, positives, keys = (
        F.normalize(torch.randn(rows, features, device=device), dim=1) for rows in (batch, batch, count)
    )
    ids, key_ids = (torch.randint(CLASSES, (rows,), device=device) for rows in (batch, count))
    inputs = anchors.requires_grad_(), positives, keys.to(settings.dtype), ids, key_ids
    if not gathers:
        return inputs
    # Each anchor reads the same negatives in an order of its own, so the losses are the same.
    rows = torch.rand(batch, count, device=device).argsort(1)
    return *inputs, inputs[2].float(), key_ids[rows] != ids[:, None], rows


def critic_case(settings: Settings, form: Any, batch: int, count: int, features: int) -> Case:
    def ours(anchors: Tensor, positives: Tensor, keys: Tensor, ids: Tensor, key_ids: Tensor, *_: Tensor) -> Tensor:
        return contrastive_loss(anchors, positives, keys, temperature=TAU, form=form, ids=(ids, key_ids))

    def dense(*inputs: Tensor) -> Tensor:
        return dense_critic(inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], TAU, form)

    def gathered(*inputs: Tensor) -> Tensor:
        return gathered_critic(inputs[0], inputs[1], inputs[5], inputs[6], inputs[7], TAU, form)

    gathers = form == "nce" and 4 * batch * count * features <= MOST_GATHERED_BYTES
    contenders: dict[str, Any] = {OURS: lambda: ours, "eager": lambda: dense}
    return Case(
        "Critic, forward and backward",
        f"{form}, {batch}x{count}x{features}",
        partial(critic_inputs, settings, batch, count, features, gathers),
        with_compiled(settings, contenders, gathers) | ({"gather": lambda: gathered} if gathers else {}),
        Work(features * (settings.dtype.itemsize * count + 12 * batch), 4 * batch * count * features),
        backward=True,
    )


def critic_cases(settings: Settings) -> Iterator[Case]:
    full = [(256, 16384, 128), (4096, 65536, 128), (200, 10000, 96)]
    for shape in settings.sized(full, [(128, 4096, 128)], [(4, 32, 16)]):
        for form in ("nce", "softmax"):
            yield critic_case(settings, form, *shape)
