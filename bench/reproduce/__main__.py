"""Run the ranked comparisons with the papers, and store a row for each run as it ends.

A run that has a row is skipped, and one that was interrupted continues from its checkpoint. Every score is
that of the last epoch.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tyro

from bench.reproduce.experiments import FULL_EPOCHS, PEER, TABLES, TEACHER, Experiment, Size
from bench.rows import RESULTS, ROOT, Row, append_row, read_rows


@dataclass(frozen=True)
class Config:
    cifar10: str = "cifar10"
    """A folder with train/ and test/ class folders, or the data set's name."""
    cifar100: str = "cifar100"
    size: Size = "full"
    """cpu runs the tables that have a size for a CPU."""
    epochs: int = FULL_EPOCHS
    """Of training or pretraining at full size. The rows' budget says it."""
    ranks: str = "abcdef"
    only: tuple[str, ...] = ()
    """Keep the runs whose name, "table: label", holds any of these words."""
    seeds: tuple[int, ...] = (0,)
    jobs: int = 1
    """Runs at once. Several small ones fit on a card."""
    note: str | None = None
    """A sentence to print under the tables, for example on where the pixels came from."""
    runs: Path = Path("runs/reproduce")
    output: Path = RESULTS
    """Rows go to accuracy/reproduce.jsonl in this folder."""
    list: bool = False
    """Print the commands, and run none."""


class Run(NamedTuple):
    experiment: Experiment
    label: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.experiment.title}: {self.label}"

    @property
    def teacher(self) -> "Run | None":
        return Run(self.experiment, TEACHER, 0) if "{teacher}" in self.experiment.runs[self.label] else None

    def identity(self, config: Config) -> Row:
        budget = self.experiment.budget(config.size, config.epochs)
        return {"table": self.experiment.title, "label": self.label, "seed": self.seed, "budget": budget}

    def folder(self, config: Config) -> Path:
        table, label, seed, budget = (re.sub(r"[^\w.]+", "-", str(part)) for part in self.identity(config).values())
        return config.runs.resolve() / table / budget / f"{label}-{seed}"

    def commands(self, config: Config, **paths: object) -> list[list[str]]:
        commands = self.experiment.commands(self.label, self.seed, config.size, config.epochs)
        return [[word.format(**paths) for word in command] for command in commands]

    def shown(self, config: Config) -> str:
        """The commands as a reader would type them."""
        commands = self.commands(config, data=self.experiment.data, teacher="teacher", run="first")
        commands[0] += ["--output", "first"] * (len(commands) > 1) + ["--output", "teacher"] * (self.label == TEACHER)
        return " && ".join(shlex.join(["python", *command]) for command in commands)


def chosen_runs(config: Config) -> list[Run]:
    """Those without a row, each after its teacher."""
    wanted = [
        run
        for seed in config.seeds
        for experiment in TABLES
        if experiment.rank in config.ranks and (config.size == "full" or experiment.cpu)
        for run in (Run(experiment, label, seed) for label in experiment.runs)
        if any(word.lower() in run.name.lower() for word in config.only or [""])
    ]
    if not wanted:
        sys.exit("error: no run has that rank, name and size. --list alone shows them all.")
    missing = [run for run in wanted if not _has_row(run, config)]
    ordered = {(each.name, each.seed): each for run in missing for each in (run.teacher, run) if each}
    return list(ordered.values())


def _has_row(run: Run, config: Config) -> bool:
    rows = (row for file in config.output.glob("accuracy/*.jsonl") for row in read_rows(file))
    return any(run.identity(config).items() <= row.items() for row in rows)


def train(run: Run, config: Config) -> Row:
    """The metrics, and the seconds spent in the training loops."""
    data, folder = getattr(config, run.experiment.data), run.folder(config)
    folder.parent.mkdir(parents=True, exist_ok=True)
    data = Path(data).resolve() if Path(data).exists() else data
    commands = run.commands(config, data=data, run=folder, teacher=run.teacher and run.teacher.folder(config))
    results = [
        _run_script(command, output)
        for command, output in zip(commands, (folder, Path(f"{folder}-second")), strict=False)
    ]
    last = results[-1]
    # pact-w4a4 goes in the column of w4a4.
    sweep = {setting.rpartition("-")[2]: scores["top1"] for setting, scores in last.get("sweep", {}).items()}
    metrics = sweep or {name: last[name] for name in ("top1", "top5")}
    seconds = sum(result.get("seconds", 0) for result in results)
    return {
        "metrics": {name: round(value, 2) for name, value in metrics.items()},
        "seconds": round(seconds) or None,
    }


def _run_script(command: list[str], output: Path) -> Row:
    log, is_recipe = Path(f"{output}.log"), command[0] != PEER
    flags = ["--output", str(output), "--eval-every", "1000", "--resume"] if is_recipe else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])])}
    with log.open("a") as file:
        done = subprocess.run([sys.executable, *command, *flags], cwd=ROOT, env=environment, stdout=file, stderr=file)
    last_line = log.read_text().strip().rpartition("\n")[2]
    if done.returncode:
        raise RuntimeError(f"{last_line} (see {log})")
    result = json.loads((output / "result.json").read_text() if is_recipe else last_line)
    if not result.get("finished", True):
        raise RuntimeError(f"It was stopped before its last epoch (see {log}).")
    return result


def main(config: Config) -> int:
    """The status is 1 if any run failed."""
    if config.jobs < 1 or config.epochs < 1:
        sys.exit("error: --jobs and --epochs must be at least 1.")
    runs = chosen_runs(config)
    if config.list:
        print("\n".join(f"# {run.experiment.rank}. {run.name}\n{run.shown(config)}" for run in runs))
        return 0
    started: dict[tuple[str, int], Future[bool]] = {}

    def attempt(run: Run) -> bool:
        try:
            if run.teacher and not started[run.teacher.name, 0].result():
                raise RuntimeError("Its teacher failed.")
            outcome = train(run, config)
        except RuntimeError as error:
            print(f"{run.name}, seed {run.seed}, failed: {error}", flush=True)
            return False
        shared = f"Up to {config.jobs} runs shared the machine." if config.jobs > 1 else None
        note = " ".join(filter(None, [config.note, shared]))
        if not _has_row(run, config):  # a teacher may have run only for its weights
            row = run.identity(config) | {"command": run.shown(config)} | outcome | ({"note": note} if note else {})
            append_row(config.output / "accuracy" / "reproduce.jsonl", row)
        print(f"{run.name}, seed {run.seed}: {outcome['metrics']}", flush=True)
        return True

    pool = ThreadPoolExecutor(config.jobs)
    try:
        for run in runs:
            started[run.name, run.seed] = pool.submit(attempt, run)
        succeeded = [future.result() for future in started.values()]
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{sum(succeeded)} of {len(runs)} runs done. `python -m bench.report` remakes the tables.")
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    try:
        sys.exit(main(tyro.cli(Config, description=__doc__)))
    except KeyboardInterrupt:
        sys.exit(130)
