import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastbin.kernels.cpu.training import critic, depthwise
from fastbin.ops.critic import contrastive_loss, critic_forward
from tests.cpu_training.test_binary_products import convolutions


@given(case=convolutions(), zero=st.integers(-128, 127))
def test_depthwise_products_of_whole_numbers_are_exact(case, zero):
    shape, (_, channels, *window), geometry = case
    geometry, weight_shape = geometry._replace(groups=channels), [channels, 1, *window]
    size = geometry.output_size(shape, weight_shape)
    codes, weights = (torch.randint(-128, 128, each, dtype=torch.int8) for each in (shape, weight_shape))
    upstream, bias = torch.randint(-3, 4, (*shape[:2], *size)).float(), torch.randn(channels).round()
    levels, arguments = codes.double() - zero, list(geometry)
    out = depthwise.convolve_codes(codes, zero, weights, torch.ones(channels), bias, arguments, size, torch.float32)
    assert torch.equal(out.double(), geometry.convolve(levels, weights.double(), bias.double()))
    of_input = depthwise.input_gradient(upstream, weights.float(), arguments, list(shape))
    assert torch.equal(of_input.double(), geometry.input_gradient(upstream.double(), weights.double(), shape))
    of_weight = depthwise.weight_gradient(upstream, codes, zero, arguments, weight_shape)
    assert torch.equal(of_weight.double(), geometry.weight_gradient(upstream.double(), levels, weight_shape))


@pytest.mark.parametrize("keys", [1, 37, 64])
@pytest.mark.parametrize("classes", [None, 1, 5])
def test_the_critic_equals_its_reference(keys, classes):
    anchors, positives, bank = torch.nn.functional.normalize(torch.randn(3, 2, 70, 8), dim=-1)
    ids = (None, None) if classes is None else (torch.randint(classes, (70,)), torch.randint(classes, (keys,)))
    rest = torch.randint(70, (keys,)), *ids, 0.3, 10.0, True
    expected = critic_forward(False, anchors.double(), positives.double(), bank.double(), *rest, torch.float64)
    actual = critic.critic_forward(anchors, positives, bank, *rest, torch.float32)
    assert_close(actual, tuple(part.float() for part in expected), rtol=1e-5, atol=1e-4)


def test_a_cpu_has_no_limit_on_the_critics_features():
    anchors = torch.nn.functional.normalize(torch.randn(4, 600), dim=1)
    own, exact = (contrastive_loss(x, x, x, temperature=0.5, form="nce") for x in (anchors, anchors.double()))
    assert_close(own, exact.float())
