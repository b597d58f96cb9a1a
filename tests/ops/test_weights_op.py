import pytest
import torch
from torch.testing import assert_close

from fastbin.ops.weights import FilterRule, quantize_weight
from tests.ops.helpers import leaf, on_both_backends

RULES = [
    FilterRule("round"),
    FilterRule("round", scale_gradient=True),
    FilterRule("sign_clip"),
    FilterRule("sign_clip", scaling="mean", scale_gradient=True),
    FilterRule("sign_identity", "center", "mean"),
    FilterRule("sign_ede", "standardize", "power_of_two", scale_gradient=True),
    FilterRule("sign_rbnn"),
    FilterRule("sign_poly", "standardize"),
]


def settings_for(how, count):
    if how.rule == "round":
        return (torch.arange(count) % 8 + 1)[:, None]
    return torch.tensor([[0.7, 1.4]])


def quantize_and_differentiate(weights, how, upstream, device):
    weight = leaf(weights, device)
    result = quantize_weight(weight, settings_for(how, len(weight)).to(device), how, torch.float32)
    result.value.backward(upstream.to(device))
    assert torch.equal(result.value, result.codes * result.scale[:, None])
    return result.codes, result.scale, weight.grad


@pytest.mark.parametrize("how", RULES, ids=str)
@pytest.mark.parametrize("length", [1, 9, 144, 1500])
def test_kernels_match_the_reference(how, length, device):
    weights, upstream = torch.randn(2, 19, length)
    weights[3], weights[4], weights[5, : length // 2] = 0, 0.25, -weights[5].abs().max()
    expected, actual = on_both_backends(lambda: quantize_and_differentiate(weights, how, upstream, device))
    assert torch.equal(actual[0], expected[0])
    assert_close(actual[1:], expected[1:], rtol=1e-4, atol=1e-5)
    assert actual[2].isfinite().all()


def test_min_max_passes_a_gradient_through_its_scale(backend, device):
    weight = leaf(torch.tensor([[1.5, -1.2, 0.5, 0.9, 0]]), device)
    value = quantize_weight(weight, torch.tensor([[2]], device=device), RULES[1], torch.float32).value
    value.sum().backward()
    assert value[0].tolist() == [1, -1, 0, 1, 0]
    assert weight.grad[0].tolist() == pytest.approx([2 / 3 * (1 + 0.2 - 0.5 + 0.1), 1, 1, 1, 1])


@pytest.mark.parametrize("how", RULES, ids=str)
def test_a_nan_weight_spoils_its_own_filter_only(how, backend, device):
    weights = torch.randn(3, 20, device=device)
    weights[1, 7] = torch.nan
    result = quantize_weight(weights, settings_for(how, 3).to(device), how, torch.float32)
    assert result.scale.isnan().tolist() == [False, True, False]
