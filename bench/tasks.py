"""What a run is made of: its settings, and tasks that each give one row."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import torch

from bench.rows import RESULTS, Row
from bench.timing import Timing
from fastbin.training.host import has_bfloat16

Section = Literal["tests", "ceilings", "steps", "kernels", "interfaces", "scripts"]
Size = Literal["full", "small", "toy"]
Choice = TypeVar("Choice")

OURS = "fastbin"
HAS_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Settings:
    output: Path = RESULTS
    """The folder of the rows and logs."""
    minutes: float = 9.0 if HAS_GPU else 60.0
    """The whole run ends within this time. What it did not reach is listed."""
    only: tuple[str, ...] = ()
    """Run the tasks whose name, "section/case/contender", holds any of these words."""
    resume: bool = False
    """Carry on with the last run in the output folder, if the machine and the code are the same."""
    list: bool = False
    """Print the tasks in their order, and run none."""
    size: Size = "full" if HAS_GPU else "small"
    """full is for a GPU and small for a CPU. toy only rehearses."""
    precision: Literal["bf16", "fp32"] = "bf16" if HAS_GPU or has_bfloat16() else "fp32"
    """Of autocast, for fastbin and the peers alike. The default is that of the recipes."""
    parallel: int | None = None
    """Processes that compile at once. All others are stopped while one measures. None suits the machine."""

    @property
    def on_gpu(self) -> bool:
        return HAS_GPU

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if HAS_GPU else "cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def seconds(self) -> float:
        """For the samples of one step. A kernel gets a fifth of it."""
        return self.sized(1.0, 2.0, 0.0)

    def sized(self, full: Choice, small: Choice, toy: Choice) -> Choice:
        return {"full": full, "small": small, "toy": toy}[self.size]

    def autocast(self) -> torch.autocast:
        # The cache would let all calls but the first skip the cast of their weights.
        return torch.autocast(self.device.type, self.dtype, self.precision != "fp32", cache_enabled=False)


@dataclass(frozen=True)
class Task:
    section: Section
    case: str
    contender: str
    measure: Callable[[], Row]

    @property
    def name(self) -> str:
        return f"{self.section}/{self.case}/{self.contender}"


Job = list[Task]
"""Tasks that one process runs in order."""


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def timing_fields(timing: Timing, calls: int = 1) -> Row:
    return {name: rounded(value / calls) for name, value in timing._asdict().items()}
