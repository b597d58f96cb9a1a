"""Replay against eager steps: for real on a GPU, and by emulation of a graph's rules on a CPU."""

import pytest
import torch

import fastbin
from fastbin.training import TrainStep
from fastbin.training.graph import WARMUP_STEPS, GraphedStep
from fastbin.training.optimizers import optimizer_state, set_lr
from fastbin.training.processes import reseed
from tests.training.emulated_graphs import emulate
from tests.training.toy import ToyBatches, ToyConfig, ToyObjective, toy_model

EPOCHS, FULL_BATCHES = 3, 4
CPU = torch.device("cpu")
CASES = {
    "rate": {"scheme": "float", "optimizer": "adamw", "clip_grad": 0.5},
    "surrogate": {"scheme": "irnet", "optimizer": "sgd"},
    "rotation": {"scheme": "rbnn", "optimizer": "adam", "lr": 0.01},
    "bits": {"scheme": "w4a4", "optimizer": "lars", "accumulate": 2},
    "learned steps": {"scheme": "lsq-w4a4", "precision": "bf16"},
    "loss scale": {"scheme": "pact-w4a4", "precision": "fp16"},
}


def trajectory(device, graphed, **settings):
    """Every step's scalars and the final state, over epochs that each end in a short batch."""
    torch.manual_seed(0)
    config = ToyConfig(cuda_graph=graphed, **settings)
    batches, objective = ToyBatches(device=device), ToyObjective(toy_model(config.scheme))
    step = TrainStep(objective, batches.prepare, config, device)
    if graphed and device == CPU:
        step.graph = GraphedStep(step._run, device)
    torch.backends.cudnn.benchmark = False
    scalars = []
    for epoch in range(EPOCHS):
        reseed(device, epoch)
        objective.start_epoch(epoch, EPOCHS)
        for batch in batches.epoch(epoch):
            number = len(scalars)
            reseed(device, epoch, number)
            set_lr(step.optimizer, 1 / (1 + number))
            objective.start_step(number, EPOCHS * len(batches))
            if config.scheme == "w4a4":
                fastbin.set_bits(objective.model, weight=2 + number % 7, activation=4 + number % 5)
            scalars.append(step(batch, eager=number == 10))
    if graphed:
        assert step.graph.replays == EPOCHS * FULL_BATCHES - WARMUP_STEPS - 1
    return scalars, objective.state_dict(), optimizer_state(step.optimizer)


@pytest.mark.parametrize("case", CASES)
def test_a_step_keeps_the_rules_of_a_graph(case, monkeypatch):
    eager = trajectory(CPU, False, **CASES[case])
    emulate(monkeypatch, free_bytes=90)
    torch.testing.assert_close(trajectory(CPU, True, **CASES[case]), eager, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_replay_equals_eager_steps_on_a_gpu(case, device):
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        eager, replayed = (trajectory(device, graphed, **CASES[case]) for graphed in (False, True))
    torch.testing.assert_close(replayed, eager, equal_nan=True)


@pytest.mark.parametrize(("free_bytes", "captures"), [(90, 1), (10, 3)])
def test_a_graph_gives_way_to_eager_steps_only_when_memory_is_short(free_bytes, captures, monkeypatch):
    eager = trajectory(CPU, False)
    emulate(monkeypatch, free_bytes)
    graphs, create = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graphs.append(create()) or graphs[-1])
    torch.testing.assert_close(trajectory(CPU, True), eager, rtol=0, atol=0)
    assert len(graphs) == captures


def test_a_batch_with_python_values_is_never_captured(monkeypatch):
    emulate(monkeypatch, free_bytes=90)
    step = GraphedStep(lambda batch: batch["x"] * batch["factor"], CPU)
    assert [step({"x": torch.ones(()), "factor": factor}).item() for factor in range(8)] == list(range(8))


def test_the_emulation_freezes_python_values_and_refuses_reads(monkeypatch):
    emulate(monkeypatch, free_bytes=90)
    factors = iter(range(9))
    step = GraphedStep(lambda batch: batch["x"] * next(factors), CPU)
    assert [step({"x": torch.ones(())}).item() for _ in range(6)] == [0, 1, 2, 3, 3, 3]
    reading = GraphedStep(lambda batch: batch["x"] * batch["x"].item(), CPU)
    with pytest.raises(AssertionError, match="cannot be captured"):
        [reading({"x": torch.ones(())}) for _ in range(6)]
