"""A fused unit against the same modules called one by one."""

import copy
import dataclasses
import types

import pytest
import torch
from timm.models.resnet import BasicBlock, Bottleneck, ResNet, downsample_conv
from torch import nn
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

import fastbin
from fastbin.fusion.unit import Flow, Shortcut, Unit
from fastbin.fusion.walk import run_block
from fastbin.layers import batched_weights, batching, quantized_layers, tap_inputs, unfused
from fastbin.ops.quantize import encode_tensor
from fastbin.schemes import BINARY_SCHEMES

OUTPUTS = dataclasses.replace(fastbin.get_scheme("w4a4"), name="outputs", placement="outputs")
SCHEMES = [
    *BINARY_SCHEMES,
    "w1a1",
    "w3a5",
    "w8a8",
    "lsq-w4a4",
    "pact-w4a4",
    "dorefa-w2a2",
    "w4a32",
    "w32a4",
    OUTPUTS,
]


def tiny_resnet(scheme, block=BasicBlock, **options):
    model = ResNet(block, (1, 2, 1, 1), 5, channels=(16, 8, 8, 16), zero_init_last=False, **options)
    for name, parameter in fastbin.quantize(model, scheme).named_parameters():
        if parameter.dim() == 1 and "quantizer" not in name:
            nn.init.normal_(parameter, 0.5, 0.5)
    return model


def train_steps(model, batches, around=torch.enable_grad):
    """Outputs, and the gradients and state after them."""
    outputs, inputs = [], [batch.clone().requires_grad_() for batch in batches]
    for x in inputs:
        with around():
            outputs.append(model(x))
        weights = torch.arange(outputs[-1].numel()).view(outputs[-1].shape).cos()
        outputs[-1].backward(weights.to(outputs[-1]))
    return (
        outputs,
        [x.grad for x in inputs],
        {name: p.grad for name, p in model.named_parameters()},
        model.state_dict(),
    )


def assert_fused_equals_unfused(model):
    model = model.double()
    batches = torch.randn(2, 3, 3, 40, 36, dtype=torch.float64)
    twin = copy.deepcopy(model)
    assert_close(train_steps(model, batches), train_steps(twin, batches, unfused), rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: getattr(scheme, "name", scheme))
@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_a_whole_net_agrees_in_float64(scheme, block):
    assert_fused_equals_unfused(tiny_resnet(scheme, block))


@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
@pytest.mark.parametrize(
    "options",
    [
        {"block_args": {"attn_layer": "se"}},
        {"aa_layer": nn.AvgPool2d, "avg_down": True},
        {"act_layer": nn.SiLU},
        {"stem_type": "deep"},
    ],
)
def test_timm_variants_agree(scheme, options):
    model = tiny_resnet(scheme, **options).double()
    batches, twin = torch.randn(2, 3, 3, 64, 64, dtype=torch.float64), copy.deepcopy(model)
    assert_close(train_steps(model, batches), train_steps(twin, batches, unfused))


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_in_full_precision_a_fused_net_is_the_timm_net(block):
    original = tiny_resnet("float", block, block_args={"attn_layer": "se"}).double()
    model = fastbin.quantize(copy.deepcopy(original), "w4a4")
    batches = torch.randn(1, 3, 3, 40, 36, dtype=torch.float64)
    assert_close(
        train_steps(model, batches, lambda: fastbin.full_precision(model))[:3],
        train_steps(original, batches)[:3],
    )


@pytest.mark.parametrize("how", ["eval", "frozen class", "untracked", "cumulative"])
def test_other_kinds_of_batch_norm_agree(how):
    model = tiny_resnet(
        "w4a4", **({"norm_layer": lambda n, **_: FrozenBatchNorm2d(n)} if how == "frozen class" else {})
    )
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.training, norm.track_running_stats = how != "eval", how != "untracked"
            norm.momentum = None if how == "cumulative" else 0.1
    assert_fused_equals_unfused(model)


@pytest.mark.parametrize(
    "name",
    [
        "conv1",
        "bn1",
        "act1",
        "maxpool",
        "layer2",
        "layer2.0",
        "layer2.0.conv2",
        "layer2.0.bn1",
        "layer2.0.act2",
        "layer2.0.downsample",
    ],
)
def test_a_hook_is_called_and_what_it_returns_is_used(name):
    model = tiny_resnet("w4a4")
    model.get_submodule(name).register_forward_hook(lambda module, inputs, output: output.flip(3) * 2)
    assert_fused_equals_unfused(model)


@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
def test_a_second_consumer_of_an_activation_gets_its_gradient(scheme):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = tiny_resnet(scheme)

        def forward(self, x):
            with tap_inputs(quantized_layers(self.net).values()) as inputs:
                logits = self.net(x)
            return logits + sum(seen.square().mean() for (seen,) in inputs)

    assert_fused_equals_unfused(Tapped())


@pytest.mark.parametrize(
    "scheme", ["irnet", "reactnet", "bbg", "bnn", "rbnn", "w1a1", "w8a8", "lsq-w3a3", "dorefa-w2a2"]
)
def test_one_unit_on_the_kernels_agrees_with_its_modules(scheme, device):
    block = tiny_resnet(scheme).layer4[0].to(device, memory_format=torch.channels_last)
    twin = copy.deepcopy(block)

    class OneUnit(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.conv, self.norm, self.activation = block.conv2, block.bn2, block.act2
            self.gate, self.consumer = getattr(block, "gate2", None), copy.deepcopy(block.conv2).eval()

        def forward(self, x):
            unit = Unit(self.conv, self.norm, self.activation, Shortcut("unit", gate=self.gate))
            out, encoded = run_block(Flow(x), [unit], [Unit(self.consumer, nn.Identity())])
            if encoded is not None:
                assert torch.equal(encoded.codes, encode_tensor(out, encoded.encoding).codes)
            return out

    fused, plain = OneUnit(block), OneUnit(twin)
    batches = [torch.randn(3, 16, 9, 7, device=device).contiguous(memory_format=torch.channels_last) for _ in range(2)]
    for unit in (fused, plain):
        fastbin.calibrate(unit.consumer, batches, "minmax")
    with fastbin.use_backend("triton"):
        actual = train_steps(fused, batches)
    with fastbin.use_backend("torch"):
        expected = train_steps(plain, batches, unfused)
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
def test_batched_weights_change_nothing_but_the_launches(scheme, device, monkeypatch):
    from fastbin.kernels import weights

    spec = fastbin.get_scheme(scheme)
    convs = [fastbin.QuantConv2d(8, 8, size, weight=spec.weight, activation=None) for size in (3, 1, 3, 1, 1)]
    model = nn.Sequential(*convs).to(device)
    if scheme == "w4a4":
        fastbin.set_bits(convs[2], weight=2)
    twin, batches, launches = copy.deepcopy(model), torch.randn(1, 2, 8, 7, 7, device=device), []
    with fastbin.use_backend("triton"):
        expected = train_steps(twin, batches)
        launch = weights.launch
        monkeypatch.setattr(weights, "launch", lambda *args, **kwargs: (launches.append(1), launch(*args, **kwargs)))
        assert_close(train_steps(model, batches, lambda: batched_weights(model)), expected)
    assert len(launches) == 4  # two filter lengths, forward and backward
    assert all(conv.weight_source is None for conv in convs)


def test_set_bits_takes_effect_inside_batched_weights():
    layer, x = fastbin.QuantLinear(8, 4, activation=None), torch.randn(3, 8)
    with batched_weights(layer):
        before = layer(x)
        fastbin.set_bits(layer, weight=2)
        after = layer(x)
    assert torch.equal(after, layer(x))
    assert not torch.equal(after, before)


@pytest.mark.parametrize("scheme", ["irnet", "bbg", "w4a4"])
def test_nan_reaches_the_output(scheme, backend, device):
    stage = nn.Sequential(BasicBlock(8, 16, 2, downsample_conv(8, 16, 1, 2)))
    spec = dataclasses.replace(fastbin.get_scheme(scheme), overrides={"*": scheme})
    x = torch.randn(2, 8, 4, 4, device=device)
    fastbin.quantize(stage, spec).to(device)(x)
    x[0, 0, 1, 1] = torch.nan  # the strided shortcut skips this pixel
    assert stage.eval()(x)[0].isnan().any()


def test_a_block_whose_forward_was_replaced_is_called():
    model = tiny_resnet("w4a4")
    block = model.layer2[1]
    block.forward = types.MethodType(lambda self, x: type(self).forward(self, x).flip(3), block)
    assert_fused_equals_unfused(model)


def test_a_clamp_whose_bounds_round_stops_the_gradient():
    norm, consumer = (
        nn.BatchNorm2d(8).eval(),
        fastbin.QuantConv2d(8, 8, 1, activation=fastbin.get_scheme("irnet").activation),
    )
    x = torch.full((2, 8, 2, 2), 3.0, dtype=torch.bfloat16, requires_grad=True)
    unit = Unit(nn.Identity(), norm, nn.Hardtanh(-0.7, 0.7))
    run_block(Flow(x), [unit], [Unit(consumer, nn.Identity())]).value.sum().backward()
    assert not x.grad.any()


def test_small_layers_on_a_cpu_share_one_row_of_settings(monkeypatch):
    model, seen = nn.Sequential(*(fastbin.QuantConv2d(8, 8, 1, activation=None) for _ in range(2))), []
    quantize = batching.quantize_weight
    monkeypatch.setattr(batching, "quantize_weight", lambda *args: (seen.append(args[1].shape), quantize(*args))[1])
    with batched_weights(model):
        model(torch.randn(1, 8, 2, 2))
    assert seen == [(1, 1)]


def test_a_subclass_of_a_layer_runs_its_own_forward_inside_a_block():
    class Flipped(fastbin.QuantConv2d):
        def forward(self, input):
            return super().forward(input).flip(3)

    model = tiny_resnet("w4a4")
    model.layer2[1].conv2 = Flipped(8, 8, 3, padding=1)
    assert_fused_equals_unfused(model)


@pytest.mark.parametrize("scheme", ["w4a4", "irnet"])
def test_checkpointed_stages_get_the_same_gradients_on_the_cpus_kernels(scheme):
    stage = fastbin.create_model("resnet20_cifar", scheme).layer2
    twin = copy.deepcopy(stage)
    for _ in range(5):  # ranges look ahead at first
        x = torch.randn(8, 16, 16, 16, requires_grad=True)
        torch.utils.checkpoint.checkpoint(stage, x, use_reentrant=False).square().sum().backward()
        twin(x).square().sum().backward()
    torch.testing.assert_close([p.grad for p in stage.parameters()], [p.grad for p in twin.parameters()])
