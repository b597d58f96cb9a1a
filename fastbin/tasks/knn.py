"""Classification by the nearest training features: a check on an encoder that needs no training."""

import torch
import torch.nn.functional as F
from torch import Tensor

SIMILARITIES_AT_ONCE = 2**25


def knn_scores(
    queries: Tensor,
    bank: Tensor,
    bank_labels: Tensor,
    classes: int,
    k: int = 200,
    temperature: float = 0.1,
    skip: int = 0,
) -> Tensor:
    """Class scores, (queries, classes): the k nearest vote with weight exp(cosine / temperature).

    The `skip` very nearest have no vote: 1 leaves out the query itself, if it is in the bank.
    """
    bank = F.normalize(bank.float(), dim=1)
    scores = []
    with torch.autocast(bank.device.type, enabled=False):
        for chunk in queries.split(max(1, SIMILARITIES_AT_ONCE // len(bank))):
            cosines, nearest = (F.normalize(chunk.float(), dim=1) @ bank.T).topk(min(k + skip, len(bank)))
            nearest, votes = nearest[:, skip:], (cosines[:, skip:] / temperature).softmax(1)
            scores.append(votes.new_zeros(len(chunk), classes).scatter_add_(1, bank_labels[nearest], votes))
    return torch.cat(scores)
