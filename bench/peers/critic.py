"""The contrastive critic in plain PyTorch. Both forms give one loss for each anchor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.peers.ssql import at_least_fp32


def losses_of_scores(positive: Tensor, negatives: Tensor, kept: Tensor, form: str) -> Tensor:
    negatives = negatives.masked_fill(~kept, -torch.inf)
    if form == "softmax":
        return negatives.logsumexp(1).logaddexp(positive) - positive
    shift = kept.sum(1).clamp(min=1).to(positive.dtype).log()
    return F.softplus(shift - positive) + F.softplus(negatives - shift[:, None]).sum(1)


def dense_critic(
    anchors: Tensor, positives: Tensor, keys: Tensor, ids: Tensor, key_ids: Tensor, tau: float, form: str
) -> Tensor:
    """Negatives shared by the batch, scored by one product in the autocast dtype."""
    negatives = at_least_fp32(anchors @ keys.T) / tau
    return losses_of_scores((anchors * positives).sum(1) / tau, negatives, ids[:, None] != key_ids, form)


def gathered_critic(
    anchors: Tensor, positives: Tensor, keys: Tensor, kept: Tensor, rows: Tensor, tau: float, form: str
) -> Tensor:
    """The way of CMIM's released code: each anchor gathers its own `rows` of the bank, in float32."""
    with torch.autocast(anchors.device.type, enabled=False):
        negatives = torch.bmm(F.embedding(rows, keys), anchors[:, :, None])[:, :, 0] / tau
    return losses_of_scores((anchors * positives).sum(1) / tau, negatives, kept, form)
