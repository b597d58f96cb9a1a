"""Worker processes that load batches ahead of the step, and the copy to the device."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from fastbin.data.batches import Batch
from fastbin.errors import FastbinError

MOST_WORKERS = 32
JOBS_AHEAD = 2  # for each worker


def default_workers() -> int:
    """This process's share of the machine's cores, less one for the training loop."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1, 1), MOST_WORKERS)


def job_buffer(*shape: int) -> Tensor:
    """Uninitialised uint8 for one output of the running job; call it once a job.

    In a worker it is shared memory that later jobs use again, which spares a page fault every 4 KiB.
    """
    worker = get_worker_info()
    if worker is None or not isinstance(jobs := worker.dataset, _Jobs):
        return torch.empty(shape, dtype=torch.uint8)
    if jobs.slot not in jobs.buffers or jobs.buffers[jobs.slot].shape != shape:
        jobs.buffers[jobs.slot] = torch.empty(shape, dtype=torch.uint8).share_memory_()
    return jobs.buffers[jobs.slot]


class Prefetcher:
    """Runs `load(job)` in workers that last across epochs, and yields the batches in order, on the device."""

    def __init__(self, load: Callable[[Any], Batch], device: torch.device, workers: int | None = None) -> None:
        workers = default_workers() if workers is None else workers
        if workers < 0:
            raise FastbinError(f"The number of workers must not be negative; got {workers}.")
        self.device = device
        # A slot comes round again only after the batch in it has been copied out.
        self.slots = (JOBS_AHEAD + 1) * max(workers, 1)
        self.jobs: list[tuple[int, Any]] = []
        self.loader = DataLoader(
            _Jobs(load),
            batch_size=None,
            sampler=self.jobs,
            collate_fn=_unchanged,
            num_workers=workers,
            prefetch_factor=JOBS_AHEAD if workers else None,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=_live_as_long_as_the_parent,
            generator=torch.Generator(),  # or the workers' seeds would be drawn from the global one
        )

    def __call__(self, jobs: Iterable[Any]) -> Iterator[Batch]:
        """A new call abandons the one before it."""
        self.jobs[:] = ((position % self.slots, job) for position, job in enumerate(jobs))
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        for batch in self.loader:
            if isinstance(batch, FastbinError):
                raise FastbinError(str(batch))  # raising `batch` would tie the workers into a reference cycle
            yield {key: self._send(value, stream) for key, value in batch.items()}

    def _send(self, value: Any, stream: torch.cuda.Stream | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        if stream is None:
            return value.to(self.device, copy=value.is_shared())
        # The host runs ahead of the device, so on its own stream this copy overlaps the previous step.
        with torch.cuda.stream(stream):
            value = value.to(self.device, non_blocking=True)
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_stream(stream)
        value.record_stream(consumer)
        return value


class _Jobs(Dataset):
    def __init__(self, load: Callable[[Any], Batch]) -> None:
        self.load, self.slot = load, 0
        self.buffers: dict[int, Tensor] = {}

    def __getitem__(self, slot_and_job: tuple[int, Any]) -> Batch | FastbinError:
        self.slot, job = slot_and_job
        try:
            return self.load(job)
        except FastbinError as error:
            return error  # raised here, DataLoader would put a traceback into its message


def _unchanged(batch: Any) -> Any:
    return batch


def _live_as_long_as_the_parent(worker: int) -> None:
    # Ctrl-C and launchers signal the whole group, and a dying worker would abort the parting checkpoint.
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)

    def exit_with_parent() -> None:
        # DataLoader notices a killed parent only after seconds, and a forked worker holds the parent's locks.
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
