"""Run the CIFAR comparisons of the binary methods, and append a row for each run to the stored results.

    python -m bench.cifar_accuracy --size cpu --cifar10 FOLDER --cifar100 FOLDER
    python -m bench.cifar_accuracy --size full --cifar10 FOLDER --cifar100 FOLDER --seeds 0 1 2

Runs that already have a row are skipped. They share one process, and run from the repository's root.
"""

import argparse
import json
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from fnmatch import fnmatch
from io import StringIO
from pathlib import Path
from typing import Any

from bench.rows import RESULTS, append_row, read_rows

CMIM, BBG, BEST, PEER = (
    "recipes/cmim_cifar.py",
    "recipes/bbg_cifar.py",
    "recipes/best_cifar.py",
    "bench/peers/irnet.py",
)
PLAIN, TEACHER = "--cmim-weight 0", "float teacher"
ADAM = "--optimizer adam --lr {adam_lr} --weight-decay 0 --schedule linear"
ADAM_LR = {"full": "0.001", "cpu": "0.01"}


@dataclass(frozen=True)
class Setting:
    """The flags that the runs of a table share, at full size and at a size for a CPU."""

    data: str
    full: str
    cpu: str
    cpu_budget: str


TINY = "--limit 10000 --batch-size 128 --epochs 8 --image-size 16 --precision bf16"
TEST_10 = Setting(
    "cifar10",
    "--model resnet20_cifar --epochs 400",
    "--model resnet20_cifar --limit 10000 --batch-size 64 --epochs 4",
    "10,000 images, 4 epochs, 32 px",
)
HELD_OUT_10 = Setting(
    "cifar10",
    "--model resnet20_cifar --epochs 400 --held-out 0.1",
    f"--model resnet20_cifar {TINY} --held-out 0.1",
    "10,000 images, 8 epochs, 16 px",
)
TEST_100 = Setting(
    "cifar100",
    "--model resnet18_cifar --epochs 400",
    f"--model resnet18_cifar --width 0.25 {TINY}",
    "10,000 images, 8 epochs, 16 px, quarter width",
)

WITH_TEACHER = {
    TEACHER: f"{CMIM} {PLAIN} --scheme float",
    "irnet + distillation": f"{CMIM} {PLAIN} --teacher {{teacher}}",
    "irnet + CMIM, teacher form as released": f"{CMIM} --preset released --teacher {{teacher}}",
    "irnet + CMIM, teacher form + distillation": f"{CMIM} --teacher {{teacher}}",
}
TABLES: dict[str, tuple[Setting, dict[str, str]]] = {
    "CIFAR-100 test, resnet18_cifar": (
        TEST_100,
        {"irnet": f"{CMIM} {PLAIN}", "irnet + CMIM, defaults": CMIM} | WITH_TEACHER,
    ),
    "CIFAR-10 test, resnet20_cifar": (
        TEST_10,
        {
            "irnet, plain PyTorch peer": PEER,
            "irnet": f"{CMIM} {PLAIN} --precision bf16",
            "irnet + CMIM, defaults": f"{CMIM} --precision bf16",
        },
    ),
    "CIFAR-10 held out, resnet20_cifar": (
        HELD_OUT_10,
        {
            "irnet": f"{CMIM} {PLAIN}",
            "irnet + CMIM, weight 0.1": f"{CMIM} --cmim-weight 0.1",
            "irnet + CMIM, weight 1.6 from the start": f"{CMIM} --cmim-weight 1.6 --cmim-warmup 0",
            "irnet + CMIM, paper's settings": f"{CMIM} --preset paper",
            "irnet + CMIM, literal form": f"{CMIM} --cmim-form literal",
            **WITH_TEACHER,
            "bbg": f"{BBG} --lr {{adam_lr}}",
            "bbg, no balancing": f"{BBG} --lr {{adam_lr}} --no-balance",
            "bbg, no gate": f"{BBG} --lr {{adam_lr}} --gate plain",
            "irnet, Adam": f"{CMIM} {PLAIN} {ADAM}",
            "reactnet, Adam": f"{CMIM} {PLAIN} {ADAM} --scheme reactnet",
        },
    ),
}


def run_script(arguments: list[str], folder: Path) -> dict[str, Any]:
    """The metrics of one run. A recipe that was interrupted continues."""
    if arguments[0] == PEER:
        sys.argv = arguments
        with redirect_stdout(StringIO()) as printed:
            runpy.run_path(PEER, run_name="__main__")
        return json.loads(printed.getvalue())
    sys.argv = [*arguments, "--output", str(folder), "--eval-every", "1000", "--resume"]
    runpy.run_path(arguments[0], run_name="__main__")
    return json.loads((folder / "result.json").read_text())


def measure(options: argparse.Namespace, table: str, label: str, seed: int) -> None:
    setting, runs = TABLES[table]
    script, *flags = runs[label].replace("{adam_lr}", ADAM_LR[options.size]).split()
    command = [
        script,
        "--data",
        "{data}",
        *getattr(setting, options.size).split(),
        *flags,
        "--seed",
        str(seed),
    ]
    row = {"table": table, "label": label, "seed": seed}
    row["command"] = "python " + shlex.join(w.format(data=setting.data, teacher="teacher") for w in command)
    folders = options.runs / options.size / table.replace(" ", "-").replace(",", "")
    folder, teacher = folders / f"{label.replace(' ', '-')}-{seed}", folders / "float-teacher-0"
    if any(row.items() <= old.items() for old in read_rows(options.output)):
        return
    if "{teacher}" in command and not (teacher / "result.json").exists():
        sys.exit(f"{label} needs the run {TEACHER!r} with seed 0, in {teacher}.")
    paths = {"data": getattr(options, setting.data), "teacher": teacher}
    metrics = run_script([word.format(**paths) for word in command], folder)
    row["budget"] = setting.cpu_budget if options.size == "cpu" else "all training images, 400 epochs"
    row["metrics"] = {name: round(metrics[name], 2) for name in ("top1", "top5")}
    append_row(options.output, row | ({"note": options.note} if options.note else {}))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", choices=["cpu", "full"], required=True)
    parser.add_argument("--cifar10", default="cifar10", help="holds train/ and test/ class folders")
    parser.add_argument("--cifar100", default="cifar100")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of 'table: label'")
    parser.add_argument("--runs", type=Path, default=Path("runs/cifar_accuracy"))
    parser.add_argument("--output", type=Path, default=RESULTS / "accuracy" / "cmim.jsonl")
    parser.add_argument("--note", help="a sentence to print under the tables")
    options = parser.parse_args()
    for seed in options.seeds:
        for table, (_, runs) in TABLES.items():
            for label in runs:
                if any(fnmatch(f"{table}: {label}", pattern) for pattern in options.only):
                    measure(options, table, label, seed)


if __name__ == "__main__":
    main()
