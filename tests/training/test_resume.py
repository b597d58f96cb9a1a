"""A broken run, resumed, ends bit-identical to an unbroken one."""

import os
import resource
import signal
from dataclasses import replace

import pytest
import torch

from fastbin.errors import FastbinError
from fastbin.training import loop
from tests.training.children import exit_code, spawn, wait_until
from tests.training.toy import ToyConfig, assert_same_run, saved, saved_step, signal_at, train_toy

CONFIG = ToyConfig(scheme="rbnn", warmup_epochs=0.5)
EVERY_STEP = replace(CONFIG, checkpoint_minutes=0)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train_toy(replace(CONFIG, output=tmp_path_factory.mktemp("unbroken")))[0].folder


def resume(folder, config=CONFIG, **settings):
    return train_toy(replace(config, output=folder, resume=True, **settings))[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"scheme": "rbnn", "optimizer": "adam", "lr": 0.01},
        {"scheme": "w4a4", "optimizer": "lars", "accumulate": 2},
        {"scheme": "lsq-w4a4", "precision": "fp16"},
    ],
    ids=lambda settings: settings["scheme"],
)
def test_stops_within_and_between_epochs_change_nothing(settings, tmp_path):
    config = ToyConfig(**settings)
    train_toy(replace(config, output=tmp_path / "unbroken"))
    for stop in (3, 5, 11):
        result = resume(tmp_path / "broken", config, max_steps=stop)
        assert (result.metrics["step"], result.metrics["finished"]) == (stop, False)
    assert resume(tmp_path / "broken", config).metrics["finished"]
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_resuming_a_finished_run_changes_nothing(unbroken, tmp_path):
    assert resume(tmp_path).metrics["top1"] == resume(tmp_path).metrics["top1"]
    assert_same_run(tmp_path, unbroken)


def killed_at(config, epoch, position):
    train_toy(config, before=signal_at(signal.SIGKILL, epoch, position))


@pytest.mark.parametrize(("config", "position", "step"), [(EVERY_STEP, (1, 3), 8), (CONFIG, (1, 3), 5)])
def test_kill_9_resumes_from_a_checkpoint_by_time_or_by_epoch(config, position, step, unbroken, tmp_path):
    assert exit_code(spawn(killed_at, replace(config, output=tmp_path), *position)) == -signal.SIGKILL
    assert saved_step(tmp_path) == step
    resume(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_kill_9_before_the_first_checkpoint_starts_again(unbroken, tmp_path):
    assert exit_code(spawn(killed_at, replace(CONFIG, output=tmp_path), 0, 3)) == -signal.SIGKILL
    resume(tmp_path)
    assert_same_run(tmp_path, unbroken)


def resumed_under_a_size_limit(folder, limit, fatal):
    """The system refuses bytes past `limit`, as a full disk does. If `fatal`, it ends the process there."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    if fatal:
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(FastbinError, match=r"Cannot write .*checkpoint\.pt: File too large"):
        resume(folder)


@pytest.mark.parametrize("fatal", [True, False], ids=["kill -9", "full disk"])
def test_half_a_written_checkpoint_leaves_the_last_one(fatal, unbroken, tmp_path):
    resume(tmp_path, max_steps=3)
    before = (tmp_path / "checkpoint.pt").read_bytes()
    child = spawn(resumed_under_a_size_limit, tmp_path, len(before) // 2, fatal)
    assert exit_code(child) == (-signal.SIGKILL if fatal else 0)
    assert [file.stat().st_size for file in tmp_path.glob(".*/*")] == [len(before) // 2] * fatal
    assert (tmp_path / "checkpoint.pt").read_bytes() == before
    resume(tmp_path)
    assert not list(tmp_path.glob(".*/*"))
    assert_same_run(tmp_path, unbroken)


def test_kill_9_from_outside_at_any_moment(tmp_path):
    config = replace(EVERY_STEP, epochs=6, log_every=1)
    train_toy(replace(config, output=tmp_path / "unbroken", checkpoint_minutes=10))
    log = tmp_path / "broken" / "metrics.jsonl"
    for size in (1, 1500, 3000):
        child = spawn(resume, log.parent, config)
        wait_until(lambda size=size: log.exists() and log.stat().st_size >= size)
        child.kill()
        exit_code(child)
    resume(log.parent, config, checkpoint_minutes=10)
    assert_same_run(log.parent, tmp_path / "unbroken")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_waiting_for_data_checkpoints_at_once(number, unbroken, tmp_path):
    handler = signal.getsignal(number)
    with pytest.raises(SystemExit) as stopped:
        train_toy(replace(CONFIG, output=tmp_path), before=signal_at(number, 1, 2))
    assert (stopped.value.code, saved_step(tmp_path)) == (128 + number, 7)
    assert signal.getsignal(number) == handler
    resume(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_stop_just_after_an_evaluation_logs_it_once(unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(loop._Run, "_due", lambda *_: False)  # as if epochs were too short to checkpoint
    with pytest.raises(SystemExit):
        train_toy(replace(CONFIG, output=tmp_path), before=signal_at(signal.SIGTERM, 2, 0))
    assert saved_step(tmp_path) == 10
    resume(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_ctrl_c_and_then_sigterm_within_a_step_let_it_finish(unbroken, tmp_path):
    def signal_in_forward(objective):
        def send(*_):
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGTERM)

        objective.register_forward_hook(send)

    with pytest.raises(SystemExit) as stopped:
        train_toy(replace(CONFIG, output=tmp_path), change=signal_in_forward)
    assert (stopped.value.code, saved_step(tmp_path)) == (130, 1)
    resume(tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_other_settings_are_refused_with_the_difference(tmp_path):
    resume(tmp_path, max_steps=1)
    with pytest.raises(FastbinError, match=r"--epochs was 3, is now 4\n  --lr was 0.05, is now 0.1$"):
        resume(tmp_path, lr=0.1, epochs=4, workers=3, log_every=7)


def test_other_data_or_another_model_is_refused(tmp_path):
    resume(tmp_path, max_steps=1)
    config = replace(CONFIG, output=tmp_path, resume=True)
    with pytest.raises(FastbinError, match="had 72 samples in 5 batches, and now has 70"):
        train_toy(config, samples=70)
    with pytest.raises(FastbinError, match=r"does not fit this run's model.*extra"):
        train_toy(config, change=lambda objective: objective.register_buffer("extra", torch.zeros(1)))
    assert saved_step(tmp_path) == 1


class MakesAFolderWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_damaged_foreign_and_newer_checkpoints_are_refused_unchanged(tmp_path):
    resume(tmp_path, max_steps=1)
    path, marker = tmp_path / "checkpoint.pt", tmp_path / "code ran"
    whole, content = path.read_bytes(), saved(tmp_path)
    for write, message in [
        (lambda: path.write_bytes(whole[: len(whole) // 2]), "damaged"),
        (lambda: path.write_bytes(b""), "damaged"),
        (lambda: torch.save(content | {"scaler": MakesAFolderWhenUnpickled(marker)}, path), "not a fastbin"),
        (lambda: torch.save(content["objective"], path), "not a fastbin checkpoint"),
        (lambda: torch.save(content | {"fastbin_checkpoint": 99}, path), "format 99"),
    ]:
        write()
        before = path.read_bytes()
        with pytest.raises(FastbinError, match=message):
            resume(tmp_path)
        assert path.read_bytes() == before
    assert not marker.exists()
