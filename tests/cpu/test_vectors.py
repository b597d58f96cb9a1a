import numpy as np
import pytest
import torch
from numba import float32, int8, int32

from fastbin.kernels.cpu import vectors as v
from fastbin.kernels.cpu.target import BYTE_OFFSET, LANES
from fastbin.kernels.cpu.threads import parallel
from fastbin.kernels.cpu.tracing import inline

WIDTH, ROWS = 2 * LANES, 3


@parallel
def products(task, left, right, out, depth):
    sums = v.zeros(int32, WIDTH, ROWS)
    for k in range(depth):
        codes = v.column(v.pointer(left, int32), task * ROWS * depth + k, depth, ROWS)
        sums = v.dot_bytes(sums, codes, v.load(v.pointer(right, int32), k * WIDTH, WIDTH))
    v.store_rows(out, task * ROWS * WIDTH, WIDTH, sums)


@pytest.mark.parametrize("extreme", [None, -128, 127])
def test_byte_products_are_exact_on_several_threads(extreme):
    left = torch.randint(-128, 128, (5 * ROWS, 7, 4)) if extreme is None else torch.full((5 * ROWS, 7, 4), 127)
    right = torch.randint(-128, 128, (7, WIDTH, 4)) if extreme is None else torch.full((7, WIDTH, 4), extreme)
    out, before = torch.empty(5 * ROWS, WIDTH, dtype=torch.int32), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        products(5, (left + BYTE_OFFSET).to(torch.uint8), right.to(torch.int8), out, 7)
    finally:
        torch.set_num_threads(before)
    assert torch.equal(out.long(), torch.einsum("rkb,kwb->rw", left + BYTE_OFFSET, right))


@inline
def leaky(x, slope):
    return v.select(x >= 0, x, x * slope)


@parallel
def mixture(_, x, count, floats, halves, codes, words, square):
    row = v.load(x, 0, WIDTH, count)
    v.store(floats, 0, 1 - leaky(row, 0.25) / 2, count)
    v.store(floats, WIDTH, v.exp(row))
    v.store(floats, 2 * WIDTH, v.convert(v.from_bits(v.to_bits(~(row < 0)), WIDTH), float32))
    floats[3 * WIDTH], floats[3 * WIDTH + 1] = v.total(row), v.largest(v.absolute(row))
    v.store(halves, 0, v.to_bfloat16(row), count)
    pairs = v.load(v.pointer(halves, int32), 0, LANES)
    v.store(floats, 4 * WIDTH, v.dot_bfloat16(v.zeros(float32, LANES), pairs, pairs))
    v.store(codes, 0, v.convert(v.round_even(v.minimum(row, 3.0)), int8), count)
    v.store(words, 0, v.popcount(v.lane_numbers(WIDTH)))
    v.store_rows(square, 0, LANES, v.transpose(v.load_rows(square, 0, LANES, LANES, LANES)))


@pytest.mark.parametrize("count", [0, 1, LANES + 1, WIDTH, WIDTH + 9])
def test_lane_operations_match_torch_and_stop_at_the_tail(count):
    x = 10 * torch.randn(WIDTH)
    inside = torch.arange(WIDTH) < count
    row = x * inside
    floats, halves = torch.full((5, WIDTH), 7.0), torch.zeros(WIDTH, dtype=torch.bfloat16)
    codes, words = torch.zeros(WIDTH, dtype=torch.int8), np.zeros(WIDTH, np.int32)
    square = torch.randn(LANES, LANES)
    turned = square.T.clone()
    mixture(1, x, count, floats, halves, codes, words, square)
    assert torch.equal(floats[0], torch.where(inside, 1 - torch.nn.functional.leaky_relu(x, 0.25) / 2, 7))
    torch.testing.assert_close(floats[1], row.exp(), rtol=3e-7, atol=0)
    assert torch.equal(floats[2], (row >= 0).float())
    torch.testing.assert_close(floats[3, :2], torch.stack([row.sum(), row.abs().max()]))
    assert torch.equal(halves, row.bfloat16())
    torch.testing.assert_close(floats[4, :LANES], halves.float().square().view(LANES, 2).sum(1))
    assert torch.equal(codes, row.clamp(max=3).round().to(torch.int8))
    assert words.tolist() == [lane.bit_count() for lane in range(WIDTH)]
    assert torch.equal(square, turned)
