"""Plans whose tasks misbehave. Workers import them by name."""

import os
import time

from bench.tasks import Task
from bench.turns import take_turn


def _fine():
    take_turn()
    return {"median_ms": 1.0}


def _raises():
    raise ValueError("bad shape")


def _hangs(seconds):
    take_turn(seconds)
    time.sleep(600)


def misbehaving(settings):
    measures = {
        "raises": _raises,
        "crashes": lambda: os._exit(7),
        "hangs": lambda: _hangs(0.1),
        "fine": _fine,
    }
    return [[Task("steps", name, "fastbin", measure) for name, measure in measures.items()]]


def endless(settings):
    def note_process():
        (settings.output / "pid").write_text(str(os.getpid()))
        return _fine()

    return [
        [Task("steps", "first", "fastbin", note_process), Task("steps", "endless", "fastbin", lambda: _hangs(600))],
        [Task("steps", "never", "fastbin", _fine)],
    ]


def crowded(settings):
    """One worker writes to a file until the other has watched that file, in its turn and after."""
    ticks, done = settings.output / "ticks", settings.output / "done"

    def tick():
        with ticks.open("ab", buffering=0) as file:
            while not done.exists():
                file.write(b".")
                time.sleep(0.005)
        return {}

    def watch():
        while not ticks.exists():
            time.sleep(0.01)
        take_turn()
        time.sleep(0.05)  # for the signal to arrive
        before = ticks.stat().st_size
        time.sleep(0.3)
        done.touch()
        return {"ticks": ticks.stat().st_size - before}

    return [[Task("steps", "ticking", "compiled", tick)], [Task("steps", "watching", "fastbin", watch)]]
