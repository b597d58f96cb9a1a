"""The multi-bit schemes against values worked out from their formulas in docs/schemes.md."""

import math
from dataclasses import replace

import pytest
import torch

import fastbin
from fastbin.models import no_decay, regularization
from tests.schemes.passes import close, input_pass, input_quantizer_of, layer_of, tensor, weight_pass

WEIGHTS = [[1.5, -1.2, 0.5, 0.9, 0.0]]


def test_min_max_weights_pass_a_gradient_through_their_scale():
    value, gradient = weight_pass(layer_of("w2a8", WEIGHTS))
    close(value, [1, -1, 0, 1, 0])
    close(gradient, [0.8 * 2 / 3, 1, 1, 1, 1])


def test_that_gradient_can_be_turned_off():
    scheme = fastbin.get_scheme("w2a8")
    plain = replace(scheme, weight=scheme.weight.with_options(scale_gradient=False))
    close(weight_pass(layer_of(plain, WEIGHTS))[1], [0, 1, 1, 1, 1])


def test_min_max_weights_have_a_scale_per_filter():
    value, _ = weight_pass(layer_of("w3a8", [[3.5, -3.5, 1.2], [0.35, -0.04, -0.16]]))
    close(value, [[3, -4, 1], [0.3, 0, -0.2]])


def test_one_bit_is_the_sign_times_the_mean_magnitude():
    layer = layer_of("w1a1", WEIGHTS)
    close(weight_pass(layer)[0], [0.82, -0.82, 0.82, 0.82, 0.82])
    close(input_pass(layer.input_quantizer, [-3, 0, 1, 2, -4])[0], [-2, 2, 2, 2, -2])


def test_one_bit_after_a_relu_is_0_or_twice_the_mean():
    close(input_pass(input_quantizer_of("w1a1", 4), [0, 0.5, 1.5, 2])[0], [0, 0, 2, 2])


def test_min_max_inputs_use_the_range_of_earlier_steps():
    quantizer = input_quantizer_of("w8a2", 5)
    close(input_pass(quantizer, [-1, -0.4, 0.6, 1.4, 2])[0], [-1, 0, 1, 1, 2])  # the first uses its own
    value, gradient = input_pass(quantizer, [-11, -1.4, 0.6, 2.4, 22])
    close(value, [-1, -1, 1, 2, 2])
    close(gradient, [0, 1, 1, 1, 0])  # the bounds are tested after rounding
    close(input_pass(quantizer, [-11, -0.9, 1.1, 3.1, 22])[0], [-2, 0, 2, 4, 4])  # a tenth of the way


def test_a_min_max_range_holds_0():
    close(input_pass(input_quantizer_of("w8a2", 3), [1.2, 2.2, 3])[0], [1, 2, 3])


def test_lsq_inputs_after_a_relu():
    quantizer = input_quantizer_of("lsq-w8a2", 5)
    x = tensor([[0.2, 0.7, 1.0, 0.1, 8.0]] * 2)
    step = 2 * 2.0 / math.sqrt(3)
    value, gradient = input_pass(quantizer, x, [1, 2, 3, 4, 5])
    close(value[0], [0, 0, 0, 0, 3 * step])
    close(gradient[0], [1, 2, 3, 4, 0])
    per_sample = -(0.2 + 2 * 0.7 + 3 * 1.0 + 4 * 0.1) / step + 5 * 3
    close(quantizer.step_change.grad, 2 * per_sample / math.sqrt(5 * 3))


def test_lsq_inputs_are_signed_if_the_first_batch_is_and_learn_from_there():
    quantizer = input_quantizer_of("lsq-w8a2", 4)
    quantizer(tensor([[-0.5, 0.5, 0.5, 0.5]]))  # a step of 1
    quantizer.step_change.data += 1
    value, gradient = input_pass(quantizer, [-9, -2.4, 1.2, 9])
    close(value, [-4, -2, 2, 2])
    close(gradient, [0, 1, 1, 0])
    close(quantizer.step_change.grad, (-2 + 0.2 + 0.4 + 1) / math.sqrt(4 * 1))


def test_lsq_weights_have_one_step_for_the_layer():
    layer = layer_of("lsq-w2a8", [[0.1, -0.3, 0.0], [1.2, -0.8, 0.6]])  # a step of 1
    value, gradient = weight_pass(layer)
    close(value, [[0, 0, 0], [1, -1, 1]])
    close(gradient, [[1, 1, 1], [0, 1, 1]])
    close(layer.weight_quantizer.step_change.grad, (-0.1 + 0.3 + 1 - 0.2 + 0.4) / math.sqrt(6))
    assert no_decay(layer) == {"weight_quantizer.step_change", "input_quantizer.step_change"}


@pytest.mark.parametrize("scheme", ["lsq-w3a3", "pact-w3a3"])
def test_learned_steps_stay_positive_at_a_huge_learning_rate(scheme):
    layer, x = layer_of(scheme, torch.randn(4, 8)), torch.randn(16, 8).double()
    optimizer = torch.optim.Adam(layer.parameters(), lr=100)
    for _ in range(10):
        optimizer.zero_grad()
        layer(x).square().mean().backward()
        optimizer.step()
        assert layer.input_quantizer.grid()[0, 0] > 0
        assert (layer.quantized_weight().scale > 0).all()
        assert layer(x).isfinite().all()


def test_pact_learns_its_level_from_the_clipped_inputs_and_a_penalty():
    layer = layer_of("pact-w8a2", torch.ones(1, 5))
    value, gradient = input_pass(layer.input_quantizer, [0, 2, 6, 11, 30], [1, 2, 3, 4, 5])
    close(value, [0, 10 / 3, 20 / 3, 10, 10])
    close(gradient, [1, 2, 3, 0, 0])
    close(layer.input_quantizer.clip.grad, 4 + 5)
    close(regularization(layer), 1e-4 * 10**2)
    assert regularization(layer_of("w8a2", torch.ones(1, 5))) is None


def test_signed_pact_keeps_to_its_bits_and_pulls_the_other_way_below():
    quantizer = input_quantizer_of("pact-w8a3", 81)
    value, _ = input_pass(quantizer, torch.linspace(-20, 20, 81), [1] + [0] * 80)
    close(value.unique(), torch.arange(-4, 4) * 10 / 3)
    close(quantizer.clip.grad, -4 / 3)


def test_dorefa_inputs():
    value, gradient = input_pass(input_quantizer_of("dorefa-w8a2", 6), [-0.1, 0, 0.2, 0.6, 1, 1.1])
    close(value, [0, 0, 1 / 3, 2 / 3, 1, 1])
    close(gradient, [0, 1, 1, 1, 1, 0])


def test_dorefa_weights():
    squashed = tensor([0.8, -0.6, 0.1, -0.2])
    value, gradient = weight_pass(layer_of("dorefa-w2a8", squashed.atanh()[None]))
    close(value, [1, -1, 1 / 3, -1 / 3])
    through_largest = tensor([squashed.sum() / 0.8**2, 0, 0, 0])
    close(gradient, (1 / 0.8 - through_largest) * (1 - squashed**2))


@pytest.mark.parametrize("family", ["", "lsq-", "pact-", "dorefa-"])
@pytest.mark.parametrize("bits", range(1, 9))
def test_b_bits_give_several_levels_and_at_most_2_to_the_b(family, bits):
    layer = layer_of(f"{family}w{bits}a{bits}", torch.randn(1, 4096))
    for values in (weight_pass(layer)[0], input_pass(layer.input_quantizer, 4 * torch.randn(4096))[0]):
        assert 2 ** (bits / 2) <= len(values.unique()) <= 2**bits
