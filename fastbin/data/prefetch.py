"""Worker processes that load batches ahead of the step, and the copy to the device."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from fastbin.data.batches import Batch
from fastbin.errors import FastbinError

MOST_WORKERS = 32


def default_workers() -> int:
    """This process's share of the machine's cores, less one for the training loop."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1, 1), MOST_WORKERS)


class Prefetcher:
    """Runs `load(job)` in workers that last across epochs, and yields the batches in order, on the device."""

    def __init__(
        self, load: Callable[[Any], Batch], device: torch.device, workers: int | None = None
    ) -> None:
        workers = default_workers() if workers is None else workers
        if workers < 0:
            raise FastbinError(f"The number of workers must not be negative; got {workers}.")
        self.device = device
        self.jobs: list[Any] = []
        self.loader = DataLoader(
            _Jobs(load),
            batch_size=None,
            sampler=self.jobs,
            collate_fn=_unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=_leave_process_group,
            generator=torch.Generator(),  # or the workers' seeds would be drawn from the global one
        )

    def __call__(self, jobs: Iterable[Any]) -> Iterator[Batch]:
        """A new call abandons the one before it."""
        self.jobs[:] = jobs
        stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        for batch in self.loader:
            if isinstance(batch, FastbinError):
                raise FastbinError(str(batch))  # raising `batch` would tie the workers into a reference cycle
            yield {key: self._send(value, stream) for key, value in batch.items()}

    def _send(self, value: Any, stream: torch.cuda.Stream | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        if stream is None:
            return value.to(self.device)
        # The host runs ahead of the device, so on its own stream this copy overlaps the previous step.
        with torch.cuda.stream(stream):
            value = value.to(self.device, non_blocking=True)
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_stream(stream)
        value.record_stream(consumer)
        return value


class _Jobs(Dataset):
    def __init__(self, load: Callable[[Any], Batch]) -> None:
        self.load = load

    def __getitem__(self, job: Any) -> Batch | FastbinError:
        try:
            return self.load(job)
        except FastbinError as error:
            return error  # raised here, DataLoader would put a traceback into its message


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_process_group(worker: int) -> None:
    """Ctrl-C and launchers signal the whole group, and a dying worker would abort the parting checkpoint."""
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
