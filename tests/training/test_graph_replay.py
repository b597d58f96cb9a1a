"""Replay against eager steps: for real on a GPU, and by emulation of a graph's rules on a CPU."""

import gc
import weakref
from unittest.mock import Mock

import pytest
import timm
import torch
from torch import nn

import fastbin
from fastbin.objectives.supervised import Supervised
from fastbin.training import TrainStep
from fastbin.training.graph import WARMUP_STEPS, GraphedStep
from fastbin.training.optimizers import optimizer_state, set_lr
from fastbin.training.processes import reseed
from tests.training.emulated_graphs import emulate
from tests.training.toy import CLASSES, ToyBatches, ToyConfig, ToyObjective, toy_model

EPOCHS, FULL_BATCHES = 3, 4
CPU = torch.device("cpu")


def one_block_resnet(scheme):
    """Unlike the toy model, it takes the fused path."""
    model = timm.create_model("resnet20_cifar", num_classes=CLASSES, width=0.25)
    model.layer1, model.layer2, model.layer3 = nn.Sequential(), nn.Sequential(), model.layer3[-1:]
    model.conv1, model.bn1 = nn.Conv2d(3, 16, 3, stride=2, bias=False), nn.BatchNorm2d(16)
    return fastbin.quantize(model, scheme)


CASES = {
    "rate": {"scheme": "float", "optimizer": "adamw", "clip_grad": 0.5},
    "surrogate": {"scheme": "irnet", "build": one_block_resnet},
    "rotation": {"scheme": "rbnn", "optimizer": "adam", "lr": 0.01},
    "bits": {"scheme": "w4a4", "build": one_block_resnet, "optimizer": "lars", "accumulate": 2},
    "learned steps": {"scheme": "lsq-w4a4", "precision": "bf16"},
    "loss scale": {"scheme": "pact-w4a4", "precision": "fp16"},
}


def trajectory(device, graphed, build=toy_model, **settings):
    """Every step's scalars and the final state, over epochs that each end in a short batch."""
    torch.manual_seed(0)
    config = ToyConfig(cuda_graph=graphed, **settings)
    batches, objective = ToyBatches(device=device), ToyObjective(build(config.scheme))
    step = TrainStep(objective, batches.prepare, config, device)
    if graphed and device == CPU:
        step.graph = GraphedStep(step._run, device, step.optimizer.zero_grad)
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
    emulate(monkeypatch, free_bytes=90)
    eager = trajectory(CPU, False, **CASES[case])
    torch.testing.assert_close(trajectory(CPU, True, **CASES[case]), eager, rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU replays the kernels for real")
@pytest.mark.parametrize("scheme", ["irnet", "w4a4"])
def test_the_triton_path_keeps_the_rules_of_a_graph(scheme, monkeypatch):
    def run(graphed):
        torch.manual_seed(0)
        model, batches = one_block_resnet(scheme), ToyBatches(samples=4, batch_size=2)
        step = TrainStep(Supervised(model), batches.prepare, ToyConfig(), CPU)
        step.graph = GraphedStep(step._run, CPU) if graphed else None
        for epoch, batch in enumerate([*batches.epoch(0), *batches.epoch(1)]):
            fastbin.start_epoch(model, epoch, 4)
            if scheme == "w4a4":
                fastbin.set_bits(model, weight=2 + epoch, activation=8 - epoch)
            step(batch)
        assert not graphed or step.graph.replays == 3
        return model.state_dict()

    monkeypatch.setattr("fastbin.training.graph.WARMUP_STEPS", 1)
    emulate(monkeypatch, free_bytes=90)
    with fastbin.use_backend("triton"):
        torch.testing.assert_close(run(graphed=True), run(graphed=False), rtol=0, atol=0)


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
    for function in (
        lambda batch: batch["x"] * batch["x"].item(),
        lambda batch: batch["x"] * torch.tensor(2),
    ):
        step = GraphedStep(function, CPU)
        with pytest.raises(AssertionError, match="cannot be captured"):
            [step({"x": torch.ones(())}) for _ in range(6)]


def test_a_finished_step_frees_its_graph_without_a_collection(monkeypatch):
    emulate(monkeypatch, free_bytes=90)
    step = TrainStep(ToyObjective(toy_model("float")), ToyBatches().prepare, ToyConfig(), CPU)
    step.graph = GraphedStep(step._run, CPU, step.optimizer.zero_grad)
    graph = weakref.ref(step.graph)
    gc.disable()
    try:
        del step
        assert graph() is None
    finally:
        gc.enable()


def test_a_failed_capture_is_named_and_the_run_goes_on(monkeypatch):
    emulate(monkeypatch, free_bytes=90)
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=RuntimeError("operation not permitted")))
    step = GraphedStep(lambda batch: 2 * batch["x"], CPU, forget := Mock())
    with pytest.warns(UserWarning, match="operation not permitted") as caught:
        results = [step({"x": torch.tensor(number)}).item() for number in range(WARMUP_STEPS + 3)]
    assert results == [2 * number for number in range(WARMUP_STEPS + 3)]
    assert len(caught) == forget.call_count == 1
