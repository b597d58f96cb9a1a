from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastbin
from fastbin import CMIMLoss, FastbinError
from fastbin.objectives.cmim import CMIM
from tests.cmim.nets import SIDE, make_batch, small_net

EXAMPLE = torch.zeros(1, 3, SIDE, SIDE)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_net("bnn")

    def forward(self, images, shift):
        return {"scores": [self.net(images + shift)], "note": "no tensor"}


class Tokens(nn.Module):
    """Takes (batch, tokens, 4), and works on that or on (tokens, batch, 4)."""

    def __init__(self, tokens_first):
        super().__init__()
        self.tokens_first = tokens_first
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))

    def forward(self, x):
        return self.layers(x.transpose(0, 1) if self.tokens_first else x)


def loss_of(cmim, run, *ids):
    with cmim.watch():
        run()
    return cmim(*ids)


@pytest.mark.parametrize("options", [{}, {"bank_size": 12}, {"form": "literal"}])
def test_it_is_the_term_that_the_recipes_add(options):
    objective = CMIM(small_net("bnn"), EXAMPLE, weight=0.7, **options)
    model, batch = deepcopy(objective.model), make_batch(range(6))
    cmim = CMIMLoss(model, EXAMPLE, weight=0.7, **options)
    cmim.load_state_dict(objective.loss.state_dict())
    own = loss_of(cmim, lambda: model(batch["images"]), batch["indices"], batch["labels"])
    torch.testing.assert_close(own, 0.7 * objective(batch)[1]["cmim"])
    assert not set(cmim.parameters()) & set(model.parameters())


@pytest.mark.parametrize("form", ["pooled", "literal"])
def test_without_labels_every_other_image_is_a_negative(form):
    model, images = small_net("bnn"), torch.randn(6, 3, SIDE, SIDE)
    cmim, distinct = CMIMLoss(model, EXAMPLE, form=form), [5, 1, 9, 2, 7, 3]
    losses = [
        loss_of(cmim, lambda: model(images), *ids) for ids in ((), (distinct,), (None, distinct), (None, [0] * 6))
    ]
    assert losses[0] == losses[1] == losses[2] != losses[3]


@pytest.mark.parametrize(
    "example",
    [
        (EXAMPLE, torch.tensor(0.5)),
        [EXAMPLE, torch.tensor(0.5), torch.tensor([2])],
        {"images": EXAMPLE, "shift": torch.tensor(0.5), "labels": torch.tensor([2])},
    ],
)
def test_any_example_and_any_output_train_the_model_and_the_heads(example):
    model = TwoInputs()
    cmim = CMIMLoss(model, example, bank_size=8)
    loss_of(cmim, lambda: model(torch.randn(4, 3, SIDE, SIDE), 1.0), torch.arange(4)).backward()
    assert all(weight.grad.norm() > 0 for weight in [model.net[0].weight, *cmim.parameters()])
    assert cmim.bank.owners[:5].tolist() == [0, 1, 2, 3, -1]


def test_tokens_are_pooled_by_image_in_any_order_and_number():
    losses, example, tokens = [], torch.randn(3, 3, 4), torch.randn(4, 6, 4, dtype=torch.float64)
    for tokens_first in (False, True):
        torch.manual_seed(0)
        model = fastbin.quantize(Tokens(tokens_first), "bnn", example).double()
        cmim = CMIMLoss(model, example)
        losses += [loss_of(cmim, lambda model=model: model(tokens), *ids) for ids in ((), (torch.arange(4),))]
    torch.testing.assert_close(losses, losses[:1] * 4)


class EveryKind(nn.Module):
    def __init__(self):
        super().__init__()
        self.planes = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(1, 8), nn.ConvTranspose2d(8, 4, 2, 2, groups=2))
        self.line = nn.Sequential(nn.GroupNorm(1, 4), nn.Conv1d(4, 8, 3, 3))
        self.attention, self.head = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0), nn.Linear(8, 2)

    def forward(self, images):
        return self.head(self.attention(self.line(self.planes(images).flatten(2)).permute(2, 0, 1)).mean(0))


@pytest.mark.parametrize("form", ["pooled", "literal"])
def test_every_kind_of_layer_is_read_image_by_image(form):
    model = fastbin.quantize(EveryKind(), "bnn", EXAMPLE).double()
    cmim, images = CMIMLoss(model, EXAMPLE, form=form, taps="*"), torch.randn(4, 3, SIDE, SIDE, dtype=torch.float64)
    assert {"planes.2", "line.1", "attention.linear1"} < {tap.name for tap in cmim.taps}
    losses = [loss_of(cmim, lambda order=order: model(images[order])) for order in ([0, 1, 2, 3], [2, 0, 1, 3])]
    torch.testing.assert_close(*losses)


def test_a_teacher_is_called_inside_watch_and_gets_no_gradient():
    model, teacher, images = small_net("bnn"), small_net("float"), torch.randn(4, 3, SIDE, SIDE)
    cmim = CMIMLoss(model, EXAMPLE, teacher=teacher)
    with pytest.raises(FastbinError, match="both the model and the teacher"):
        loss_of(cmim, lambda: model(images))
    loss_of(cmim, lambda: (model(images), teacher(images))).backward()
    assert model[0].weight.grad.norm() > 0
    assert teacher[0].weight.grad is None


def test_a_copy_of_both_watches_its_own_model():
    model = small_net("bnn")
    model, cmim = deepcopy((model, CMIMLoss(model, EXAMPLE)))
    assert loss_of(cmim, lambda: model(torch.randn(4, 3, SIDE, SIDE))) > 0


def test_checkpointing_gives_the_same_gradient_or_is_refused():
    model, images = small_net("bnn").double(), torch.randn(4, 3, SIDE, SIDE).double().requires_grad_()
    cmim = CMIMLoss(model, EXAMPLE)
    plain = loss_of(cmim, lambda: model(images))
    repeated = loss_of(cmim, lambda: checkpoint(model, images, use_reentrant=False))
    torch.testing.assert_close(*(torch.autograd.grad(loss, model[0].weight) for loss in (plain, repeated)))
    with pytest.raises(FastbinError, match="use_reentrant=False"):
        loss_of(cmim, lambda: checkpoint(model, images, use_reentrant=True))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ((), "row in the training set"),
        ((torch.arange(3),), "for each of the 4 images"),
        ((torch.arange(4), torch.rand(4)), "labels are one whole number"),
        ((torch.arange(4), torch.zeros(4, SIDE, SIDE).long()), "labels are one whole number"),
    ],
)
def test_wrong_indices_and_labels_are_named(ids, message):
    model = small_net("bnn")
    with pytest.raises(FastbinError, match=message):
        loss_of(CMIMLoss(model, EXAMPLE, bank_size=8), lambda: model(torch.randn(4, 3, SIDE, SIDE)), *ids)


def test_a_pass_that_is_missing_or_spent_is_refused():
    model = small_net("bnn")
    cmim = CMIMLoss(model, EXAMPLE)
    with pytest.raises(FastbinError, match="did not run"):
        loss_of(cmim, lambda: None)
    loss_of(cmim, lambda: model(torch.randn(4, 3, SIDE, SIDE)))
    with pytest.raises(FastbinError, match="watch"):
        cmim()
