from copy import deepcopy

import pytest
import timm.optim
import torch

from fastbin.errors import FastbinError
from fastbin.objectives.base import ParameterGroup
from fastbin.objectives.supervised import Supervised
from fastbin.training import TrainConfig
from fastbin.training.optimizers import create_optimizer, lr_factor, set_lr
from tests.training.toy import toy_model


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("step", [0.5, 1, 1, 0.1, 0.1, 0.01]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_schedules_warm_up_then_fall_by_step(schedule, expected):
    config = TrainConfig(epochs=3, warmup_epochs=1, schedule=schedule, milestones=(0.5, 0.8))
    assert [lr_factor(config, step, 6) for step in range(6)] == pytest.approx(expected, abs=1e-4)


def test_drops_at_a_fixed_interval_replace_the_milestones():
    config = TrainConfig(schedule="step", drop_every=2)
    assert [lr_factor(config, step, 5) for step in range(5)] == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_a_warm_up_as_long_as_the_run_is_all_of_it():
    config = TrainConfig(epochs=1, warmup_epochs=1)
    assert [lr_factor(config, step, 2) for step in range(2)] == [0.5, 1]


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "lars"])
def test_optimizers_equal_their_plain_forms_as_the_rate_changes(name):
    model = toy_model().to(memory_format=torch.channels_last)
    twin = deepcopy(model)
    config = TrainConfig(optimizer=name, lr=0.05, weight_decay=0.1, decay_vectors=False)
    optimizer = create_optimizer(Supervised(model), config)
    groups = timm.optim.param_groups_weight_decay(twin, 0.1)
    plain = {
        "sgd": lambda: torch.optim.SGD(groups, momentum=0.9),
        "adam": lambda: torch.optim.Adam(groups),
        "adamw": lambda: torch.optim.AdamW(groups),
        "lars": lambda: timm.optim.Lars(groups, momentum=0.9),
    }[name]()
    for factor in (1, 0.5, 0.1):
        for weight, other in zip(model.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        set_lr(optimizer, factor)
        for group in plain.param_groups:
            group["lr"] = 0.05 * factor
        optimizer.step()
        plain.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-5, atol=1e-7)


def test_an_objectives_groups_set_rate_schedule_and_decay():
    model = toy_model()
    model[0].requires_grad_(False)
    objective = Supervised(model)
    head = ParameterGroup(list(model[-1].parameters()), lr_scale=10, scheduled=False, weight_decay=0)
    objective.parameter_groups = lambda: [head]
    optimizer = create_optimizer(objective, TrainConfig(lr=0.25, weight_decay=0.5))
    set_lr(optimizer, 0.5)
    settings = {
        weight: (group["lr"].item(), group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    assert settings[model[-1].weight] == (2.5, 0)
    assert settings[model[3].weight] == settings[model[4].bias] == (0.125, 0.5)
    assert model[0].weight not in settings


def test_a_frozen_objective_is_refused():
    with pytest.raises(FastbinError, match="every parameter is frozen"):
        create_optimizer(Supervised(toy_model().requires_grad_(False)), TrainConfig())
