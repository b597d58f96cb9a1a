"""The comparisons with the papers, ranked: a run that is cut short has the top of the list."""

import re
import shlex
from dataclasses import dataclass
from typing import Literal

Size = Literal["full", "cpu"]

FULL_EPOCHS = 400
TEACHER, AS_IN_THE_PAPER = "float teacher", "irnet + CMIM, paper's settings"
CMIM, BBG, SSQL, BEST = (f"recipes/{name}.py" for name in ("cmim_cifar", "bbg_cifar", "ssql_cifar", "best_cifar"))
QAT, LINEAR, PEER = "recipes/qat.py", "recipes/ssql_linear.py", "bench/peers/irnet.py"
PLAIN = f"{CMIM} --cmim-weight 0"


@dataclass(frozen=True)
class Miniature:
    """A size of an experiment that a CPU can finish."""

    images: int = 10_000
    epochs: int = 8
    side: int = 16
    batch_size: int = 128
    narrow: bool = False

    @property
    def budget(self) -> str:
        return f"{self.images:,} images, {self.epochs} epochs, {self.side} px" + ", quarter width" * self.narrow

    def flags(self, script: str) -> str:
        if script == LINEAR:
            return "--limit 10000 --cache-features --standardize --lr 0.1 --epochs 30"
        flags = f"--limit {self.images} --batch-size {self.batch_size} --epochs {self.epochs}"
        flags += f" --image-size {self.side}" * (self.side != 32) + " --width 0.25" * self.narrow
        flags += " --head-width 256 --predictor-width 128 --lr 0.2" * (script == SSQL)
        return flags + " --precision bf16" * (script != PEER)  # the peer always takes it


@dataclass(frozen=True)
class Experiment:
    """One table. In a run's flags, {teacher} is the folder of the table's float teacher of seed 0.

    A run may have a second stage after "&&", for which {run} is the folder of the first. {half} is half the epochs.
    """

    rank: str
    title: str
    data: str
    flags: str
    """Those that all runs share."""
    runs: dict[str, str]
    """A script and its own flags, by label."""
    cpu: Miniature | None = None

    def budget(self, size: Size, epochs: int = FULL_EPOCHS) -> str:
        return self.cpu.budget if size == "cpu" and self.cpu else f"all training images, {epochs} epochs"

    def commands(self, label: str, seed: int, size: Size, epochs: int = FULL_EPOCHS) -> list[list[str]]:
        """Each without `python` and `--output`. Pretraining is followed by its linear evaluation."""
        small, run = self.cpu if size == "cpu" else None, self.runs[label]
        run = run.replace("{half}", str(max((small.epochs if small else epochs) // 2, 1)))
        commands = []
        for stage in run.split(" && ") + [f"{LINEAR} --model {{run}}"] * run.startswith(SSQL):
            script, *own = shlex.split(stage)
            shared = "" if script == LINEAR else f"{self.flags} --epochs {epochs}"
            flags = _without_repeats([*shared.split(), *(small.flags(script).split() if small else ()), *own])
            commands.append([script, "--data", "{data}", *flags, "--seed", str(seed)])
        return commands


def _without_repeats(words: list[str]) -> list[str]:
    """Each flag once, with its last values."""
    flags = {flag.split()[0]: flag for flag in re.split(r" (?=--)", shlex.join(words)) if flag}
    return shlex.split(" ".join(flags.values()))


def _with_and_without_cmim(*schemes: str) -> dict[str, str]:
    runs: dict[str, str] = {}
    for scheme in schemes:
        flag = "" if scheme == "irnet" else f" --scheme {scheme}"
        runs |= {scheme: PLAIN + flag, f"{scheme} + CMIM, defaults": CMIM + flag}
    return runs


_PAPER = {AS_IN_THE_PAPER: f"{CMIM} --preset paper"}
_WITH_TEACHER = {
    TEACHER: f"{PLAIN} --scheme float",
    "irnet + distillation": f"{PLAIN} --teacher {{teacher}}",
    "irnet + CMIM, teacher form as released": f"{CMIM} --preset released --teacher {{teacher}}",
    "irnet + CMIM, teacher form + distillation": f"{CMIM} --teacher {{teacher}}",
}
_CAUTIOUS = {
    "irnet + CMIM, teacher form at weight 0.1 + distillation": (
        f"{CMIM} --teacher {{teacher}} --cmim-weight 0.1 --cmim-warmup 0.5 --cmim-train-heads"
    ),
}
_BBG = {
    "bbg": BBG,
    "bbg, no balancing": f"{BBG} --no-balance",
    "bbg, no gate": f"{BBG} --gate plain",
}
_ADAM = "--optimizer adam --lr 0.01 --weight-decay 0 --schedule linear"
_TWO_STEPS = f"{QAT} {_ADAM} --scheme reactnet --teacher {{teacher}} --epochs {{half}}"
_BEST = {
    "best_cifar": f"{BEST} --lr 0.01 --teacher {{teacher}}",
    "best_cifar + CMIM, teacher form": f"{CMIM} {_ADAM} --scheme reactnet --teacher {{teacher}}",
}
_TINY, _NARROW = Miniature(), Miniature(narrow=True)


def _on_test(
    rank: str, data: str, model: str, runs: dict[str, str], topic: str = "", cpu: Miniature | None = _NARROW
) -> Experiment:
    title = f"CIFAR-{data.removeprefix('cifar')} test, {model}" + (f", {topic}" if topic else "")
    return Experiment(rank, title, data, f"--model {model}", runs, cpu)


TABLES = (
    _on_test(
        "a",
        "cifar100",
        "resnet18_cifar",
        _with_and_without_cmim("irnet") | _WITH_TEACHER | _PAPER,
    ),
    _on_test(
        "b",
        "cifar10",
        "resnet20_cifar",
        _with_and_without_cmim("irnet") | _WITH_TEACHER | _PAPER | _BBG | {"irnet, plain PyTorch peer": PEER},
        cpu=Miniature(epochs=4, side=32, batch_size=64),
    ),
    _on_test(
        "c",
        "cifar10",
        "resnet18_cifar",
        {"SimSiam": f"{SSQL} --scheme float", "SSQL": SSQL},
        "linear evaluation",
        Miniature(images=50_000, epochs=16, narrow=True),
    ),
    _on_test("d", "cifar100", "resnet18_cifar", _with_and_without_cmim("rbnn"), "RBNN"),
    _on_test("d", "cifar10", "resnet20_cifar", _with_and_without_cmim("rbnn"), "RBNN", _TINY),
    _on_test("d", "cifar10", "vgg_small", _with_and_without_cmim("irnet", "rbnn")),
    _on_test("d", "cifar100", "vgg_small", _with_and_without_cmim("irnet", "rbnn")),
    Experiment(
        "d",
        "CIFAR-100 held out, resnet18_cifar, CMIM's weight and negatives",
        "cifar100",
        "--model resnet18_cifar --held-out 0.1",
        {"irnet": PLAIN}
        | {
            f"{AS_IN_THE_PAPER}, weight {weight}": f"{CMIM} --preset paper --cmim-weight {weight}"
            for weight in (0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8)
        }
        | {
            f"irnet + CMIM, {count:,} negatives": f"{CMIM} --cmim-negatives {count}"
            for count in (64, 256, 1024, 4096, 16384)
        },
        _NARROW,
    ),
    _on_test(
        "d",
        "cifar10",
        "resnet18_cifar",
        {
            "SimSiam": f"{SSQL} --scheme float",
            "SSQL": SSQL,
            "SSQL, no auxiliary loss": f"{SSQL} --ssql.no-auxiliary-loss",
            "SSQL, quantized target too": f"{SSQL} --ssql.quantized-target",
            "SSQL, quantized target alone": f"{SSQL} --ssql.quantized-target --ssql.no-quantized-prediction",
            "SSQL, always w4a4": f"{SSQL} --ssql.weight-bits 4 --ssql.activation-bits 4",
            "SSQL, weights of 4 to 8 bits": f"{SSQL} --ssql.weight-bits 4 5 6 7 8",
        }
        | {f"SimSiam-PACT, {bits}": f"{SSQL} --scheme pact-{bits}" for bits in ("w4a4", "w3a3", "w2a4")},
        "SSQL's ablation",
        Miniature(images=20_000, epochs=6, narrow=True),
    ),
    *(_on_test("e", data, "resnet18_cifar", {"best_cifar": BEST}, "best recipe") for data in ("cifar100", "cifar10")),
    Experiment(
        "f",
        "CIFAR-10 held out, resnet20_cifar",
        "cifar10",
        "--model resnet20_cifar --held-out 0.1",
        {
            "irnet": PLAIN,
            "irnet + CMIM, weight 0.1": f"{CMIM} --cmim-weight 0.1",
            "irnet + CMIM, weight 1.6 from the start": f"{CMIM} --cmim-weight 1.6 --cmim-warmup 0",
            **_PAPER,
            "irnet + CMIM, literal form": f"{CMIM} --cmim-form literal",
            **_WITH_TEACHER,
            **_CAUTIOUS,
            **_BEST,
            "best_cifar, without labels": f"{BEST} --lr 0.01 --teacher {{teacher}} --label-weight 0 --temperature 1",
            "best_cifar in two steps": f"{_TWO_STEPS} --real-weights && {_TWO_STEPS} --model {{run}}",
            "reactnet, Adam + CMIM, teacher form": (
                f"{CMIM} {_ADAM} --scheme reactnet --preset released --teacher {{teacher}}"
            ),
            **_BBG,
            "irnet, Adam": f"{PLAIN} {_ADAM}",
            "reactnet, Adam": f"{PLAIN} {_ADAM} --scheme reactnet",
        },
        _TINY,
    ),
    Experiment(
        "f",
        "CIFAR-100 held out, resnet18_cifar, with a teacher",
        "cifar100",
        "--model resnet18_cifar --held-out 0.1",
        _WITH_TEACHER | _BEST | {"best_cifar, Adam 0.001": f"{BEST} --lr 0.001 --teacher {{teacher}}"},
        _NARROW,
    ),
)
