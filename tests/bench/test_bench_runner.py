"""The one command: what it runs, in which order, and what survives a failure."""

import os
import time
from dataclasses import replace

import pytest

import bench.__main__ as command
import bench.runner
from bench.commands import TESTS, run_tests
from bench.plan import plan
from bench.rows import ROOT, append_row, latest, merge_rows, read_rows, stamp
from bench.runner import Runner
from bench.tasks import Settings
from bench.workloads import WORKLOADS
from tests.bench import fake_tasks


class OnAGpu(Settings):
    on_gpu = True


def run(fake_plan, folder, parallel=1):
    settings = Settings(output=folder, size="toy")
    missed = Runner(fake_plan, settings, "run", parallel).run(fake_plan(settings), time.monotonic() + 600)
    return {row["case"]: row for row in read_rows(folder / "timings.jsonl")}, missed


def test_a_task_that_raises_crashes_or_hangs_stops_no_other(tmp_path):
    rows, missed = run(fake_tasks.misbehaving, tmp_path)
    assert {case: row.get("error") for case, row in rows.items()} == {
        "raises": "ValueError: bad shape",
        "crashes": "Its process ended with status 7.",
        "hangs": "It hung, and was stopped.",
        "fine": None,
    }
    assert not missed
    assert rows["fine"].items() >= stamp().items()
    assert "Traceback" in (tmp_path / "workers.log").read_text()


def test_other_workers_stand_still_during_a_turn_and_go_on_after(tmp_path):
    rows, _ = run(fake_tasks.crowded, tmp_path, parallel=2)
    assert rows["watching"]["ticks"] == 0
    assert "error" not in rows["ticking"]


def test_the_deadline_keeps_the_rows_and_leaves_no_process(tmp_path, monkeypatch):
    class Clock:
        @staticmethod
        def monotonic():
            return time.monotonic() + 1000 * (tmp_path / "timings.jsonl").exists()

    monkeypatch.setattr(bench.runner, "time", Clock)
    rows, missed = run(fake_tasks.endless, tmp_path)
    assert list(rows) == ["first"]
    assert [task.case for task in missed] == ["endless", "never"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


def test_the_gpu_plan_starts_with_the_tests_and_has_every_workload_once():
    tasks = [task for job in plan(OnAGpu(size="full")) for task in job]
    names = {task.name for task in tasks}
    assert len(names) == len(tasks)
    assert list(dict.fromkeys(task.section for task in tasks))[:4] == ["tests", "ceilings", "steps", "kernels"]
    assert all((ROOT / "tests" / name).exists() for name in TESTS)
    for workload in WORKLOADS:
        assert {f"steps/{workload.name}/{name}" for name in ("fastbin", "eager", "compiled")} <= names


def test_resuming_repeats_only_what_failed_or_is_missing(tmp_path):
    settings = Settings(output=tmp_path, size="toy", only=("bbg RESNET18/fastbin", "BBG resnet18/eager"))
    shared = {"section": "steps", "case": "BBG resnet18", "size": "toy", "precision": settings.precision}
    for row in (
        {"section": "ceilings", "case": "machine", "contender": "PyTorch", "run": "earlier"},
        {"contender": "fastbin", "run": "last"},
        {"contender": "eager", "run": "last", "error": "out of memory"},
    ):
        append_row(tmp_path / "timings.jsonl", shared | row)
    jobs = command.chosen_jobs(settings, command.resumed_rows(settings))
    left = [task.name for job in jobs for task in job if "own loop" not in task.name]
    assert left == ["ceilings/machine/PyTorch", "steps/BBG resnet18/eager"]

    append_row(tmp_path / "timings.jsonl", shared | {"contender": "eager", "run": "last", "source": "other code"})
    with pytest.raises(SystemExit, match="source was other code"):
        command.resumed_rows(settings)
    with pytest.raises(SystemExit, match="no task's name holds 'resnet19'"):
        command.chosen_jobs(replace(settings, only=("resnet19",)), [])


def test_the_tests_are_counted_and_a_failure_is_an_error(tmp_path):
    file = tmp_path / "test_three.py"
    file.write_text("def test_a(): assert 1\ndef test_b(): assert 1\ndef test_c(): assert 0\n")
    row = run_tests([file], Settings(output=tmp_path))
    assert row == {"passed": 2, "failed": 1, "finished": True, "error": "1 tests failed; see tests.log."}


def test_rows_merge_once_and_the_last_of_a_kind_wins(tmp_path):
    theirs, ours = tmp_path / "theirs.jsonl", tmp_path / "new" / "ours.jsonl"
    for name, value in (("a", 1), ("b", 2), ("a", 3)):
        append_row(theirs, {"name": name, "value": value})
    merge_rows(theirs, ours)
    merge_rows(theirs, ours)
    assert read_rows(ours) == read_rows(theirs)
    assert [row["value"] for row in latest(read_rows(ours), "name")] == [3, 2]
    with ours.open("a") as file:
        file.write('{"name": ')
    with pytest.raises(ValueError, match=r"Line 4 of .*ours\.jsonl"):
        read_rows(ours)
