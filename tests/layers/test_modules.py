import copy
from dataclasses import replace

import pytest
import torch
from timm import layers as timm_layers
from timm.models.resnet import BasicBlock
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastbin
from fastbin import FastbinError, QuantConv2d, QuantLinear
from fastbin.fusion.epilogue import Tail, after_convolution
from fastbin.layers import quantize_layer

CONVS = {
    "same": lambda: nn.Conv2d(4, 6, (2, 4), padding="same", dilation=(1, 2)),
    "reflect": lambda: nn.Conv2d(4, 6, 3, 2, 1, padding_mode="reflect", groups=2),
    "tensorflow": lambda: timm_layers.Conv2dSame(4, 6, 3, 2),
    "standardised": lambda: timm_layers.StdConv2dSame(4, 6, 3, 2),
    "scaled": lambda: timm_layers.ScaledStdConv2d(4, 6, 3, gain_init=0.7),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", CONVS)
def test_a_quantized_layer_computes_what_its_original_did(kind, backend, device):
    original, x = CONVS[kind]().to(device), torch.randn(2, 4, 10, 9, device=device)
    layer = quantize_layer(copy.deepcopy(original))
    with fastbin.full_precision(layer):
        assert_close(layer(x), original(x))
    assert 0 < (layer(x) - original(x)).norm() < 0.02 * original(x).norm()


@pytest.mark.parametrize("shape", [(33,), (5, 33), (2, 3, 33), (2, 3, 4, 33), (0, 33)])
def test_a_linear_layer_takes_any_leading_dimensions(shape, backend, device):
    layer = QuantLinear(33, 7, weight=3, activation=5).to(device)
    x = torch.randn(shape, device=device, requires_grad=True)
    y = layer(x)
    weight = layer.quantized_weight().value.flatten(1)
    expected = nn.functional.linear(layer.eval().input_quantizer(x) if x.numel() else x, weight, layer.bias)
    assert_close(y, expected)
    upstream, leaves = torch.randn_like(y), [x, layer.weight, layer.bias]
    assert_close(torch.autograd.grad(y, leaves, upstream), torch.autograd.grad(expected, leaves, upstream))


def test_an_unbatched_image_and_an_in_place_activation_work():
    layer, x = QuantConv2d(3, 4, 3), torch.randn(3, 6, 6)
    layer(x).relu_().sum().backward()
    assert torch.equal(layer.eval()(x), layer(x[None])[0])
    assert layer.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("bias", [False, True])
def test_an_in_place_activation_may_follow_a_layer_on_pooled_features(bias, backend, device):
    layer, x = QuantConv2d(8, 4, 1, bias=bias).to(device), torch.randn(5, 8, 1, 1, device=device)
    fastbin.calibrate(layer, [x]).eval()
    actual, expected = (torch.autograd.grad(relu(layer(x)).sum(), layer.weight) for relu in (torch.relu_, torch.relu))
    assert_close(actual, expected)


def test_under_autocast_the_accumulators_stay_exact(backend, device):
    layer, x = QuantConv2d(64, 8, 3).to(device), torch.randn(2, 64, 5, 5, device=device, requires_grad=True)
    fastbin.calibrate(layer, [x])
    with torch.autocast(device.type, torch.float16):
        y = layer.eval()(x)
    assert torch.equal(y, layer(x).half())
    y.sum().backward()
    assert x.grad.dtype == layer.weight.grad.dtype == torch.float32


def test_backward_runs_on_the_backend_of_its_forward(device, monkeypatch):
    from fastbin.kernels import conv_backward

    launched = []
    monkeypatch.setattr(conv_backward, "launch", lambda kernel, *args, **kwargs: launched.append(kernel))
    with fastbin.use_backend("triton"):
        y = QuantLinear(4, 4).to(device)(torch.randn(2, 4, device=device, requires_grad=True))
    with fastbin.use_backend("torch"):
        y.sum().backward()
    assert len(launched) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_each_of_several_passes_with_its_own_range(reentrant):
    stage = nn.Sequential(BasicBlock(4, 4), BasicBlock(4, 4))
    model = fastbin.quantize(stage, replace(fastbin.get_scheme("w3a3"), overrides={"*": "w3a3"})).double()
    twin = copy.deepcopy(model)
    for _ in range(2):
        views = [(torch.randn(2, 4, 5, 5).double() * gain).requires_grad_() for gain in (1, 4, 2)]
        sum(checkpoint(model, x, use_reentrant=reentrant).square().sum() for x in views).backward()
        sum(twin(x).square().sum() for x in views).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_what_would_be_silently_wrong_is_refused(backend, device):
    x = torch.randn(2, 4, 5, 5, device=device, requires_grad=True)
    with pytest.raises(FastbinError, match="second derivative"):
        torch.autograd.grad(QuantConv2d(4, 4, 1).to(device)(x).sum(), x, create_graph=True)
    with pytest.raises(FastbinError, match="does not fit its branch"):
        after_convolution(Tail(nn.BatchNorm2d(4).to(device), shortcut=x), x[:, :, 1:])
    with pytest.raises(FastbinError, match="past the limit"):
        QuantLinear(150528, 1, activation=None).to(device)(torch.ones(1, 150528, device=device))


def test_bad_arguments_are_named():
    with pytest.raises(FastbinError, match="Nearest: 8"):
        QuantLinear(4, 4, weight=9)
    with pytest.raises(FastbinError, match="takes 3 channels"):
        QuantConv2d(3, 4, 3)(torch.randn(1, 5, 6, 6))
    with pytest.raises(FastbinError, match="Conv3d"):
        quantize_layer(nn.Conv3d(2, 2, 1))
    with pytest.raises(FastbinError, match="Nearest: triton"), fastbin.use_backend("trition"):
        pass
    with pytest.raises(FastbinError, match="float64"), fastbin.use_backend("triton"):
        QuantLinear(4, 4).double()(torch.randn(2, 4).double())
