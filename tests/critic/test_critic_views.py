import pytest
import torch

from fastbin.ops.backend import use_backend
from fastbin.ops.critic_views import pooled_views
from fastbin.ops.quantize import fake_quantize
from fastbin.ops.rules import LEARNED_COLUMN, RULES, is_sign, make_grid


def grid_for(rule, channels):
    if rule == "sign_shifted":
        return make_grid(torch.ones(channels), shift=torch.randn(channels))
    if is_sign(rule):
        return make_grid(torch.ones(1), sharpness=0.5, gain=2.0)
    return make_grid(torch.tensor([0.75]), zero=0.0 if rule == "round_open" else -1.0, low=-1.0, high=0.0)


def separately(x, grid, rule):
    return fake_quantize(x, grid, rule).mean((2, 3)), x.mean((2, 3))


def assert_matches_separate_ops(x, rule, pool=pooled_views):
    grid = grid_for(rule, x.shape[1]).to(x.device)
    upstream = torch.randn(2, x.shape[1], len(x), device=x.device).mT

    def results(function, x, grid):
        leaves = [x.detach().requires_grad_(), grid.detach().requires_grad_(rule in LEARNED_COLUMN)]
        views = function(*leaves, rule)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        return [*views, *torch.autograd.grad(views, wanted, list(upstream.to(x.dtype)))]

    actual = results(pool, x, grid)
    with use_backend("torch"):
        expected = results(separately, x.double(), grid.double())
    torch.testing.assert_close(actual, [each.float() for each in expected])


@pytest.mark.parametrize("rule", RULES)
def test_every_rule(backend, device, rule):
    assert_matches_separate_ops(torch.randn(2, 5, 3, 4, device=device), rule)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 65, 1, 1), (2, 33, 13, 11)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_odd_shapes_in_either_layout(backend, device, shape, layout):
    x = torch.randn(shape, device=device).contiguous(memory_format=layout)
    assert_matches_separate_ops(x, "sign_shifted")


def test_half_precision_is_summed_in_float32(backend, device):
    x = torch.full((1, 2, 30, 30), 100.0, dtype=torch.float16, device=device)
    binary, real = pooled_views(x, grid_for("sign_ede", 2).to(device), "sign_ede")
    torch.testing.assert_close((binary, real), (torch.ones_like(binary), x[:, :, 0, 0].float()))


def test_views_compile_as_one_graph(backend, device):
    torch.compiler.reset()
    compiled = torch.compile(pooled_views, fullgraph=True, backend="aot_eager")
    assert_matches_separate_ops(torch.randn(2, 5, 3, 4, device=device), "sign_shifted", compiled)
