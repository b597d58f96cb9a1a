"""The ranked list of full-size runs: its commands are valid, and its runner keeps going."""

import runpy
import sys
from dataclasses import replace

import pytest

import bench.reproduce.__main__ as command
import fastbin.training.recipe
from bench.reproduce.__main__ import Config, chosen_runs, main
from bench.reproduce.experiments import PEER, TEACHER, Experiment
from bench.rows import ROOT, read_rows

SCRIPT = """
import json, pathlib, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "--broken" in flags:
    sys.exit("error: no such scheme")
if "--teacher" in flags:
    assert pathlib.Path(flags["--teacher"], "result.json").exists()
folder = pathlib.Path(flags["--output"])
folder.mkdir(exist_ok=True)
result = {"top1": 50.0 + int(flags["--seed"]), "top5": 90.0, "seconds": 7.0, "finished": "--stopped" not in flags}
(folder / "result.json").write_text(json.dumps(result))
"""


class ParsedError(Exception):
    pass


def test_the_recipes_take_every_command(tmp_path, monkeypatch):
    def stop(backend):
        raise ParsedError

    monkeypatch.setattr(fastbin.training.recipe, "use_backend", stop)
    commands = {}
    for size in ("full", "cpu"):
        config = Config(size=size, output=tmp_path)
        for run in chosen_runs(config):
            for words in run.commands(config, data="cifar10", teacher="teacher", run="pretrained"):
                commands[words[0], frozenset(word for word in words if word.startswith("--"))] = words
    assert len(commands) > 20
    for script, *flags in commands.values():
        if script != PEER:
            monkeypatch.setattr(sys, "argv", [script, *flags, "--eval-every", "1000", "--resume"])
            with pytest.raises(ParsedError):
                runpy.run_path(str(ROOT / script), run_name="__main__")


def test_teachers_come_first_failures_stop_nothing_and_rows_are_stored_once(tmp_path, monkeypatch, capsys):
    script = tmp_path / "recipe.py"
    script.write_text(SCRIPT)
    runs = {
        "student": f"{script} --teacher {{teacher}}",
        "broken": f"{script} --broken 1",
        "stopped": f"{script} --stopped 1",
        TEACHER: str(script),
    }
    monkeypatch.setattr(command, "TABLES", [Experiment("a", "Table", "cifar10", "--model net", runs)])
    config = Config(cifar10=str(tmp_path), epochs=100, jobs=3, runs=tmp_path / "runs", output=tmp_path)
    assert main(config) == 1
    assert "broken, seed 0, failed: error: no such scheme" in capsys.readouterr().out
    assert main(replace(config, only=("student",), seeds=(0, 1))) == 0

    rows = read_rows(tmp_path / "accuracy" / "reproduce.jsonl")
    stored = [(row["label"], row["seed"], row["metrics"]["top1"]) for row in rows]
    assert stored == [(TEACHER, 0, 50), ("student", 0, 50), ("student", 1, 51)]
    assert rows[1]["budget"] == "all training images, 100 epochs"
    assert rows[1]["command"].endswith("--data cifar10 --model net --epochs 100 --teacher teacher --seed 0")
