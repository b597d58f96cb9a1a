"""Whole IR-Net ResNets with CMIM against the plain-PyTorch peer, in float64."""

import pytest
import torch

import fastbin
from bench.peers import irnet
from bench.workloads import Workload, peer_name
from fastbin.models import start_epoch
from fastbin.objectives.cmim import CMIM
from tests.cmim.nets import make_batch


@pytest.mark.parametrize(("name", "side"), [("resnet20_cifar", 16), ("resnet18_cifar", 8), ("resnet18", 64)])
def test_losses_and_gradients_equal_the_peers(name, side):
    model = fastbin.create_model(name, scheme="irnet", num_classes=3)
    ours = CMIM(model, torch.zeros(2, 3, side, side), weight=0.8, bank_size=8).double()
    peer = irnet.CMIM(irnet.IRNet(name, 3), bank_size=8, weight=0.8).double()
    assert peer.log_partition == pytest.approx(ours.loss.log_partition, abs=0.01)
    peer.log_partition = ours.loss.log_partition
    peer.banks.copy_(ours.loss.bank.embeddings)
    weights = {peer_name(Workload("CMIM", name), key): weight for key, weight in ours.named_parameters()}
    assert weights.keys() == dict(peer.named_parameters()).keys()
    peer.load_state_dict(weights, strict=False)

    for epoch, indices in enumerate([range(4), range(2, 6)], start=1):
        start_epoch(model, epoch, 3)
        peer.net.start_epoch(epoch, 3)
        batch = make_batch(indices, torch.float64, side=side)
        losses = ours(batch)[0], peer(**batch)
        torch.testing.assert_close(*losses, rtol=1e-6, atol=0)
        actual = torch.autograd.grad(losses[0], list(weights.values()))
        expected = torch.autograd.grad(losses[1], [peer.get_parameter(key) for key in weights])
        for key, got, wanted in zip(weights, actual, expected, strict=True):
            assert (got - wanted).norm() <= 1e-5 * wanted.norm() + 1e-9, key
