"""Real processes, joined by gloo. Assertions in a rank show as its exit code."""

import signal
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastbin.errors import FastbinError
from fastbin.objectives import ranks
from fastbin.objectives.base import Objective
from fastbin.training import TrainStep, start
from fastbin.training.processes import create_accelerator
from tests.training.children import on_ranks
from tests.training.toy import (
    VALIDATION,
    ToyBatches,
    ToyConfig,
    assert_same_run,
    rows,
    saved_step,
    signal_at,
    toy_model,
    train_toy,
)

CONFIG = ToyConfig(scheme="w4a4", accumulate=2)


def forbid_writes_under(folder):
    def audit(event, args):
        if event in ("open", "os.mkdir", "os.rename", "os.truncate", "os.remove"):
            assert not str(args[0]).startswith(str(folder)), f"another rank than the first used {args[0]}"

    sys.addaudithook(audit)


def train_and_compare_ranks(config):
    if start(config).rank:
        forbid_writes_under(config.output)
    result, objective = train_toy(config, change=lambda objective: objective.queue.add_(ranks.rank()))
    first, *others = ranks.gather_objects(objective.state_dict())
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    assert result.metrics["samples"] == VALIDATION


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two ranks")
    assert on_ranks(2, train_and_compare_ranks, replace(CONFIG, output=folder)) == [0, 0]
    return folder


def test_two_ranks_follow_one_processs_schedule_and_it_can_take_over(unbroken, tmp_path):
    train_toy(replace(CONFIG, output=tmp_path))
    schedules = [[(row["step"], row["lr"]) for row in rows(run, "train")] for run in (unbroken, tmp_path)]
    assert schedules[0] == schedules[1]
    on_two = rows(unbroken, "val")[-1]
    on_one = train_toy(replace(CONFIG, output=unbroken, resume=True))[0].metrics
    assert (on_one["top1"], on_one["loss"]) == pytest.approx((on_two["top1"], on_two["loss"]))


def signal_the_last_rank(config):
    before = signal_at(signal.SIGTERM, 1, 1) if start(config).rank else None
    train_toy(config, before=before, change=lambda objective: objective.queue.add_(ranks.rank()))


def test_a_signal_to_one_rank_stops_all_and_resuming_is_exact(unbroken, tmp_path):
    config = replace(CONFIG, output=tmp_path, resume=True)
    assert on_ranks(2, signal_the_last_rank, config) == [128 + signal.SIGTERM] * 2
    assert saved_step(tmp_path) == 7
    assert on_ranks(2, train_and_compare_ranks, config) == [0, 0]
    for part in (tmp_path, unbroken):  # one process may have evaluated `unbroken` again
        train_toy(replace(config, output=part))
    assert_same_run(tmp_path, unbroken)


def meet_errors_together(folder):
    def spoil(epoch, position, batch):
        if ranks.rank() == 1 and position == 2:
            batch["images"].fill_(torch.nan)

    with pytest.raises(FastbinError, match="--batch-size 15 cannot be shared evenly by 2"):
        train_toy(replace(CONFIG, output=folder, batch_size=15))
    with pytest.raises(FastbinError, match="at step 3, first in the input batch"):
        train_toy(replace(CONFIG, output=folder), before=spoil)
    with pytest.raises(FastbinError, match="already holds a run"):
        train_toy(replace(CONFIG, output=folder))


def test_an_error_on_one_rank_ends_all_with_the_same_message(tmp_path):
    assert on_ranks(2, meet_errors_together, tmp_path) == [0, 0]


class InBatchContrast(Objective):
    def forward(self, batch):
        anchors, keys = self.model(batch["images"]), self.model(batch["images"].flip(-1))
        own = torch.arange(len(anchors)) + ranks.rank() * len(anchors)
        return F.cross_entropy(anchors @ ranks.gather_with_gradient(keys).T, own), {}


def contrastive_update():
    process = start(ToyConfig(batch_size=12))
    objective = InBatchContrast(toy_model(norm=nn.Identity))
    before = [weight.detach().clone() for weight in objective.parameters()]
    config = ToyConfig(lr=100, weight_decay=0)
    step = TrainStep(objective, lambda batch: batch, config, process.device, create_accelerator())
    step(next(ToyBatches(batch_size=12).epoch(0)))
    return [weight.detach() - old for weight, old in zip(objective.parameters(), before, strict=True)]


def use_the_collectives(folder):
    torch.save(contrastive_update(), folder / str(ranks.rank()))
    assert ranks.gather_objects([1] * ranks.rank()) == [[], [1], [1, 1]]
    assert ranks.gather(torch.tensor([ranks.rank()])).tolist() == [0, 1, 2]


def test_contrastive_gradients_on_three_ranks_equal_one_large_batch(tmp_path):
    assert on_ranks(3, use_the_collectives, tmp_path) == [0, 0, 0]
    expected = contrastive_update()
    assert min(change.abs().max() for change in expected) > 1e-3
    for rank in "012":
        torch.testing.assert_close(torch.load(tmp_path / rank), expected)
