"""The range of a tensor over the batches seen so far."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from fastbin.ops.backend import uses_kernels, widened
from fastbin.ops.quantize import measure_range
from fastbin.ops.ranges import update_range

_UNCALIBRATED = (-4.0, 4.0, 0.8, 0.0)  # about right for values of unit deviation
_NEGLIGIBLE = 1e-3  # of the highest value
_AUTOGRAD = ModuleTracker()


def is_recomputing() -> bool:
    """Whether this forward pass is gradient checkpointing's repeat of an earlier one."""
    return not torch.compiler.is_compiling() and _AUTOGRAD.is_bw


class RunningRange(nn.Module):
    """Holds `state`: lowest value, highest value, mean magnitude and batches seen.

    In training the first batch sets it, and later ones move it by `momentum`. In mode "observe" it widens
    to hold all that it is shown, and in mode "frozen", as in evaluation, it stays.
    """

    state: Tensor

    def __init__(self, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        self.mode: Literal["running", "observe", "frozen"] = "running"
        self.register_buffer("state", torch.tensor([_UNCALIBRATED]))
        # True once the state is known to be set, so that a step need not ask the device.
        self.is_primed = False
        self._primed_last_pass = self._checked = False

    @property
    def is_running(self) -> bool:
        return self.training and self.mode == "running"

    @property
    def needs_input(self) -> bool:
        # A checkpointed pass must be repeated the way it was run.
        return self.is_running and (not self.is_primed or (is_recomputing() and self._primed_last_pass))

    @property
    def is_calibrated(self) -> bool:
        """Whether any batch was seen. This reads from the device."""
        return bool(self.state[0, 3] > 0)

    @property
    def magnitude(self) -> Tensor:
        return widened(self.state[:, 2])

    @property
    def is_signed(self) -> Tensor:
        # A moving average of models never quite forgets the negative end of the first guess.
        return self.state[:, 0] < -_NEGLIGIBLE * self.state[:, 1]

    def prime(self, x: Tensor) -> None:
        """In training, take the range of x if there is none yet."""
        needed = self.needs_input and x.numel() > 0
        if not torch.compiler.is_compiling():
            self._primed_last_pass = needed
        if needed:
            first = self.state.clone()
            update_range(uses_kernels(x), first, measure_range(x), 0.0)
            self.state.copy_(self.state.where(self.state[:, 3:] > 0, first))
            self.is_primed = True

    def warn_if_unset(self) -> None:
        if self.is_primed or self._checked or self.training or torch.compiler.is_compiling() or self.state.is_meta:
            return
        self.is_primed, self._checked = self.is_calibrated, True  # once, since it waits for the device
        if not self.is_primed:
            warnings.warn(
                "A quantized model is evaluated with guessed ranges. Train it, or call fastbin.calibrate.",
                stacklevel=1,
            )

    def update(self, observed: Tensor) -> None:
        if observed.shape[1] > 0:
            momentum = 0.0 if self.mode == "observe" else self.momentum
            update_range(uses_kernels(self.state), self.state, observed, momentum)

    def watch(self, x: Tensor) -> None:
        if self.mode == "observe":
            self.update(measure_range(x))

    def clear(self) -> None:
        """Let the next batch set the range."""
        self.state[:, 3] = 0
        self.is_primed = False

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.is_primed = False
