"""The file that a run resumes from."""

from io import BytesIO
from pathlib import Path
from typing import Any

import torch

from fastbin.errors import FastbinError
from fastbin.training.folder import write_file
from fastbin.training.optimizers import load_optimizer_state, optimizer_state
from fastbin.training.step import TrainStep

_FORMAT_KEY, _FORMAT = "fastbin_checkpoint", 1


def write_checkpoint(path: Path, step: TrainStep, position: dict[str, Any]) -> None:
    """Write the objective's, optimizer's and loss scaler's state, atomically. `position` holds plain values."""
    content = {
        _FORMAT_KEY: _FORMAT,
        "position": position,
        "objective": step.objective.state_dict(),
        "optimizer": optimizer_state(step.optimizer),
        "scaler": step.scaler.state_dict(),
    }
    serialised = BytesIO()
    torch.save(content, serialised)
    write_file(path, serialised.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    """What `write_checkpoint` wrote, on the CPU. Only tensors and plain values are read, so no code can run."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises nearly anything on bytes that are not its own
        raise FastbinError(f"Cannot read {path}: it is damaged, or not a fastbin checkpoint.") from error
    if not isinstance(content, dict) or _FORMAT_KEY not in content:
        raise FastbinError(f"{path} is not a fastbin checkpoint.")
    if content[_FORMAT_KEY] != _FORMAT:
        raise FastbinError(f"{path} has checkpoint format {content[_FORMAT_KEY]}; this fastbin reads format {_FORMAT}.")
    return content


def restore(step: TrainStep, content: dict[str, Any]) -> None:
    """Load what `read_checkpoint` gave into the step's objective, optimizer and loss scaler."""
    try:
        step.objective.load_state_dict(content["objective"])
    except RuntimeError as error:
        first_cause = str(error).splitlines()[1].strip()[:300]
        raise FastbinError(f"The checkpoint does not fit this run's model. {first_cause}") from error
    load_optimizer_state(step.optimizer, content["optimizer"])
    if content["scaler"]:
        step.scaler.load_state_dict(content["scaler"])
