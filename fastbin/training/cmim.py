"""The flags and presets of the CMIM recipes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from fastbin.data.splits import Dataset
from fastbin.objectives.cmim_loss import TEACHER_WEIGHT, WEIGHT, Form, LeaveOut
from fastbin.ops.critic import MAX_KERNEL_FEATURES, CriticForm
from fastbin.training.classification import ClassificationConfig

# On held-out images, the released code's settings beat the teacher-free form's cautious ones by several points.
TEACHER_FORM: dict[str, Any] = {"cmim_weight": TEACHER_WEIGHT, "cmim_warmup": 0.0, "cmim_train_heads": False}
PAPER: dict[str, Any] = {
    "cmim_form": "pooled",
    "cmim_warmup": 0.0,
    "cmim_taps": ("*",),
    "cmim_leave_out": "image",
    "cmim_bank_size": None,
}
RELEASED = TEACHER_FORM | {
    "cmim_form": "teacher",
    "cmim_negatives": 4096,
    "cmim_bank_size": None,
    "distill_weight": 0.0,
}


@dataclass(frozen=True, kw_only=True)
class CmimConfig(ClassificationConfig):
    """Train a binary network with contrastive mutual information maximisation (CMIM)."""

    preset: Literal["paper", "released"] | None = None
    """Start from the paper's CMIM settings, or from those of its released code, which needs a --teacher."""
    cmim_weight: float = WEIGHT
    """Weight of the contrastive loss. 0 trains the plain scheme. The teacher form starts from 3.2."""
    cmim_warmup: float = 0.5
    """Share of the run over which that weight rises from 0."""
    cmim_form: Form | None = None
    """What is contrasted. None is teacher if there is a --teacher, and otherwise pooled."""
    cmim_critic: CriticForm = "nce"
    """The paper's noise-contrastive loss, or InfoNCE."""
    cmim_tau: float = 0.1
    """Temperature of the critic."""
    cmim_taps: tuple[str, ...] = ()
    """Patterns of the binary layers whose inputs are read, '*' for all. By default the last of each stage."""
    cmim_beta: float = 2.0
    """Each tap weighs this many times as much as the one before."""
    cmim_negatives: int = 4096
    """Bank rows drawn for each step."""
    cmim_leave_out: LeaveOut = "class"
    """What is no negative for an image: its whole class, or only itself."""
    cmim_bank_size: int | None = 65536
    """Most rows in a bank. None keeps one for every image; 0 takes the negatives from the batch."""
    cmim_bank_momentum: float = 0.5
    """Share of a bank row that survives its update."""
    cmim_features: int = 128
    """Width of the embeddings."""
    cmim_train_heads: bool = True
    """Train the linear maps to the embeddings. The released code leaves them random."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_range("cmim_weight", "cmim_bank_size", low=0)
        self.require_range("cmim_warmup", "cmim_bank_momentum", low=0, high=1)
        self.require_range("cmim_tau", "cmim_beta", low=0.001)
        self.require_range("cmim_negatives", low=1)
        self.require_range("cmim_features", low=2, high=MAX_KERNEL_FEATURES)

    @property
    def form(self) -> Form:
        return self.cmim_form or ("teacher" if self.teacher else "pooled")

    def cmim_options(self, dataset: Dataset) -> dict[str, Any]:
        """The keyword arguments of `CMIMLoss`. A bank has no more rows than the data set has training images."""
        images = len(dataset.train)
        options = {name.removeprefix("cmim_"): value for name, value in vars(self).items() if name.startswith("cmim_")}
        rows = images if self.cmim_bank_size is None else min(self.cmim_bank_size, images)
        return options | {"form": self.form, "bank_size": rows}


def with_presets(defaults: CmimConfig, paper: Mapping[str, Any]) -> Callable[[CmimConfig], CmimConfig]:
    """`run_recipe`'s `defaults_for`: --preset and the teacher form change the defaults.

    `paper` holds what --preset paper sets in this recipe alone.
    """
    presets = {"paper": PAPER | dict(paper), "released": RELEASED}

    def defaults_for(chosen: CmimConfig) -> CmimConfig:
        if chosen.preset is not None:
            return replace(defaults, **presets[chosen.preset])
        return replace(defaults, **TEACHER_FORM) if chosen.form == "teacher" else defaults

    return defaults_for
