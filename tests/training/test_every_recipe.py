"""The loop's promises hold for every recipe's own objective and data, started from its command line."""

import runpy
import sys
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

from fastbin.objectives import ranks
from fastbin.training import loop, step
from fastbin.training.graph import GraphedStep
from tests.training.children import forget_the_device, on_ranks
from tests.training.emulated_graphs import emulate
from tests.training.toy import assert_same_run, saved_step

SMALL = "--model test_resnet --image-size 32 --limit 32 --val-limit 21 --batch-size 16"
PRETRAINING = f"{SMALL} --head-width 16 --predictor-width 8 --queue-size 64"
CAPTURED = {
    "qat": f"qat {SMALL} --scheme lsq-w4a4 --mixup 0.2 --ema 0.9",
    "bbg": f"bbg_cifar {SMALL}",
    "cmim": f"cmim_cifar {SMALL} --scheme rbnn --cmim-weight 0.5",
    "simsiam": f"ssql_cifar {PRETRAINING}",
    "moco": f"ssql_cifar {PRETRAINING} --method moco",
}
DOWNSTREAM = "--model test_resnet --scheme w4a4 --head-width 8 --batch-size 4"
COMMANDS = CAPTURED | {name: f"{name} {DOWNSTREAM}" for name in ("detect", "segment", "depth")}


def run(command, folder, steps):
    """Returns the run's TrainStep."""

    def compare_ranks_and_finish(run, evaluate):
        states = ranks.gather_objects(run.objective.state_dict())
        torch.testing.assert_close(states[0], states[-1], rtol=0, atol=0)
        finished.append(run.train_step)
        return finish(run, evaluate)

    finished, finish = [], loop._Run.finish
    name, *flags = f"{command} --workers 0 --resume --max-steps {steps}".split()
    with (
        patch.object(sys, "argv", [name, *flags, "--output", str(folder)]),
        patch.object(loop._Run, "finish", compare_ranks_and_finish),
        patch.object(loop, "draw_curves"),
        patch("torch.distributed.destroy_process_group"),
    ):
        runpy.run_path(find_spec(f"fastbin.recipes.{name}").origin, run_name="__main__")
    return finished[0]


def run_whole_and_in_two_parts(command, folder):
    for part, steps in (("unbroken", 3), ("broken", 1), ("broken", 3)):
        run(command, folder / part, steps)


@pytest.mark.parametrize("name", COMMANDS)
def test_two_ranks_stay_equal_and_resume_exactly(name, tmp_path):
    assert on_ranks(2, run_whole_and_in_two_parts, COMMANDS[name], tmp_path) == [0, 0]
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("name", CAPTURED)
def test_the_whole_step_keeps_the_rules_of_a_graph(name, tmp_path, monkeypatch):
    def with_a_graph(*args):
        train_step = step.TrainStep(*args)
        assert train_step.objective.capturable
        train_step.graph = GraphedStep(train_step._run, torch.device("cpu"))
        return train_step

    emulate(monkeypatch, free_bytes=90)
    run(CAPTURED[name], tmp_path / "eager", 6)
    monkeypatch.setattr(loop, "TrainStep", with_a_graph)
    assert run(CAPTURED[name], tmp_path / "replayed", 6).graph.replays == 2
    assert_same_run(tmp_path / "replayed", tmp_path / "eager")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CAPTURED)
def test_a_gpu_captures_the_whole_step_by_default_and_after_a_resume(name, tmp_path, monkeypatch, request):
    monkeypatch.delenv("ACCELERATE_USE_CPU")
    forget_the_device()
    request.addfinalizer(forget_the_device)
    for steps in (6, 12):
        train_step = run(CAPTURED[name], tmp_path, steps)
        assert (train_step.graph.replays, saved_step(tmp_path)) == (2, steps)
