"""Two processes against one that sees both halves of each batch."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fastbin.objectives import ranks
from fastbin.objectives.cmim import CMIM
from tests.cmim.nets import SIDE, make_batch, small_net
from tests.training.children import on_ranks

SETTINGS = {
    "banks": {"bank_size": 16},
    "capped banks": {"bank_size": 5, "leave_out": "image"},
    "in-batch": {},
    "literal": {"form": "literal", "leave_out": "image"},
}


def gradients_and_banks(options):
    torch.manual_seed(0)
    model = small_net("bnn", norm=lambda channels: nn.GroupNorm(1, channels))
    objective = CMIM(model, torch.zeros(2, 3, SIDE, SIDE), weight=1.0, features=8, **options).double()
    module = DistributedDataParallel(objective, broadcast_buffers=False) if dist.is_initialized() else objective
    for indices in (range(8), range(4, 12)):
        whole = make_batch(indices, torch.float64)
        share = {name: rows.chunk(ranks.world_size())[ranks.rank()] for name, rows in whole.items()}
        module(share)[0].backward()
    return [weight.grad for weight in objective.parameters()], objective.loss.bank and objective.loss.bank.state_dict()


def run_rank(folder):
    dist.init_process_group("gloo")
    results = {name: gradients_and_banks(each) for name, each in SETTINGS.items()}
    torch.save(results, folder / f"{ranks.rank()}.pt")
    dist.destroy_process_group()


def test_two_ranks_equal_one_large_batch(tmp_path):
    assert on_ranks(2, run_rank, tmp_path) == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = {name: gradients_and_banks(each) for name, each in SETTINGS.items()}
    torch.testing.assert_close(first, alone, rtol=1e-5, atol=1e-6)
