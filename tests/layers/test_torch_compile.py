import copy

import pytest
import torch
from timm.models.resnet import BasicBlock, ResNet
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fastbin
from fastbin.models import frozen_ranges


def tiny_net(scheme, device):
    model = ResNet(
        BasicBlock,
        (1, 1, 1, 1),
        3,
        channels=(8, 8, 8, 8),
        stem_type="deep",
        stem_width=4,
        zero_init_last=False,
    )
    model.conv1 = nn.Conv2d(3, 8, 3, padding=1, bias=False)
    model.layer2 = model.layer3 = model.layer4 = nn.Sequential()
    return fastbin.quantize(model, scheme).to(device, memory_format=torch.channels_last)


def step(model, forward, x):
    y = forward(model, x)
    y.square().sum().backward()
    return y, [parameter.grad for parameter in model.parameters()], model.state_dict()


def batched_forward(model, x):
    with fastbin.batched_weights(model):
        return model(x)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("scheme", "backend_name"), [("irnet", "triton"), ("w4a4", "triton"), ("bnn", "torch")])
def test_a_net_compiles_to_one_graph_with_the_eager_results(scheme, backend_name, device):
    model, x = tiny_net(scheme, device), torch.randn(4, 3, 8, 8, device=device)
    twin = copy.deepcopy(model)
    compiled = torch.compile(batched_forward, fullgraph=True, backend="aot_eager")
    with fastbin.use_backend(backend_name):
        assert_close(step(model, compiled, x), step(twin, batched_forward, x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "scheme", ["xnor", "xnorpp", "rbnn", "reactnet", "bbg", "lsq-w4a4", "pact-w4a4", "dorefa-w2a2"]
)
def test_no_scheme_breaks_the_graph(scheme, device):
    block, x = tiny_net(scheme, device).layer1[0], torch.randn(2, 8, 4, 4, device=device, requires_grad=True)
    twin = copy.deepcopy(block)
    with fastbin.use_backend("triton"):
        assert_close(torch.compile(block, fullgraph=True, backend="eager")(x), twin(x))


def test_new_bits_need_no_new_graph(device):
    layer, x = fastbin.QuantLinear(16, 8).to(device), torch.randn(4, 16, device=device)
    fastbin.calibrate(layer, [x])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with frozen_ranges(layer), fastbin.use_backend("triton"):
        outputs = [compiled(x)]
        with torch.compiler.set_stance("fail_on_recompile"):
            for bits in (1, 3):
                fastbin.set_bits(layer, bits, bits)
                outputs.append(compiled(x))
                assert torch.equal(outputs[-1], layer(x))
    assert not torch.equal(outputs[1], outputs[2])


def test_every_op_passes_opcheck(device, monkeypatch):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "fastbin":
                calls.setdefault(op, tree_map_only(torch.Tensor, torch.clone, args))
            return op(*args, **(kwargs or {}))

    model = nn.Sequential(fastbin.QuantConv2d(3, 3, 1, weight=None), tiny_net("w4a4", device)).to(device)
    x = torch.randn(4, 3, 8, 8, device=device, requires_grad=True)
    with monkeypatch.context() as patch, fastbin.use_backend("triton"), Recorder():
        patch.setattr(torch.compiler, "is_compiling", lambda: True)  # eager calls skip the registered ops
        model(x).sum().backward()
    assert len(calls) == 15
    for op, args in calls.items():
        detached = tree_map_only(torch.Tensor, torch.detach, args)
        torch.library.opcheck(op, detached, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
def test_inductor_agrees_with_eager(scheme, device):
    block, x = tiny_net(scheme, device).layer1[0], torch.randn(4, 8, 6, 6, device=device)
    twin = copy.deepcopy(block)
    compiled = torch.compile(batched_forward, fullgraph=True)
    assert_close(step(block, compiled, x), step(twin, batched_forward, x), rtol=1e-3, atol=1e-4)
