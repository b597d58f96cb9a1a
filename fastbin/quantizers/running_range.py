"""The range of a tensor over the batches seen so far."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from fastbin.ops import host
from fastbin.ops.backend import uses_kernels, widened
from fastbin.ops.quantize import measure_range
from fastbin.ops.ranges import BATCHES, HIGHEST, LOWEST, MAGNITUDE, joined_parts, merged_range, update_range

_TRIALS = 2  # steps after the first. The training loop captures its CUDA graph in the fourth.
_FAR, _VERY_FAR = 4, 16
_MOST_LEVELS = 8
_NEGLIGIBLE = 1e-3  # of the highest value
_AUTOGRAD = ModuleTracker()


def is_recomputing() -> bool:
    """Whether this forward pass is gradient checkpointing's repeat of an earlier one."""
    return not torch.compiler.is_compiling() and _AUTOGRAD.is_bw


def is_signed(ranges: Tensor) -> Tensor:
    """For ranges as [rows, 4], whether each reaches below 0."""
    return ranges[:, LOWEST] < -_NEGLIGIBLE * ranges[:, HIGHEST]


def is_uniform(x: Tensor) -> Tensor:
    """Whether x holds one number throughout, or as images one colour."""
    axes = (0, 2, 3) if x.dim() == 4 and x.shape[2:].numel() > 1 else ()
    x = x.detach()  # or it saves tensors for backward, which a checkpoint's repeat would not
    return (x.amin(axes) == x.amax(axes)).all()


class Learned(NamedTuple):
    """The parameter with which a quantizer adapts its range, and the value that it starts from."""

    parameter: Tensor
    start: float

    @property
    def is_untrained(self) -> Tensor:
        return (self.parameter == self.start).all()


@dataclass
class _Pass:
    """What one forward pass of the model has shown so far, in all of its calls of one layer."""

    opened_by: object = None
    """None outside a tracked model's pass, where each call counts as a pass."""
    observed: list[tuple[Tensor, int]] = field(default_factory=list)
    """Each call's range parts and number of elements."""
    before: Tensor | None = None
    """The state before the pass, if the pass looked ahead."""
    is_untrained: Tensor | None = None
    is_blank: Tensor | None = None
    """Whether the model's input is uniform, as in a shape check, and so no data."""
    shape: torch.Size | None = None
    """Of the first call's input, unless that was compiled."""
    joins_step: bool = False
    trial: "_Trial | None" = None


class _Trial(NamedTuple):
    """How things stood before a pass that looked ahead, so that the next pass of its step can redo it."""

    state: Tensor
    trials_left: Tensor
    steps: int


class _Step:
    """Passes that wait for one backward pass, as when a detector calls a converted head on each pyramid level.

    Autograd keeps a pass's grid alive for just that long.
    """

    def __init__(self) -> None:
        self.grids: list[weakref.ref[Tensor]] = []
        self.shapes: list[torch.Size] = []
        self.observed: list[tuple[Tensor, int]] = []
        self.trial: _Trial | None = None

    def takes(self, shape: torch.Size, is_whole_pass: bool, on_trial: bool) -> bool:
        """Whether a pass whose first input has this shape belongs to the step."""
        if not self.grids or (on_trial and self.trial is None):
            return False
        is_level = shape[0] == self.shapes[0][0] and shape not in self.shapes and len(self.shapes) < _MOST_LEVELS
        if self.grids[0]() is None or self.grids[-1]() is None:
            return is_level and not torch.is_grad_enabled()  # with no graph, the sizes alone show a pyramid
        if not is_whole_pass:
            return True
        # Whole passes of one size are views or parts of a batch. On trial, another batch size is a shape check.
        return is_level if on_trial else shape.numel() != self.shapes[0].numel()

    def target(self, state: Tensor, observed: list[tuple[Tensor, int]]) -> Tensor:
        """The range parts to move towards, so that the step's moves add up to one towards all that it has seen."""
        earlier, self.observed = self.observed, self.observed + observed
        if not earlier:
            return joined_parts(observed)
        before, whole = (merged_range(joined_parts(each)) for each in (earlier, self.observed))
        self.observed = [(whole[:, None], sum(elements for _, elements in self.observed))]
        return (state[0, :BATCHES] + whole - before)[:, None]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Step, ()


class RunningRange(nn.Module):
    """Holds `state`, [1, 4]: lowest value, highest value, mean magnitude and batches seen.

    In training the first batch sets it, and each later pass moves it by `momentum`; 0 widens it, and None
    keeps it. The first batch may be a shape check, so it is on trial: in the next steps, a batch that is far
    from it takes its place.
    In mode "observe" the range widens to hold all that it is shown. In mode "frozen", as in evaluation, it stays.
    """

    state: Tensor
    trials_left: Tensor
    share: Tensor
    """0 before any data and then 1. An average of models that began before that holds this share of a range."""

    def __init__(self, momentum: float | None) -> None:
        super().__init__()
        self.momentum = momentum
        self.mode: Literal["running", "observe", "frozen"] = "running"
        self.register_buffer("state", torch.zeros(1, 4))
        self.register_buffer("trials_left", torch.tensor(float(_TRIALS)))
        self.register_buffer("share", torch.zeros(()))
        self._pass = _Pass()
        self._know(shown=False, settled=False)

    def _know(self, shown: bool, settled: bool) -> None:
        """Set what the host knows of the buffers, so that a step need not ask the device."""
        self.is_primed = settled
        self._was_shown, self._is_verified = shown, False
        self._trial_steps = self._elements = self._last_elements = 0
        self._step = _Step()

    @property
    def is_running(self) -> bool:
        return self.training and self.mode == "running"

    @property
    def looks_ahead(self) -> bool:
        """Whether a pass must show its input to `look_ahead` before that is quantized."""
        return self.is_running and not self.is_primed

    @property
    def is_calibrated(self) -> bool:
        """Whether any data was seen. This reads from the device."""
        return bool(self.state[0, BATCHES] > 0)

    @property
    def is_missing(self) -> bool:
        """Whether a pass has no range to use, and would not take one. Evaluation asks the device until it has."""
        if self._is_verified or self.is_running or self.state.is_meta:
            return False
        is_capturing = self.state.is_cuda and torch.cuda.is_current_stream_capturing()
        if not (self.training or self.mode != "running" or torch.compiler.is_compiling() or is_capturing):
            self._is_verified = self._was_shown = self.is_calibrated
        return not self._was_shown

    def current(self) -> Tensor:
        """The range to quantize with, [1, 4], in float32 or wider."""
        state = widened(self.state)
        return state if self.is_primed else state / self.share.where(self.share > 0, 1)

    def set(self, lowest: Tensor | float, highest: Tensor | float, magnitude: Tensor | float) -> None:
        """Take this range as calibrated."""
        self.state[0, LOWEST], self.state[0, HIGHEST], self.state[0, MAGNITUDE] = lowest, highest, magnitude
        self.state[0, BATCHES] = 1
        self._settle()

    def clear(self) -> None:
        """Let the next batch set the range."""
        self.state.zero_()
        self.share.zero_()
        self.trials_left.fill_(_TRIALS)
        self._know(shown=False, settled=False)

    @torch.no_grad()
    def restart(self, learned: Learned | None) -> None:
        """`clear`, and undo what training has made of the range."""
        self.clear()
        if learned is not None:
            learned.parameter.fill_(learned.start)

    def _settle(self) -> None:
        self.trials_left.zero_()
        self.share.fill_(1)
        self.is_primed = self._was_shown = True

    def start_observing(self) -> None:
        """Let the next input that is watched replace the range."""
        self._elements = 0

    def watch(self, x: Tensor) -> None:
        """In mode "observe", widen the range to hold x. The mean magnitude is that of all elements so far."""
        if self.mode != "observe" or x.numel() == 0:
            return
        if self._elements == 0 or x.numel() != self._last_elements:
            self.state[:, BATCHES] = self._elements / x.numel()
        self._elements, self._last_elements = self._elements + x.numel(), x.numel()
        update_range(uses_kernels(self.state), self.state, measure_range(x), 0.0)
        self._is_verified = False
        if torch.compiler.is_compiling() or not self.is_primed:  # a compiler that read it would compile twice
            self._settle()

    def begin_call(self, x: Tensor) -> None:
        """Find out whether the pass that quantizes x goes on with the last one's step. Not for a compiled call."""
        this = self._pass
        if not this.observed and this.before is None and x.dim():
            this.shape = x.shape
            this.joins_step = self._step.takes(x.shape, this.opened_by is not None, on_trial=not self.is_primed)

    def _begin_trial(self, x: Tensor, learned: Learned | None) -> None:
        this, step = self._pass, self._step
        this.before = self.current().clone()
        this.is_untrained = learned.is_untrained if learned and learned.parameter.requires_grad else None
        self.share.fill_(1)
        if torch.compiler.is_compiling():
            return
        if this.joins_step and step.trial is not None:
            this.before, this.observed, self._trial_steps = step.trial.state, list(step.observed), step.trial.steps
            self.trials_left.copy_(step.trial.trials_left)
        elif len(step.grids) > 1 and self._trial_steps >= _TRIALS:
            self.trials_left.zero_()  # the trial ends with this pass, which shows only a part of its step
        if this.opened_by is None and not self._was_shown and x.numel() > 1:  # as by `forward_features(zeros)`
            this.is_blank = is_uniform(x)
        this.trial = _Trial(this.before, self.trials_left.clone(), self._trial_steps)

    @torch.no_grad()
    def look_ahead(self, x: Tensor, learned: Learned | None = None) -> None:
        """Take the range of x if there is none, or if the one on trial does not fit x.

        Until `learned` has been trained any batch replaces it, so that it is that of the first real step.
        """
        if x.numel() == 0:
            return
        this = self._pass
        if this.before is None:
            self._begin_trial(x, learned)
        assert this.before is not None
        old, new = this.before, torch.zeros_like(this.before)
        update_range(uses_kernels(x), new, joined_parts([*this.observed, (measure_range(x), x.numel())]), 0.0)
        # A moving average soon catches up with a range that has grown. Gradient descent does not.
        misfits = _misfits(old, new, growth=_FAR if learned is not None and self._trial_steps else _VERY_FAR)
        if this.is_untrained is not None:
            misfits = misfits | this.is_untrained
        restarts = (old[:, BATCHES] == 0) | (misfits & (self.trials_left > 0))
        self.state.copy_(new.where(restarts & (new[:, BATCHES] > 0), old))
        self._was_shown = True

    def note_grid(self, grid: Tensor) -> None:
        """Take note of a call's grid, which shows when its backward pass runs. Not for a compiled call."""
        this = self._pass
        if this.shape is None:  # a later call of the pass
            return
        if not this.joins_step:
            self._step = _Step()
            if not self.is_primed and grid.requires_grad:  # a learned range's trial counts only the steps that train
                grid.register_hook(self._count_backward)
        self._step.grids.append(weakref.ref(grid))
        self._step.shapes.append(this.shape)
        this.shape = None

    def _count_backward(self, _: Tensor) -> None:
        self._trial_steps += 1

    def update(self, observed: Tensor, elements: int) -> None:
        """Take note of one call's range parts. The range moves once, when the model's pass ends."""
        if observed.shape[1] > 0:
            self._pass.observed.append((observed, elements))
        if self._pass.opened_by is None:
            self._end_pass()

    def open_pass(self, opener: object, is_blank: Tensor | None) -> None:
        if self._pass.opened_by is None:
            self._pass.opened_by, self._pass.is_blank = opener, is_blank

    def close_pass(self, opener: object) -> None:
        if self._pass.opened_by is opener:
            self._pass.opened_by = None
            self._end_pass()

    def _end_pass(self) -> None:
        this = self._pass
        if this.trial is not None:
            self._step.trial, self._step.observed = this.trial, this.observed
            this.trial = None
        if this.observed:
            if self.momentum is not None:
                joins = self.is_primed and not torch.compiler.is_compiling()
                target = self._step.target(self.state, this.observed) if joins else joined_parts(this.observed)
                update_range(uses_kernels(self.state), self.state, target, self.momentum)
            if self.is_primed and torch.compiler.is_compiling():  # where the host stopped counting early
                self.trials_left.sub_(1).clamp_(min=0)
            this.observed = []
        if this.before is not None:
            self._count_trial(this.before, this.is_untrained, this.is_blank)
        this.before = this.is_untrained = this.is_blank = None

    def _count_trial(self, before: Tensor, is_untrained: Tensor | None, is_blank: Tensor | None) -> None:
        counts = before[0, BATCHES] > 0
        if is_untrained is not None:
            counts = counts & ~is_untrained
        if is_blank is not None:
            is_blank = is_blank.to(before.device)
            self.state.copy_(before.where(is_blank, self.state))
            counts = counts & ~is_blank
        self.trials_left.sub_(counts.float()).clamp_(min=0)
        if torch.compiler.is_compiling():
            # Counting would compile each step anew. A learned range looks ahead until `start_epoch`.
            self.is_primed = is_untrained is None
            return
        if any(idle is not None and host.is_readable(idle) and idle for idle in (is_untrained, is_blank)):
            self._trial_steps = 0  # as in a timing loop, which may be long
        if is_blank is not None and host.is_readable(is_blank) and is_blank:
            self._step.trial = None
        if self._trial_steps >= _TRIALS:
            self._settle()
        elif is_untrained is None:
            self._trial_steps += 1

    def end_finished_trial(self) -> None:
        """Stop looking ahead if the trial is over. This reads from the device."""
        if not self.is_primed and not self.state.is_meta and self.trials_left == 0 and self.share == 1:
            self.is_primed = self._was_shown = self.is_calibrated

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        state = state_dict.get(prefix + "state")
        if state is not None and prefix + "share" not in state_dict and state.shape == self.state.shape:
            is_set = (state[0, BATCHES] > 0).to(state.dtype)  # 0.1.0 saved the state alone
            added = {"state": state * is_set, "share": is_set, "trials_left": _TRIALS * (1 - is_set)}
            state_dict = state_dict | {prefix + name: tensor for name, tensor in added.items()}
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if state is not None and not self.state.is_meta:
            self._know(shown=self.is_calibrated, settled=False)
            self.end_finished_trial()

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        replica._pass, replica._step = _Pass(), _Step()  # each runs in a thread of its own
        return replica


def _misfits(old: Tensor, new: Tensor, growth: float) -> Tensor:
    """Whether `old` is of no use for the batch `new`."""
    old_span, new_span = (each[:, HIGHEST] - each[:, LOWEST] for each in (old, new))
    has_shrunk = (_FAR * new_span < old_span) | (_FAR * new[:, MAGNITUDE] < old[:, MAGNITUDE])
    return has_shrunk | (new[:, MAGNITUDE] > growth * old[:, MAGNITUDE]) | (is_signed(new) != is_signed(old))
