"""The scalars and timings of the steps since the last row of the log."""

import time
from collections import defaultdict

import torch
from torch import Tensor

from fastbin.objectives import ranks
from fastbin.objectives.base import Scalars

_STEPS_AHEAD = 3


class _Mark:
    """A moment in the device's work. On a GPU, host time says little: the host only queues steps."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_until(self, later: "_Mark") -> float:
        if self._event is None or later._event is None:
            return later._time - self._time
        return self._event.elapsed_time(later._event) / 1000


class Window:
    """Call `fetching`, `stepping` and `stepped` around each step. Only reading it waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[_Mark, _Mark, _Mark]] = []
        self._scalars: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._images = 0

    def __len__(self) -> int:
        return len(self._marks)

    def fetching(self) -> None:
        self._fetch = _Mark(self._device)

    def stepping(self) -> None:
        self._start = _Mark(self._device)

    def stepped(self, scalars: Scalars, images: int) -> None:
        self._marks.append((self._fetch, self._start, _Mark(self._device)))
        for name, value in scalars.items():
            self._scalars[name].append(value)
        self._images += images
        if len(self) > _STEPS_AHEAD:
            # The GPU keeps work in hand, yet a request to stop does not queue behind seconds of it.
            self._marks[-1 - _STEPS_AHEAD][-1].wait()

    def halted_steps(self) -> int:
        """How many of the last steps were halted, on any rank."""
        return int(ranks.sum_over_ranks(torch.stack(self._scalars["halted"])).count_nonzero())

    def take_means(self) -> dict[str, float]:
        """Means over the steps and the ranks, and this rank's timings. Empties the window."""
        names = [name for name in self._scalars if name != "halted"]
        # A step that fp16 skipped has an infinite gradient norm.
        series = [torch.stack(self._scalars[name]) for name in names]
        means = torch.stack([values.where(values.isfinite(), torch.nan).nanmean() for values in series])
        row = dict(zip(names, (ranks.sum_over_ranks(means) / ranks.world_size()).tolist(), strict=True))
        waiting = sum(fetch.seconds_until(start) for fetch, start, _ in self._marks)
        stepping = sum(start.seconds_until(end) for _, start, end in self._marks)
        row |= {
            "images_per_second": self._images / (waiting + stepping),
            "step_seconds": stepping / len(self),
            "data_wait_seconds": waiting / len(self),
        }
        self._marks.clear()
        self._scalars.clear()
        self._images = 0
        return row
