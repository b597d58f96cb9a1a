"""The contrastive methods and the evaluation on two real processes."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn

from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql_methods import MoCo, SimCLR
from fastbin.tasks.linear import LINEAR_DEMO, LinearConfig, linear_sweep
from tests.training.children import on_ranks


def gradients_and_queue(method, share):
    """A backbone without BatchNorm for SimCLR; MoCo's keys are normalised in the same groups either way."""
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(12, 8))
    backbone.num_features = 8
    objective = SelfSupervised(backbone, MoCo(8, 4, queue_size=20) if method == "moco" else SimCLR(8, 4))
    if method == "moco":
        objective.loss.averaged[0].append(nn.BatchNorm1d(8, affine=False))
    objective.double()
    views = torch.randn(2, 16, 3, 2, 2, dtype=torch.float64)[:, share]
    if method == "simclr with targets":
        embeddings = torch.stack([objective.loss.projector(backbone(view)) for view in views])
        loss = objective.loss.method.loss(embeddings, embeddings.detach().sin())
    else:
        loss, _ = objective({"images": views.flatten(0, 1)})
    loss.backward()
    gradients = torch.cat([p.grad.flatten() for p in objective.parameters() if p.requires_grad])
    return gradients, getattr(objective.loss.method, "queue", None)


CASES = ["simclr", "simclr with targets", "moco"]


def compare_with_one_large_batch():
    alone = [gradients_and_queue(method, slice(None)) for method in CASES]
    dist.init_process_group("gloo")
    for method, expected in zip(CASES, alone, strict=True):
        gradients, queue = gradients_and_queue(method, slice(8 * dist.get_rank(), 8 * dist.get_rank() + 8))
        dist.all_reduce(gradients)
        torch.testing.assert_close((gradients / 2, queue), expected)
    dist.destroy_process_group()


def test_gradients_and_queue_equal_those_of_one_large_batch():
    assert on_ranks(2, compare_with_one_large_batch) == [0, 0]


def probe(output):
    small = {"epochs": 2, "limit": 101, "val_limit": 51, "batch_size": 20, "width": 0.5}
    linear_sweep(LinearConfig(**LINEAR_DEMO | small, settings=("float", "w4a4"), output=output))


def test_linear_evaluation_does_not_depend_on_the_number_of_processes(tmp_path):
    probe(tmp_path / "one")
    assert on_ranks(2, probe, tmp_path / "two") == [0, 0]
    one, two = (json.loads((tmp_path / name / "result.json").read_text())["sweep"] for name in ("one", "two"))
    for setting in one:
        assert two[setting]["samples"] == 51
        assert two[setting]["loss"] == pytest.approx(one[setting]["loss"], rel=1e-3)
