import json
import os
import re
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from accelerate.utils import LoggerType
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastbin.errors import FastbinError
from fastbin.recipes import ssql_cifar
from fastbin.training import log, run_recipe, window
from fastbin.training.folder import claim_folder
from tests.training.children import exit_code, spawn, wait_until
from tests.training.toy import VALIDATION, ToyConfig, rows, train_toy


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_learns_and_fills_its_folder(tmp_path, capsys):
    result, _ = train_toy(ToyConfig(output=tmp_path, epochs=5, eval_every=2))
    assert json.loads((tmp_path / "result.json").read_text()) == result.metrics
    assert result.metrics["top1"] > 90
    assert (result.metrics["top5"], result.metrics["samples"]) == (100, VALIDATION)
    assert json.loads((tmp_path / "config.json").read_text())["epochs"] == 5
    assert (tmp_path / "model.safetensors").exists()
    assert Image.open(tmp_path / "curves.png").format == "PNG"
    assert [row["epoch"] for row in rows(tmp_path, "val")] == [2, 4, 5]
    assert [row["step"] for row in rows(tmp_path, "train")][:4] == [2, 4, 5, 6]
    assert " left" in capsys.readouterr().err


def test_waiting_for_data_is_logged_apart_from_the_step(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(window, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds):
        return lambda *_: setattr(clock, "now", clock.now + seconds)

    config = ToyConfig(output=tmp_path, max_steps=2)
    train_toy(config, before=taking(3), change=lambda objective: objective.register_forward_hook(taking(1)))
    [row] = rows(tmp_path, "train")
    assert (row["data_wait_seconds"], row["step_seconds"], row["images_per_second"]) == (3, 1, 4)


def test_no_epochs_only_evaluates_and_saves(tmp_path):
    result, objective = train_toy(ToyConfig(output=tmp_path, epochs=0))
    assert (result.metrics["step"], result.metrics["finished"], objective.average.updates) == (0, True, 0)
    assert (tmp_path / "model.safetensors").exists()


def test_runs_without_output_get_new_folders_and_resume_the_matching_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = ToyConfig(max_steps=1)
    first = train_toy(config)[0].folder
    before = files_in(first)
    second = train_toy(replace(config, seed=1))[0].folder
    assert (str(first), str(second), files_in(first)) == ("runs/toy-float-1", "runs/toy-float-2", before)
    assert train_toy(replace(config, resume=True))[0].folder == first
    with pytest.raises(FastbinError, match="No run under runs/ has these settings"):
        train_toy(replace(config, resume=True, seed=2))
    (first / "checkpoint.pt").unlink()
    with pytest.raises(FastbinError, match="its model would be lost"):
        train_toy(replace(config, resume=True))


def test_an_existing_run_or_model_is_never_overwritten(tmp_path):
    config = ToyConfig(output=tmp_path, max_steps=1)
    (tmp_path / "notes.txt").write_text("a file of the user's")
    train_toy(config)
    for lost, settings, message in [
        (None, {}, "already holds a run"),
        ("checkpoint.pt", {"resume": True}, "its model would be lost"),
        ("config.json", {"resume": True}, "config.json is missing"),
        (None, {"output": tmp_path / "notes.txt"}, "is a file"),
        (None, {"output": tmp_path / "notes.txt" / "run"}, "Cannot write"),
    ]:
        if lost:
            (tmp_path / lost).unlink()
        before = files_in(tmp_path)
        with pytest.raises(FastbinError, match=message):
            train_toy(replace(config, **settings))
        assert files_in(tmp_path) == before


def test_a_run_that_failed_at_once_can_be_retried_with_other_settings(tmp_path):
    with pytest.raises(MemoryError):
        train_toy(ToyConfig(output=tmp_path), before=Mock(side_effect=MemoryError))
    train_toy(ToyConfig(output=tmp_path, accumulate=2, max_steps=1))
    assert json.loads((tmp_path / "config.json").read_text())["accumulate"] == 2


def hold_with_a_forked_worker(config, pid_file):
    with claim_folder(config):
        if worker := os.fork():
            pid_file.write_text(str(worker))
        time.sleep(240)


def test_two_runs_cannot_share_a_folder_but_a_dead_ones_workers_do_not_hold_it(tmp_path):
    config, pid_file = ToyConfig(output=tmp_path / "run", resume=True, max_steps=1), tmp_path / "worker"
    holder = spawn(hold_with_a_forked_worker, config, pid_file)
    wait_until(lambda: pid_file.exists() and pid_file.read_text())
    try:
        with pytest.raises(FastbinError, match="in use by a run that is still going"):
            train_toy(config)
        holder.kill()
        exit_code(holder)
        assert train_toy(config)[0].metrics["step"] == 1
    finally:
        holder.kill()
        os.kill(int(pid_file.read_text()), signal.SIGKILL)


def test_tensorboard_shows_one_unbroken_curve_after_a_resume(tmp_path):
    config = ToyConfig(output=tmp_path, epochs=2, trackers=("tensorboard",), resume=True)
    train_toy(replace(config, max_steps=3))
    train_toy(config)
    board = EventAccumulator(str(tmp_path / "fastbin")).Reload()
    logged = {row["step"]: row["loss"] for row in rows(tmp_path, "train")}
    assert {event.step: event.value for event in board.Scalars("train/loss")} == pytest.approx(logged)
    assert board.Scalars("val/top1")[-1].value == pytest.approx(rows(tmp_path, "val")[-1]["top1"])


def test_wandb_continues_the_same_run(tmp_path, monkeypatch):
    wandb = Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(log, "find_spec", lambda name: wandb)
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", lambda: [LoggerType.WANDB])
    config = ToyConfig(output=tmp_path, trackers=("wandb",), resume=True)
    train_toy(replace(config, max_steps=1))
    result, _ = train_toy(replace(config, max_steps=2))
    first, second = wandb.init.call_args_list
    assert first == second
    assert (first.kwargs["project"], first.kwargs["resume"]) == ("fastbin", "allow")
    last = wandb.init.return_value.log.call_args
    assert (last.args[0]["val/top1"], last.kwargs["step"]) == (result.metrics["top1"], 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr -1", "--lr must be at least 0, not -1.0."),
        ("--lr nan", "--lr must be at least 0, not nan."),
        ("--batch-size 0", "--batch-size must be at least 1, not 0."),
        ("--milestones 30 60", "--milestones must be from 0 to 1, not 30.0."),
        ("--trackers wandb", "--trackers wandb needs its package: pip install wandb"),
    ],
)
def test_bad_flags_end_in_a_short_message_and_leave_no_folder(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(log, "find_spec", lambda name: None)
    with pytest.raises(SystemExit) as ended:
        run_recipe(train_toy, ToyConfig(), args=flags.split())
    assert (ended.value.code, capsys.readouterr().err) == (f"error: {message}", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("flags", "shown"), [("--help", "Peak learning rate"), ("--lr fast", "fast")])
def test_the_parser_still_shows_its_help_and_its_own_errors(flags, shown, capsys):
    with pytest.raises(SystemExit):
        run_recipe(train_toy, ToyConfig(), args=flags.split())
    assert shown in "".join(capsys.readouterr())


def test_help_groups_every_flag_with_the_main_ones_first(capsys):
    with pytest.raises(SystemExit):
        run_recipe(train_toy, ssql_cifar.DEFAULTS, args=["--help"])
    shown = capsys.readouterr().out
    flags = re.findall(r"^\W+ --([\w.-]+)", shown, re.MULTILINE)
    names = {name.replace("_", "-") for name in vars(ssql_cifar.DEFAULTS)}
    assert {flag.partition(".")[0] for flag in flags} == names
    assert flags[:3] == ["data", "model", "scheme"]
    assert shown.index("--ssql.weight-bits") < shown.index("optimizer options") < shown.index("--momentum")


def test_a_field_that_an_older_config_lacks_means_what_that_run_did():
    saved = ssql_cifar.DEFAULTS.to_json()
    del saved["initialization"], saved["anchor"]
    assert ssql_cifar.DEFAULTS.differences(saved) == ["--initialization was timm, is now released"]
    assert replace(ssql_cifar.DEFAULTS, lr=9.0).continuing(saved).differences(saved) == []
    assert replace(ssql_cifar.DEFAULTS, lr=9.0).continuing(ssql_cifar.DEFAULTS.to_json()).lr == 9


def test_a_path_spelt_another_way_is_the_same_setting(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("p", "q"):
        (tmp_path / name).mkdir()
    saved = ToyConfig(data="p", model="p").to_json()
    for spelling in ("p/", "./p", str(tmp_path / "p")):
        assert ToyConfig(data=spelling, model=spelling).differences(saved) == []
    assert ToyConfig(data="q", model="p").differences(saved) == ["--data was p, is now q"]


def test_the_demonstration_changes_defaults_but_not_flags(capsys):
    seen = []
    for args in (["--lr", "0.05"], ["--data", "folder"]):
        run_recipe(seen.append, ToyConfig(), demo={"lr": 1.0, "epochs": 1}, args=args)
    assert [(config.lr, config.epochs) for config in seen] == [(0.05, 1), (0.05, 3)]
    assert capsys.readouterr().out.count("No --data given") == 1


def test_defaults_may_follow_other_flags():
    def defaults_for(chosen):
        return ToyConfig(lr=1e-3, epochs=7) if chosen.optimizer == "adam" else ToyConfig()

    seen = []
    run_recipe(seen.append, ToyConfig(), args=["--optimizer", "adam", "--epochs", "2"], defaults_for=defaults_for)
    assert [(config.optimizer, config.lr, config.epochs) for config in seen] == [("adam", 1e-3, 2)]


def test_running_out_of_memory_names_the_flags_that_help():
    with pytest.raises(SystemExit, match=r"CUDA out of memory\.\sRaise --accumulate"):
        run_recipe(Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")), ToyConfig(), args=[])


def test_a_tilde_in_the_output_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    seen = []
    run_recipe(seen.append, ToyConfig(), args=["--output=~/run"])
    assert seen[0].output == tmp_path / "run"
