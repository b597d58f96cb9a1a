"""What a ResNet does differently where the kernels run: its stem's shape, and its layout inside."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fastbin
from fastbin.fusion import stem, walk
from fastbin.layers import tap_inputs, unfused
from fastbin.ops.geometry import Geometry, is_channels_last
from fastbin.ops.norm import Stem
from tests.layers.test_fused_unit import tiny_resnet, train_steps


@given(
    channels=st.integers(1, 4),
    window=st.integers(1, 8),
    padding=st.tuples(*[st.integers(0, 3)] * 4),
    size=st.tuples(st.integers(8, 13), st.integers(8, 13)),
)
def test_paired_pixels_give_the_same_convolution(channels, window, padding, size):
    images = torch.randn(2, *size, channels, dtype=torch.float64).movedim(-1, 1).requires_grad_()
    weight = torch.randn(5, channels, window, window, dtype=torch.float64, requires_grad=True)
    plain = Stem(images, weight, Geometry(2, 2, *padding))
    paired, results = stem.with_paired_pixels(plain), []
    assert paired.images.shape[1] == 8
    for form in (plain, paired):
        output = form.geometry.convolve(form.images, form.weight)
        results.append((output, torch.autograd.grad(output.square().sum(), (images, weight))))
    assert_close(*results)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(walk, "repays_fusing", lambda tensor: True)
    monkeypatch.setattr(stem, "uses_triton", lambda tensor: True)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_contiguous_net_runs_channels_last_inside_and_gives_the_same(channels, as_on_a_gpu):
    model = tiny_resnet("w4a4", in_chans=channels).double()
    batches, twin = torch.randn(2, 3, channels, 70, 67, dtype=torch.float64), copy.deepcopy(model)
    assert_close(train_steps(model, batches), train_steps(twin, batches, unfused))
    with tap_inputs([model.layer2[0].conv2]) as inputs:
        features = model.forward_features(batches[0])
    assert is_channels_last(inputs[0][0])
    assert features.is_contiguous()


def test_a_hook_sees_the_callers_layout(as_on_a_gpu):
    model, seen = fastbin.create_model("resnet20_cifar", scheme="irnet"), []
    model.layer2[1].register_forward_hook(lambda module, inputs, output: seen.append(output.view(2, -1)))
    model(torch.randn(2, 3, 8, 8))
    assert seen[0].shape == (2, 32 * 4 * 4)
