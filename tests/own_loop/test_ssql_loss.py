from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastbin
from fastbin import FastbinError, SSQLLoss
from fastbin.layers import quantized_layers
from fastbin.objectives.self_supervised_loss import pooled_features
from fastbin.objectives.ssql import SSQL
from tests.ssql.test_ssql_objective import METHODS, one_block


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 6, 1))

    def forward(self, images, mask):
        return {"maps": self.layers(images * mask), "count": torch.tensor(len(images))}


def masked_view(count=8):
    return {"images": torch.randn(count, 3, 8, 8), "mask": torch.rand(count, 1, 8, 8), "labels": torch.arange(count)}


@pytest.mark.parametrize("method", METHODS)
def test_an_own_loop_takes_the_steps_of_fastbins(method):
    objective = SSQL(one_block(), METHODS[method](), seed=3).double()
    model, ssql = deepcopy((objective.model, objective.loss))
    parameters = [list(objective.parameters()), [*model.parameters(), *ssql.parameters()]]
    optimizers = [torch.optim.SGD(each, lr=0.1) for each in parameters]
    for step in range(3):
        images = torch.randn(16, 3, 8, 8, dtype=torch.float64)
        objective.start_step(step, 3)
        losses = objective({"images": images})[0], ssql(*images.chunk(2))
        torch.testing.assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        objective.after_step()
    assert {int(layer.weight_quantizer.bits) for layer in quantized_layers(model).values()} == {8}
    quantizers = [
        layer.weight_quantizer for net in (model, objective.model) for layer in quantized_layers(net).values()
    ]
    assert not any(quantizer.is_trained for quantizer in quantizers)


@pytest.mark.parametrize("method", METHODS)
def test_any_inputs_and_outputs(method):
    model = Masked()
    ssql = SSQLLoss(model, masked_view(2), METHODS[method]())
    ssql(masked_view(), masked_view()).backward()
    assert all(weight.grad.norm() > 0 for weight in model.parameters())
    assert ssql.scalars["quantized_loss"] != ssql.scalars["float_loss"]


@pytest.mark.parametrize("form", [dict, lambda view: tuple(view.values()), lambda view: list(view.values())])
def test_a_call_makes_four_passes_whatever_form_the_views_have(form):
    model, passes = Masked(), []
    ssql = deepcopy(SSQLLoss(model, form(masked_view(2)), METHODS["simclr"]()))
    ssql.model.register_forward_hook(lambda *_: passes.append(1))
    ssql(form(masked_view()), form(masked_view()))
    assert len(passes) == 4


def test_evaluation_changes_nothing():
    model = one_block()
    both = nn.ModuleList([model, SSQLLoss(model, method=METHODS["moco"]())])
    both[1](*torch.randn(2, 8, 3, 8, 8))
    before = deepcopy(both.eval().state_dict())
    both[1](*torch.randn(2, 8, 3, 8, 8) * 3)
    torch.testing.assert_close(both.state_dict(), before, rtol=0, atol=0)


def test_the_anchor_measures_how_far_the_features_have_moved():
    model = Masked()
    ssql, views = SSQLLoss(model, masked_view(2), METHODS["simclr"](), anchor=10), (masked_view(), masked_view())
    first = ssql(*views)
    assert ssql.scalars["drift"] == pytest.approx(0, abs=1e-5)
    model.layers[0].reset_parameters()
    assert ssql(*views) > first + 1
    assert ssql.scalars["drift"] > 0.1


MAPS, ROWS = torch.randn(2, 5, 3, 3), torch.randn(2, 5)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (MAPS, MAPS.mean((2, 3))),
        (MAPS.flatten(2).mT, MAPS.mean((2, 3))),
        ([MAPS, ROWS, torch.tensor(0.5), None], ROWS),
        ({"features": ROWS, "logits": ROWS[:, :2]}, ROWS),
        (SimpleNamespace(pooler_output=None, last_hidden_state=MAPS, other=ROWS), MAPS.mean((2, 3))),
    ],
)
def test_features_are_found_in_any_output(outputs, expected):
    torch.testing.assert_close(pooled_features(outputs), expected)


def test_mistakes_are_named():
    with pytest.raises(FastbinError, match="Nearest: simclr"):
        SSQLLoss(one_block(), method="simcrl")
    with pytest.raises(FastbinError, match="needs an `example`"):
        SSQLLoss(Masked())
    with pytest.raises(FastbinError, match="one row for each"):
        SSQLLoss(Masked(), masked_view(), features=lambda outputs: outputs["maps"])
    with pytest.raises(FastbinError, match="no bit width"):
        SSQLLoss(fastbin.quantize(one_block(), "irnet"))
    model, images = one_block(), torch.randn(4, 3, 8, 8)
    ssql = SSQLLoss(model, method=METHODS["simclr"]())
    with pytest.raises(FastbinError, match="same images"):
        ssql(images, images[:3])
    model.ssql = ssql
    with pytest.raises(FastbinError, match="part of its own model"):
        ssql(images, images)
    model.set_grad_checkpointing()
    with pytest.raises(FastbinError, match="checkpointing"):
        ssql(images, images)
