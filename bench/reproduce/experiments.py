"""The comparisons with the papers, ranked: a run that is cut short has the top of the list."""

import shlex
from dataclasses import dataclass
from typing import Literal

Size = Literal["full", "cpu"]

FULL_EPOCHS = 400
TEACHER, AS_IN_THE_PAPER = "float teacher", "irnet + CMIM, paper's settings"
CMIM, BBG, SSQL, BEST = (f"recipes/{name}.py" for name in ("cmim_cifar", "bbg_cifar", "ssql_cifar", "best_cifar"))
PEER = "bench/peers/irnet.py"
PLAIN = f"{CMIM} --cmim-weight 0"


@dataclass(frozen=True)
class Experiment:
    """One table. In a run's flags, {teacher} is the folder of the table's float teacher of seed 0."""

    rank: str
    title: str
    data: str
    flags: str
    """Those that all runs share at full size."""
    runs: dict[str, str]
    """A script and its own flags, by label."""
    cpu: tuple[str, str] | None = None
    """The shared flags at a size for a CPU, and that budget in words."""

    def budget(self, size: Size, epochs: int = FULL_EPOCHS) -> str:
        return self.cpu[1] if size == "cpu" and self.cpu else f"all training images, {epochs} epochs"

    def commands(self, label: str, seed: int, size: Size, epochs: int = FULL_EPOCHS) -> list[list[str]]:
        """Each without `python` and `--output`. Pretraining is followed by the linear evaluation of {run}."""
        script, *own = shlex.split(self.runs[label])
        shared = self.cpu[0] if size == "cpu" and self.cpu else f"{self.flags} --epochs {epochs}"
        data, seeded = ["--data", "{data}"], ["--seed", str(seed)]
        precision = ["--precision", "bf16"] if size == "cpu" and script != PEER else []  # the peer always takes it
        training = [script, *data, *shared.split(), *precision, *own, *seeded]
        if script != SSQL:
            return [training]
        return [training, ["recipes/ssql_linear.py", *data, "--model", "{run}", *seeded]]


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
_BBG = {
    "bbg": BBG,
    "bbg, no balancing": f"{BBG} --no-balance",
    "bbg, no gate": f"{BBG} --gate plain",
}
_ADAM = "--optimizer adam --lr 0.01 --weight-decay 0 --schedule linear"
_TINY = "--limit 10000 --batch-size 128 --epochs 8 --image-size 16"
_TINY_BUDGET = "10,000 images, 8 epochs, 16 px"


def _on_test(
    rank: str,
    data: str,
    model: str,
    runs: dict[str, str],
    topic: str = "",
    cpu: tuple[str, str] | None = None,
) -> Experiment:
    title = f"CIFAR-{data.removeprefix('cifar')} test, {model}" + (f", {topic}" if topic else "")
    return Experiment(rank, title, data, f"--model {model}", runs, cpu)


TABLES = (
    _on_test(
        "a",
        "cifar100",
        "resnet18_cifar",
        _with_and_without_cmim("irnet") | _WITH_TEACHER | _PAPER,
        cpu=(f"--model resnet18_cifar --width 0.25 {_TINY}", f"{_TINY_BUDGET}, quarter width"),
    ),
    _on_test(
        "b",
        "cifar10",
        "resnet20_cifar",
        _with_and_without_cmim("irnet") | _WITH_TEACHER | _PAPER | _BBG | {"irnet, plain PyTorch peer": PEER},
        cpu=(
            "--model resnet20_cifar --limit 10000 --batch-size 64 --epochs 4",
            "10,000 images, 4 epochs, 32 px",
        ),
    ),
    _on_test(
        "c",
        "cifar10",
        "resnet18_cifar",
        {"SimSiam": f"{SSQL} --scheme float", "SSQL": SSQL},
        "linear evaluation",
    ),
    _on_test("d", "cifar100", "resnet18_cifar", _with_and_without_cmim("rbnn"), "RBNN"),
    _on_test("d", "cifar10", "resnet20_cifar", _with_and_without_cmim("rbnn"), "RBNN"),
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
    ),
    _on_test(
        "d",
        "cifar10",
        "resnet18_cifar",
        {
            "SSQL, no auxiliary loss": f"{SSQL} --ssql.no-auxiliary-loss",
            "SSQL, quantized target too": f"{SSQL} --ssql.quantized-target",
            "SSQL, quantized target alone": f"{SSQL} --ssql.quantized-target --ssql.no-quantized-prediction",
            "SSQL, always w4a4": f"{SSQL} --ssql.weight-bits 4 --ssql.activation-bits 4",
            "SSQL, weights of 4 to 8 bits": f"{SSQL} --ssql.weight-bits 4 5 6 7 8",
        }
        | {f"SimSiam-PACT, {bits}": f"{SSQL} --scheme pact-{bits}" for bits in ("w4a4", "w3a3", "w2a4")},
        "SSQL's ablation",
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
            "best_cifar": f"{BEST} --lr 0.01 --teacher {{teacher}}",
            **_BBG,
            "irnet, Adam": f"{PLAIN} {_ADAM}",
            "reactnet, Adam": f"{PLAIN} {_ADAM} --scheme reactnet",
        },
        (f"--model resnet20_cifar {_TINY} --held-out 0.1", _TINY_BUDGET),
    ),
)
