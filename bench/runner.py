"""Runs jobs in worker processes within a time budget, and stores each row as it comes.

Workers build and compile side by side. While one measures, all others are stopped, so that it has the card
and the cores to itself. A task that fails, crashes or hangs gets a row with its error, and the rest of its
job goes on in a new process.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

from bench.rows import ROOT, Row, append_row, cores
from bench.tasks import Job, Settings, Task

Plan = Callable[[Settings], list[Job]]
LOG = "workers.log"


def _inductor_settings(job: Job, parallel: int) -> dict[str, str]:
    """A stopped worker may hold a lock in Inductor's cache, so each job has its own, which a later run finds again."""
    if parallel == 1:
        return {}
    usual = os.getenv("TORCHINDUCTOR_CACHE_DIR") or os.path.join(tempfile.gettempdir(), f"torchinductor_{os.getuid()}")
    return {
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(usual, f"bench-{zlib.crc32(job[-1].name.encode()):08x}"),
        "TORCHINDUCTOR_COMPILE_THREADS": str(min(cores(), max(2 * cores() // parallel, 1))),
    }


class Worker:
    def __init__(self, plan: Plan, settings: Settings, rank: int, job: Job, parallel: int) -> None:
        self.rank, self.tasks = rank, deque(job)
        self.wanted_seconds: float | None = None
        self.connection, theirs = Pipe()
        with theirs, (settings.output / LOG).open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "bench.worker", str(theirs.fileno())],
                cwd=ROOT,
                env=os.environ | _inductor_settings(job, parallel),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.connection.send((plan, settings, [task.name for task in job]))

    def fileno(self) -> int:
        return self.connection.fileno()

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for a group that has ended
            os.killpg(self.process.pid, number)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()


class Runner:
    """Args:
    plan: A module-level function, which each worker calls again to find its tasks by name.
    run: Marks the rows, so that ratios are taken only within a run.
    """

    def __init__(self, plan: Plan, settings: Settings, run: str, parallel: int) -> None:
        self._plan, self._settings, self._run, self._parallel = plan, settings, run, parallel
        self._waiting: list[tuple[int, Job]] = []
        self._workers: list[Worker] = []
        self._measuring: Worker | None = None
        self._turn_ends = 0.0
        self.rows: list[Row] = []

    def run(self, jobs: list[Job], deadline: float) -> list[Task]:
        """Returns the tasks that were not reached by the deadline, which is in `time.monotonic`."""
        self._waiting = list(enumerate(jobs))
        self._settings.output.mkdir(parents=True, exist_ok=True)
        try:
            while (self._waiting or self._workers) and time.monotonic() < deadline:
                if self._measuring is None:
                    self._start_workers()
                    self._grant_turn()
                self._listen(deadline)
        finally:
            for worker in self._workers:
                worker.close()
        left = [(worker.rank, list(worker.tasks)) for worker in self._workers] + self._waiting
        return [task for _, job in sorted(left, key=lambda pair: pair[0]) for task in job]

    def _start_workers(self) -> None:
        self._waiting.sort(key=lambda pair: pair[0])
        while self._waiting and len(self._workers) < self._parallel:
            self._workers.append(Worker(self._plan, self._settings, *self._waiting.pop(0), self._parallel))

    def _grant_turn(self) -> None:
        ready = [worker for worker in self._workers if worker.wanted_seconds is not None]
        if not ready or any(worker.tasks[0].section == "tests" for worker in self._workers):
            return
        chosen = self._measuring = min(ready, key=lambda worker: worker.rank)
        self._signal_others(signal.SIGSTOP)
        self._turn_ends = time.monotonic() + (chosen.wanted_seconds or 0)
        chosen.wanted_seconds = None
        with suppress(OSError):  # it has died meanwhile, which listening finds out
            chosen.connection.send("go")

    def _signal_others(self, number: signal.Signals) -> None:
        for worker in self._workers:
            if worker is not self._measuring:
                worker.signal(number)

    def _listen(self, deadline: float) -> None:
        measuring = self._measuring
        limit = min(deadline, self._turn_ends) if measuring else deadline
        listened: list = [measuring] if measuring else self._workers
        heard: list = wait(listened, max(limit - time.monotonic(), 0))
        if measuring and not heard and time.monotonic() >= self._turn_ends:
            self._finish(measuring, {"error": "It hung, and was stopped."}, survives=False)
        for worker in heard:
            try:
                kind, content = worker.connection.recv()
            except (EOFError, OSError):
                kind, content = "failed", f"Its process ended with status {worker.process.wait()}."
            if kind == "turn":
                worker.wanted_seconds = content
            else:
                self._finish(worker, content if kind == "row" else {"error": content}, survives=kind == "row")

    def _finish(self, worker: Worker, fields: Row, survives: bool) -> None:
        task, settings = worker.tasks.popleft(), self._settings
        names = {"section": task.section, "case": task.case, "contender": task.contender}
        method = {"run": self._run, "size": settings.size, "precision": settings.precision}
        self.rows.append(append_row(settings.output / "timings.jsonl", names | fields | method))
        outcome = fields.get("error") or (f"{fields['median_ms']:g} ms" if "median_ms" in fields else "done")
        print(f"{task.name}: {outcome}", flush=True)
        if not (survives and worker.tasks):
            worker.close()
            self._workers.remove(worker)
            self._waiting += [(worker.rank, list(worker.tasks))] if worker.tasks else []
        if worker is self._measuring:
            self._signal_others(signal.SIGCONT)
            self._measuring = None
