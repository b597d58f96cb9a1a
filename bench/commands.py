"""Tasks that are whole commands: the tests, the recipes, the command-line tool and the other benchmarks."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import fastbin
from bench.loader import link_class_folders
from bench.rows import ROOT, Row, cores, read_rows
from bench.tasks import OURS, Job, Settings, Task, rounded
from bench.turns import take_turn

TESTS_SHARE = 0.3
# What a timing rests on: the kernels against their references, graph replay, and the peers against fastbin.
TESTS = (
    "ops",
    "critic",
    "layers",
    "training/test_graph_replay.py",
    "deploy/test_engine.py",
    "bench/test_bench_peers.py",
)
SCRIPTS = ("deploy", "loader")


def run_command(*arguments: object, **environment: str) -> float:
    """Run `python -m ...` from the repository's root, and give its wall time."""
    started = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        raise RuntimeError(f"{arguments[0]} ended with status {done.returncode}: {done.stderr.strip()[-200:]}")
    return time.perf_counter() - started


def tests_job(settings: Settings) -> Job:
    paths = [ROOT / "tests" / name for name in TESTS]
    return [Task("tests", "kernels and peers", OURS, partial(run_tests, paths, settings))]


def run_tests(paths: list[Path], settings: Settings) -> Row:
    """They are stopped after a share of the run's time, so they are counted from their log."""
    log, finished = settings.output / "tests.log", False
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-m",
        "not hub",
        "-p",
        "no:cacheprovider",
        *map(str, paths),
    ]
    command += ["--ignore-glob=*_compiles.py"]  # compiling for other cards says nothing about this one
    if cores() > 4 and find_spec("xdist"):
        command += ["-n", str(min(cores() // 2, 8))]
    with log.open("w") as file, suppress(subprocess.TimeoutExpired):
        limit = 60 * settings.minutes * TESTS_SHARE
        status = subprocess.run(command, cwd=ROOT, stdout=file, stderr=file, timeout=limit).returncode
        if status > 1:
            raise RuntimeError(f"pytest ended with status {status}; see {log.name}.")
        finished = True
    progress = log.read_text().partition("short test summary")[0]
    outcomes = Counter(re.findall(r"(?:::.*|\]) (PASSED|FAILED|ERROR)\b", progress))
    failed = outcomes["FAILED"] + outcomes["ERROR"]
    row: Row = {"passed": outcomes["PASSED"], "failed": failed, "finished": finished}
    return row | ({"error": f"{failed} tests failed; see {log.name}."} if failed else {})


def recipe_job(settings: Settings) -> Job:
    recipes = [
        ("cmim_cifar", "resnet20_cifar"),
        ("cmim_cifar", "resnet18_cifar"),
        ("ssql_cifar", "resnet18_cifar"),
    ]
    return [
        Task("interfaces", f"Recipes: {recipe} {model}", OURS, partial(measure_recipe, recipe, model, settings))
        for recipe, model in settings.sized(recipes, recipes[:1], recipes[:1])
    ]


def measure_recipe(recipe: str, model: str, settings: Settings) -> Row:
    """A run of one step with empty caches, then three epochs. The images are noise of CIFAR's size."""
    images, batch = settings.sized((50_000, None), (512, 64), (16, 8))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = _noise_folders(scratch, images, side=32)
        flags = ["--data", data, "--model", model, "--epochs", 3, "--precision", settings.precision]
        run = partial(
            run_command,
            f"fastbin.recipes.{recipe}",
            *flags,
            *(["--batch-size", batch] if batch else []),
            TRITON_CACHE_DIR=str(scratch / "triton"),
            FASTBIN_CACHE=str(scratch / "cache"),
        )
        take_turn(300)
        cold = run("--output", scratch / "cold", "--max-steps", 1)
        seconds = run("--output", scratch / "warm")
        log = [row for row in read_rows(scratch / "warm" / "metrics.jsonl") if row["split"] == "train"]
    settled = [row for row in log if row["epoch"] > 1]
    waiting, stepping = (sum(row[key] for row in settled) for key in ("data_wait_seconds", "step_seconds"))
    return {
        "images": images,
        "one_step_seconds": rounded(cold),
        "three_epochs_seconds": rounded(seconds),
        "images_per_s": rounded(statistics.median(row["images_per_second"] for row in settled)),
        "data_wait_share": rounded(waiting / (waiting + stepping)),
    }


def _noise_folders(scratch: Path, images: int, side: int) -> Path:
    files = [scratch / f"{number}.jpg" for number in range(min(images, 100))]
    random = np.random.default_rng(0)
    for file in files:
        Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8)).save(file)
    return link_class_folders(scratch / "data", files, images)


def tool_job(settings: Settings) -> Job:
    model, side, images = settings.sized(("resnet18", 224, 2000), ("resnet18", 224, 50), ("resnet20_cifar", 32, 10))
    commands = {
        "summary": "{model}",
        "eval": "{model} --data {data} --split train",
        "predict": "{model} {data}/train",
        "export": "{model} {packed}",
    }

    def measure(command: str) -> Row:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            data = _noise_folders(scratch, images, side)
            classes = sorted(folder.name for folder in (data / "train").iterdir())
            paths = {
                "data": data,
                "model": scratch / "model.safetensors",
                "packed": scratch / "packed.safetensors",
            }
            net = fastbin.create_model(model, "irnet", num_classes=len(classes))
            fastbin.save(net, paths["model"], {"classes": classes})
            take_turn()
            words = [word.format(**paths) for word in commands[command].split()]
            return {"seconds": rounded(run_command("fastbin.cli", command, *words))}

    def case(command: str) -> str:
        reads = f", {images:,} images" if "{data}" in commands[command] else ""
        return f"Commands: fastbin {command}, binary {model}{reads}"

    return [Task("interfaces", case(command), OURS, partial(measure, command)) for command in commands]


def script_job(settings: Settings) -> Job:
    def run(script: str) -> Row:
        take_turn(600)
        return {"seconds": rounded(run_command(f"bench.{script}", "--output", settings.output / f"{script}.jsonl"))}

    return [Task("scripts", script, OURS, partial(run, script)) for script in SCRIPTS]
