"""What the training loop needs to know about a method."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastbin import models

Scalars = dict[str, Tensor]


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters that depart from the run's learning rate or weight decay."""

    parameters: list[nn.Parameter]
    lr_scale: float = 1.0
    scheduled: bool = True
    """False holds the learning rate at its peak, with no warm-up."""
    weight_decay: float | None = None
    """None takes the run's."""


class ModelLoss(nn.Module):
    """A loss that works on a model without owning it: its parameters and state are its own alone."""

    model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        vars(self)["model"] = model  # plain assignment would register it as a part

    def join_model(self) -> None:
        """Move to the model's device, in float32 unless the model is wider."""
        weight = next(self.model.parameters())
        self.to(weight.device, torch.promote_types(weight.dtype, torch.float32))


def nest_keys(state: dict[str, Tensor], prefix: str, name: str, part: nn.Module) -> None:
    """Rename the keys of a state that 0.1.0 wrote, when the objective itself held what its `part` now holds."""
    moved = tuple(f"{prefix}{child}." for child, _ in part.named_children())
    for key in [key for key in state if key.startswith(moved)]:
        state[f"{prefix}{name}.{key.removeprefix(prefix)}"] = state.pop(key)


class Objective(nn.Module):
    """A model, its loss, and all else that training changes: heads, banks, queues, moving averages.

    A run resumes from `state_dict()` alone, and one rank's copy stands for all. The loop keeps BatchNorm
    statistics and quantizer ranges equal on all ranks; update banks and queues from `ranks.gather`.

    `forward` and `after_step` are captured in a CUDA graph. They update tensors in place, never wait for
    the device, and read no Python value that changes from step to step.
    """

    capturable: bool = True
    """False if shapes depend on the data: every step then runs eagerly."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Any]) -> tuple[Tensor, Scalars]:
        """The mean loss of a prepared batch, and scalars to log.

        With gradient accumulation it is called on each part of the batch, each followed by its backward.
        """
        raise NotImplementedError

    def start_epoch(self, epoch: int, epochs: int) -> None:
        """Called before an epoch's first step. Change buffers in place, alike on all ranks."""
        models.start_epoch(self.model, epoch, epochs)

    def start_step(self, step: int, steps: int) -> None:
        """Fill the device tensors that this step reads. Runs on the host, outside the graph."""

    def after_step(self) -> None:
        """Runs after the optimizer, without gradients."""
        models.after_step(self.model)

    def parameter_groups(self) -> list[ParameterGroup]:
        """The parameters with a rate or decay of their own. Each belongs to the first group that lists it."""
        return []

    def trained_model(self) -> nn.Module:
        """The model that is evaluated and saved."""
        return self.model

    def save(self, path: Path, metadata: Mapping[str, Any]) -> None:
        """Write the run's model file. Called on one rank."""
        models.save(self.trained_model(), path, dict(metadata))
