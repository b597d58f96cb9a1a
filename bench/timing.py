"""Timing a call, by CUDA events on a GPU and by the clock elsewhere."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch

Result = TypeVar("Result")

SHORTEST_SAMPLE_MS = 2.0
FEWEST_SAMPLES, MOST_SAMPLES = 3, 50


class Timing(NamedTuple):
    """Of one call: the median, the first and last decile, and the process's CPU time over all threads."""

    median_ms: float
    low_ms: float
    high_ms: float
    cpu_ms: float


def time_call(call: Callable[[], object], device: torch.device, seconds: float = 1.0) -> Timing:
    """Warm up with one call, then sample for about `seconds`. Short calls are timed in runs."""
    estimate = max(_samples(call, device, 1, 1)[0], 1e-3)
    if estimate < 100 * seconds:  # cheap enough to ask again, now that it is warm
        estimate = max(_samples(call, device, 1, 2)[0], 1e-3)
    run = math.ceil(SHORTEST_SAMPLE_MS / estimate) if seconds else 1
    count = min(max(round(1000 * seconds / (run * estimate)), FEWEST_SAMPLES), MOST_SAMPLES)
    started = time.process_time()
    samples = _samples(call, device, count, run)
    cpu_ms = 1000 * (time.process_time() - started) / (count * run)
    deciles = statistics.quantiles(samples, n=10, method="inclusive")
    return Timing(statistics.median(samples), deciles[0], deciles[-1], cpu_ms)


def _samples(call: Callable[[], object], device: torch.device, count: int, run: int) -> list[float]:
    if device.type != "cuda":
        marks = [time.perf_counter()]
        for _ in range(count):
            for _ in range(run):
                call()
            marks.append(time.perf_counter())
        return [1000 * (end - start) / run for start, end in pairwise(marks)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    torch.cuda.synchronize(device)
    events[0].record()
    for event in events[1:]:
        for _ in range(run):
            call()
        event.record()
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) / run for start, end in pairwise(events)]


def captured(call: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """On a GPU, the replay of `call` as one CUDA graph. It must return no tensor that needs a gradient."""
    if device.type != "cuda":
        return call
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(2):
            call()
    torch.cuda.current_stream(device).wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        result = call()

    def replay(_inputs_kept_alive: object = call) -> Result:
        graph.replay()
        return result

    return replay
