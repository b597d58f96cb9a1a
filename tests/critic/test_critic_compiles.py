import re

import pytest
import torch

from fastbin.kernels.critic_tiles import split_stream, tile_sizes
from fastbin.ops.critic import contrastive_loss
from fastbin.ops.critic_views import pooled_views
from fastbin.ops.rules import make_grid
from tests.kernels.ahead_of_time import TARGETS, compile_launches

MATRIX_INSTRUCTIONS = {
    "sm_80": r"mma\.sync.*bf16",
    "sm_89": r"mma\.sync.*bf16",
    "sm_90": r"wgmma.*bf16",
    "gfx942": r"v_mfma.*bf16",
}


def step(groups, batch, keys, features, form, drawn=None, dtype=torch.bfloat16):
    """A bank's rows if `drawn` is given, else in-batch keys with their gradient."""
    anchors = torch.empty(groups, batch, features, requires_grad=True)
    bank = torch.empty(groups, keys, features, requires_grad=drawn is None)
    ids = torch.zeros(batch, dtype=torch.int64), torch.zeros(keys, dtype=torch.int64)
    rows = None if drawn is None else torch.arange(drawn)
    with torch.autocast("cpu", torch.bfloat16 if dtype == torch.float32 else dtype, dtype != torch.float32):
        losses = contrastive_loss(anchors, anchors, bank, temperature=0.1, form=form, ids=ids, rows=rows)
    losses.sum().backward()


def recipes():
    step(8, 256, 50000, 128, "nce", drawn=16384)
    step(1, 1024, 1024, 256, "softmax")
    tap = torch.empty(8, 56, 56, 64, dtype=torch.bfloat16, requires_grad=True).movedim(-1, 1)
    sum(pooled_views(tap, make_grid(torch.ones(1)), "sign_ede")).sum().backward()


def other_tiles():
    step(1, 4096, 65536, 128, "nce")
    step(1, 256, 256, 512, "nce")
    step(1, 256, 256, 128, "nce", dtype=torch.float32)


@pytest.mark.parametrize("target", TARGETS)
def test_critic_compiles_to_matrix_instructions(target):
    kernels = {kernel.name: kernel for kernel in compile_launches(recipes, target)}
    assert len(kernels) == 6
    for name in ("_stream_kernel", "_key_gradient_kernel"):
        assert re.search(MATRIX_INSTRUCTIONS[target], kernels[name].assembly)


@pytest.mark.parametrize("workload", [recipes, other_tiles])
def test_critic_does_not_spill_on_sm_90(workload):
    assert not [(kernel.name, kernel.spilled) for kernel in compile_launches(workload, "sm_90") if kernel.spilled]


@pytest.mark.parametrize(("groups", "batch", "negatives"), [(1, 256, 16384), (6, 256, 4096), (1, 4096, 65536)])
def test_a_batch_gives_every_multiprocessor_of_an_h100_work(groups, batch, negatives):
    sizes = tile_sizes(groups * batch, torch.empty(0, 128), torch.bfloat16)
    tiles = groups * batch // sizes["HELD"]
    splits, _ = split_stream(negatives, tiles, sizes["STREAMED"])
    assert 1.5 * 132 <= tiles * splits <= 2 * 132
