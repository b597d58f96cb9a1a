"""Each peer computes what fastbin computes: whole steps in float64, and the libraries' arithmetic."""

import ast
from dataclasses import replace

import pytest
import torch

from bench import workloads
from bench.peers.critic import dense_critic, gathered_critic
from bench.peers.libraries import LIBRARIES
from bench.peers.minmax import Rounding
from bench.rows import ROOT
from bench.workloads import Workload
from fastbin.ops.critic import contrastive_loss

CPU = torch.device("cpu")


def test_no_peer_imports_fastbin():
    for file in (ROOT / "bench" / "peers").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            for name in names:
                assert not name.startswith(("fastbin", "bench")) or name.startswith("bench.peers"), file.name


def assert_same_steps(workload, rounding=Rounding, steps=2):
    """Gates, shifts and gains are moved off their neutral values. A second step has running ranges."""
    ours, peer = workloads.objective(workload).double(), workloads.peer_loss(workload, rounding).double()
    pairs = [
        (weight, peer.get_parameter(workloads.peer_name(workload, name))) for name, weight in ours.named_parameters()
    ]
    with torch.no_grad():
        for own, theirs in pairs:
            theirs.copy_(own.add_(0.1 * torch.randn_like(own)) if own.ndim == 1 else own)
    for number in range(steps):
        batch = workloads.random_batch(workload, number, CPU)
        batch["images"] = batch["images"].double() * (1 + number)
        ours.start_step(number, steps)
        losses = ours(batch)[0], peer(*workloads.peer_inputs(workload, batch, number))
        assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-6)  # fastbin's logits go to float32
    actual, expected = (
        torch.autograd.grad(loss, side) for loss, side in zip(losses, zip(*pairs, strict=True), strict=True)
    )
    floor = 1e-9 * max(gradient.norm() for gradient in expected)  # a bias ahead of BatchNorm has no gradient
    for (name, _), got, wanted in zip(ours.named_parameters(), actual, expected, strict=True):
        assert (got - wanted).norm() <= 1e-5 * wanted.norm() + floor, name


@pytest.mark.parametrize(
    ("method", "model", "steps"),
    [
        ("BBG", "resnet18", 1),
        ("ReActNet", "reactnet_a", 1),
        ("W8A8", "test_resnet", 2),  # at fewer bits its stem's max-pool sees ties
        ("W4A4", "test_vit", 2),
        ("W4A4", "mobilenetv3_small_050", 2),
        ("W3A5", "test_convnext", 2),
        ("SSQL", "resnet18_cifar", 1),
    ],
)
def test_losses_and_gradients_equal_the_eager_peers(method, model, steps):
    assert_same_steps(replace(Workload(method, model).at("toy"), batch=4), steps=steps)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_rounds_as_the_eager_peer_does(library, bits):
    pytest.importorskip(LIBRARIES[library].package)
    dtype = torch.float32 if library == "torchao" else torch.float64
    theirs, plain = LIBRARIES[library](bits).to(dtype), Rounding(bits)
    x, weight = (torch.randn(16, 32, dtype=dtype, requires_grad=True) for _ in range(2))
    low, high = torch.tensor([-1.0, 1.5], dtype=dtype)

    got, wanted = theirs.activation(x, low, high), plain.activation(x, low, high)
    torch.testing.assert_close(got, wanted)
    got_slope, wanted_slope = (torch.autograd.grad(values.sum(), x)[0] for values in (got, wanted))
    inside = (wanted > wanted.min()) & (wanted < wanted.max())
    compared = inside if library == "torchao" else torch.ones_like(inside)  # it passes nothing at the bounds
    torch.testing.assert_close(got_slope[compared], wanted_slope[compared])

    no_tie = weight.abs() < weight.abs().amax(1, keepdim=True)  # a filter's largest weight is a rounding tie
    torch.testing.assert_close(theirs.weight(weight)[no_tie], plain.weight(weight)[no_tie])


@pytest.mark.parametrize("form", ["nce", "softmax"])
def test_both_critic_peers_equal_the_op(form):
    anchors, positives, keys = (torch.randn(rows, 8, dtype=torch.float64) / 4 for rows in (5, 5, 23))
    ids, key_ids = torch.randint(3, (5,)), torch.randint(3, (23,))
    rows = torch.rand(5, 23).argsort(1)
    anchors.requires_grad_()
    expected = contrastive_loss(anchors, positives, keys, temperature=0.2, form=form, ids=(ids, key_ids))
    (slope,) = torch.autograd.grad(expected.sum(), anchors)
    for losses in (
        dense_critic(anchors, positives, keys, ids, key_ids, 0.2, form),
        gathered_critic(anchors, positives, keys, key_ids[rows] != ids[:, None], rows, 0.2, form),
    ):
        torch.testing.assert_close(losses, expected)
        torch.testing.assert_close(torch.autograd.grad(losses.sum(), anchors)[0], slope)
