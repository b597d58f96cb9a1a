"""A classifier's score on a validation split."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastbin.data.batches import Batches
from fastbin.errors import FastbinError
from fastbin.objectives import ranks
from fastbin.training.confusion import Confusion


@torch.no_grad()
def evaluate_classifier(
    model: Callable[[Tensor], Tensor], batches: Batches, confusion: Confusion | None = None
) -> dict[str, Any]:
    """top1 and top5 in percent, the mean cross-entropy, and the samples of all ranks. Set eval mode first.

    `model` maps prepared images to logits (N, classes). This rank's answers are also counted into `confusion`.
    """
    sums = []
    for raw in batches.epoch(0):
        batch = batches.prepare(raw)
        logits, labels = model(batch["images"]).float(), batch["labels"]
        if confusion is not None:
            confusion.add(logits, labels)
        is_first = logits.argmax(1) == labels  # topk breaks ties in another way
        in_five = is_first | (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1)
        has_answer = ~logits.isnan().any(1)
        losses = F.cross_entropy(logits, labels, reduction="none")
        sums.append(torch.stack([is_first & has_answer, in_five & has_answer, losses, torch.ones_like(losses)]).sum(1))
    own = torch.stack(sums).cpu().double().sum(0) if sums else torch.zeros(4, dtype=torch.float64)
    top1, top5, loss, samples = map(sum, zip(*ranks.gather_objects(own.tolist()), strict=True))
    if not samples:
        raise FastbinError("The validation split has no images.")
    return {
        "top1": 100 * top1 / samples,
        "top5": 100 * top5 / samples,
        "loss": loss / samples,
        "samples": int(samples),
    }
