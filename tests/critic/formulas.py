"""The critic as the papers write it, one anchor at a time and in probabilities: an oracle for the tests."""

import math

import torch


def anchor_loss(positive, negatives, form, partition=1.0):
    """From exp(score / temperature) of one positive and of the negatives that were not left out."""
    if form == "softmax":
        return -torch.log(positive / (positive + negatives.sum()))
    noise = partition * max(len(negatives), 1)
    return -torch.log(positive / (positive + noise)) - torch.log(noise / (negatives + noise)).sum()


def critic(anchors, positives, keys, *, temperature, form, ids=None, rows=None, log_partition=0.0):
    if anchors.ndim > 2:
        options = {"temperature": temperature, "form": form, "ids": ids, "rows": rows}
        groups = zip(anchors, positives, keys, strict=True)
        return torch.stack([critic(*group, log_partition=log_partition, **options) for group in groups])
    rows = torch.arange(len(keys), device=keys.device) if rows is None else rows
    scores = anchors @ keys.T
    losses = []
    for index, (anchor, positive) in enumerate(zip(anchors, positives, strict=True)):
        kept = rows if ids is None else rows[ids[1][rows] != ids[0][index]]
        terms = (anchor @ positive / temperature).exp(), (scores[index][kept] / temperature).exp()
        losses.append(anchor_loss(*terms, form, math.exp(log_partition)))
    return torch.stack(losses)
