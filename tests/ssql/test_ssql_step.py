"""One step in float64 against the plain-PyTorch peer, which shares no code with fastbin."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from bench.peers import ssql as peer
from fastbin import batched_weights, create_model
from fastbin.objectives.self_supervised import SelfSupervised
from fastbin.objectives.ssql import SSQL, Synergy
from fastbin.objectives.ssql_methods import BYOL, MoCo, SimCLR, SimSiam

METHODS = {
    "simsiam": lambda: SimSiam(24, 12),
    "byol": lambda: BYOL(24, 12),
    "moco": lambda: MoCo(24, 16, queue_size=24),
    "simclr": lambda: SimCLR(24, 16),
}
NETS = {
    "resnet18_cifar": lambda: create_model("resnet18_cifar", width=0.125, num_classes=0),
    "resnet20_cifar": lambda: create_model("resnet20_cifar", width=0.5, num_classes=0),
    "pooled stem": lambda: create_model("resnet18", layers=[1] * 4, channels=(8,) * 4, num_classes=0),
    "bottleneck": lambda: create_model("resnet50", layers=[1, 2, 1, 1], channels=(4,) * 4, num_classes=0),
}


def twins(method, net="resnet18_cifar", synergy=None):
    """fastbin's objective and the peer, with equal parameters and equal running statistics."""
    backbone = NETS[net]()
    theirs = peer.SSQL(deepcopy(backbone), method, 24, 12, contrastive_dim=16, queue_size=24).double()
    if synergy is None:
        ours = SelfSupervised(backbone, METHODS[method]()).double()
    else:
        ours = SSQL(backbone, METHODS[method](), synergy).double()
    with torch.no_grad():
        for mine, other in matching(ours, theirs, nn.Module.parameters):
            # The averaged encoder moves away from the trained one, and zero gains wake up.
            other.copy_(mine.add_(torch.randn_like(mine) * 0.05))
        if method == "moco":
            theirs.queue.copy_(ours.loss.method.queue)
    return ours, theirs


def matching(ours, theirs, tensors):
    pairs = [(ours.model, theirs.encoder.backbone), (ours.loss.projector, theirs.encoder.projector)]
    if hasattr(theirs, "predictor"):
        pairs.append((ours.loss.method.predictor, theirs.predictor))
    if ours.loss.averaged is not None:
        pairs.append((ours.loss.averaged, theirs.momentum_encoder))
    return [pair for mine, other in pairs for pair in zip(tensors(mine), tensors(other), strict=True)]


def running_statistics(module):
    return [buffer for name, buffer in module.named_buffers() if name.endswith(("_mean", "_var", "_tracked"))]


def assert_same_steps(ours, theirs, bits=None, size=8):
    """Two steps, so that the second sees the first one's ranges, queue and averaged encoder."""
    for step in range(2):
        images = torch.randn(32, 3, size, size, dtype=torch.float64) * (2 - step)
        ours.zero_grad()
        theirs.zero_grad()
        ours.start_step(step, 2)
        with batched_weights(ours.model):
            loss, _ = ours({"images": images})
        expected = theirs(*images.chunk(2), *(torch.tensor(bits(step)) if bits else ()))
        loss.backward()
        expected.backward()
        with torch.no_grad():
            ours.after_step()
        if ours.loss.averaged is not None:
            theirs.update_momentum_encoder()

        torch.testing.assert_close(loss, expected, rtol=1e-10, atol=1e-12)
        for mine, other in matching(ours, theirs, nn.Module.parameters):
            torch.testing.assert_close(mine, other, rtol=1e-12, atol=1e-14)
            torch.testing.assert_close(mine.grad, other.grad, rtol=1e-7, atol=1e-10)
            assert not mine.requires_grad or mine.grad.abs().max() > 0
        for mine, other in matching(ours, theirs, running_statistics):
            torch.testing.assert_close(mine, other, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_plain_step_equals_the_peer(method):
    assert_same_steps(*twins(method))


@pytest.mark.parametrize("method", METHODS)
def test_ssql_step_equals_the_peer(method):
    synergy = Synergy()
    assert_same_steps(*twins(method, synergy=synergy), bits=lambda step: synergy.bits(0, step))


@pytest.mark.parametrize(
    ("net", "bits", "size"),
    [("resnet20_cifar", (2, 4), 8), ("pooled stem", (3, 3), 16), ("bottleneck", (8, 8), 16)],
)
def test_placement_equals_the_peer_on_other_resnets(net, bits, size):
    synergy = Synergy(weight_bits=bits[:1], activation_bits=bits[1:])
    assert_same_steps(*twins("simsiam", net, synergy), bits=lambda step: bits, size=size)


def test_the_peers_weight_quantizer_gives_the_worked_example():
    weight = torch.tensor([[1.5, -1.2, 0.5, 0.9, 0]], requires_grad=True)
    quantized = peer.quantize_weight(weight, levels=3.0)
    quantized.sum().backward()
    assert quantized.tolist() == [[1, -1, 0, 1, 0]]
    torch.testing.assert_close(weight.grad, torch.tensor([[8 / 15, 1, 1, 1, 1]]))
