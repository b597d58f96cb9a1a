"""Ctrl-C and SIGTERM as requests to stop after the current step."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class Stopped(BaseException):
    """A signal cut short a block that could be left at any moment."""


class StopRequest:
    """Within the block, `signal` is the number of the first signal received, or 0.

    A second Ctrl-C interrupts at once. A SIGTERM never does: launchers follow a Ctrl-C with one.
    """

    def __init__(self) -> None:
        self.signal = 0
        self._interruptible = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    @contextmanager
    def interruptible(self, enabled: bool = True) -> Iterator[None]:
        """Raise `Stopped` on a signal, in work that changes nothing and may take long."""
        self._interruptible = enabled
        try:
            if enabled and self.signal:
                raise Stopped
            yield
        finally:
            self._interruptible = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        if self.signal:
            return
        self.signal = number
        if hasattr(signal, "SIGCHLD"):
            # Accelerate's launcher also terminates the data workers, and torch's handler for a dead
            # worker would raise in the middle of the step or the checkpoint.
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if self._interruptible:
            raise Stopped
