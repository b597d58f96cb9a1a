"""The base of the input quantizers whose levels start from the range of the data."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from fastbin.ops.quantize import Encoding, as_images, fake_quantize, measure_range
from fastbin.ops.ranges import merged_range, ranges_of_rows
from fastbin.quantizers.inputs import InputQuantizer
from fastbin.quantizers.running_range import Learned, RunningRange, is_recomputing
from fastbin.quantizers.spec import QuantizerSpec


class _RecentCalls:
    """What the last calls quantized with, for gradient checkpointing to repeat them after the range has moved on."""

    LONGEST = 64

    def __init__(self) -> None:
        self.seen: deque[tuple[Tensor, Tensor]] = deque(maxlen=self.LONGEST)
        self.repeated = False

    def add(self, kept: Tensor, observed: Tensor) -> None:
        if self.repeated:
            self.seen.clear()
            self.repeated = False
        self.seen.appendleft((kept, observed))

    def kept_for(self, x: Tensor) -> Tensor:
        """Calls are repeated in no fixed order, so each is known by the range of its input."""
        self.repeated = True
        kept, ranges = zip(*self.seen, strict=True)
        if len(kept) == 1:
            return kept[0]
        distances = torch.stack([merged_range(observed) for observed in ranges]) - merged_range(measure_range(x))
        return torch.stack(kept).index_select(0, distances.abs().sum(1).argmin()[None])[0]


class RangedInput(InputQuantizer):
    """Until training or calibration has given it a range, it quantizes each sample by the sample's own."""

    adjustable = approximates = True

    def __init__(self, spec: QuantizerSpec, channels: int, momentum: float | None = None) -> None:
        super().__init__(spec, channels)
        self.range = RunningRange(momentum)
        self._calls = _RecentCalls()
        self._looked_ahead = False

    def grid_of(self, ranges: Tensor, elements: int = 1) -> Tensor:
        """A row of a grid for each row of `ranges`, for samples of this many elements."""
        raise NotImplementedError

    def learned(self) -> Learned | None:
        """The parameter that adapts the grid, if the range does not move."""
        return None

    def forget_data(self) -> None:
        self.range.restart(self.learned())

    def grid(self) -> Tensor:
        return self.fitted(self.grid_of(self.range.current()))

    @property
    def has_codes(self) -> bool:
        return super().has_codes and not self.range.is_missing

    @property
    def needs_input(self) -> bool:
        # A checkpointed pass must be repeated the way it was run.
        repeats = is_recomputing() and self.range.is_running and (self._looked_ahead or len(self._calls.seen) > 1)
        return repeats or self.range.looks_ahead or super().needs_input

    def encoding(self, x: Tensor) -> Encoding:
        running, learned = self.range, self.learned()
        if not running.is_running:
            return Encoding(self._grid_for(x), self.rule)
        if is_recomputing():
            kept = self._calls.kept_for(x) if self._calls.seen else None
            if kept is not None and learned is not None:
                kept = self.fitted(self.grid_of(kept, x.shape[1:].numel()))
            return Encoding(self._grid_for(x) if kept is None else kept, self.rule)
        looks_ahead, is_eager = running.looks_ahead, not torch.compiler.is_compiling()
        if is_eager and looks_ahead != self._looked_ahead:
            self._looked_ahead = looks_ahead
            if learned is not None:
                self._calls.seen.clear()
        if is_eager:
            running.begin_call(x)
        if looks_ahead:
            running.look_ahead(x, learned)
        return Encoding(self._grid_for(x), self.rule, observe=looks_ahead or running.momentum is not None)

    def _grid_for(self, x: Tensor) -> Tensor:
        if self.overrides("grid", RangedInput):
            return self.grid()
        return self.fitted(self.grid_of(self.range.current(), x.shape[1:].numel()))

    def record(self, encoding: Encoding, observed: Tensor, elements: int = 1) -> None:
        if not torch.compiler.is_compiling() and observed.shape[1] > 0:
            # A learned grid must be made again, for its gradient. Only autograd may keep the grid itself alive.
            kept = encoding.grid.detach() if self.learned() is None else self.range.current().clone()
            self._calls.add(kept, observed)
            self.range.note_grid(encoding.grid)
        self.range.update(observed, elements)

    def watch(self, x: Tensor) -> None:
        if self.range.mode == "observe":
            self.range.watch(self.prepare(x))

    def pass_by(self, x: Tensor) -> None:
        if self.range.mode == "observe":
            self(x)  # it alone knows what it would have quantized

    def values_of(self, prepared: Tensor) -> Tensor:
        if not self.range.is_missing or prepared.numel() == 0:
            return super().values_of(prepared)
        samples = (prepared if prepared.dim() == 4 else as_images(prepared)).flatten(1)
        grid = self.grid_of(ranges_of_rows(samples.detach()), samples.shape[1])
        return fake_quantize(samples[None, :, :, None], grid, self.rule).reshape(prepared.shape)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_calls": _RecentCalls()}
