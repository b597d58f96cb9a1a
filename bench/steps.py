"""Whole training steps: forward, backward and optimizer, on prepared batches already on the device."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn

from bench import workloads
from bench.peers.libraries import LIBRARIES, installed_libraries
from bench.peers.minmax import Rounding
from bench.peers.step import PlainStep
from bench.rows import Row
from bench.tasks import OURS, Job, Settings, Task, rounded, timing_fields
from bench.timing import captured, time_call
from bench.turns import compiled, take_turn
from bench.workloads import LR, WORKLOADS, Workload, peer_inputs, random_batch
from fastbin.data.batches import Batch
from fastbin.training.graph import WARMUP_STEPS

OWN_LOOP = "fastbin, own loop"
FLOAT = "float, compiled"
BATCHES = 4

Step = Callable[[int], Tensor]
"""Trains on the batch of this number, and gives the loss."""


def step_jobs(settings: Settings) -> tuple[list[Job], list[Job]]:
    """The jobs of the main table, and those that look for a still better peer."""
    first: list[Job] = []
    later: list[Job] = []
    for full in WORKLOADS:
        workload = full.at(settings.size)
        libraries = _libraries(workload)

        def job(*contenders: str, workload: Workload = workload) -> Job:
            return [
                Task("steps", workload.name, name, partial(measure_step, workload, name, settings))
                for name in contenders
            ]

        if settings.on_gpu:
            first += [job(OURS, "eager", OWN_LOOP, *libraries), job("compiled"), job(FLOAT)]
            later += [job(f"{library}, compiled") for library in libraries] + [job("compiled, max-autotune")]
        else:  # it has no graph, so a user's own loop is the same step
            first += [job(OURS, "compiled", "eager", *libraries, "float")]
    return first, sorted(later, key=lambda job: "autotune" in job[0].contender)


def _libraries(workload: Workload) -> list[str]:
    """None of them has IR-Net, BBG, ReActNet or SSQL."""
    mostly = nn.Linear if workload.model.startswith(("vit", "convnext")) else nn.Conv2d
    return list(installed_libraries(mostly)) if workload.bits else []


def measure_step(workload: Workload, contender: str, settings: Settings) -> Row:
    device, on_gpu = settings.device, settings.on_gpu
    batches = [random_batch(workload, number, device) for number in range(BATCHES)]
    # This sets the running ranges and compiles fastbin's kernels, ahead of the turn. Its shape is another
    # one, or cuDNN would keep the algorithms that it picked on a crowded card.
    primer = random_batch(workload, BATCHES, device, max(workload.batch // 4, 4))
    data_bytes = torch.cuda.memory_allocated(device) if on_gpu else 0
    build = _fastbin_step if contender in (OURS, OWN_LOOP) else _peer_step
    step, settle = build(workload, contender, settings, primer, batches)
    if on_gpu:
        torch.cuda.empty_cache()  # a waiting worker must not hold the card's memory
    if "compiled" not in contender:
        take_turn()
    first_loss = step(0).item()
    if on_gpu:  # the first step's peak holds the trials of cuDNN and Inductor
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    step, numbers = settle(), cycle(range(BATCHES))
    last_loss: deque[Tensor] = deque(maxlen=1)
    timing = time_call(lambda: last_loss.append(step(next(numbers))), device, settings.seconds)
    if not last_loss[0].isfinite():
        raise FloatingPointError("The loss is no longer finite.")
    row = {"batch": workload.batch, "side": workload.side, "goals": workload.goals, **timing_fields(timing)}
    peak = (torch.cuda.max_memory_allocated(device) - data_bytes) / 2**20 if on_gpu else None
    return row | {"first_loss": rounded(first_loss), "peak_mib": peak and round(peak)}


def _untuned() -> AbstractContextManager[None]:
    """cuDNN's trials may take all free memory, which a worker that is stopped among them would keep."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=False)


def _fastbin_step(
    workload: Workload, contender: str, settings: Settings, primer: Batch, batches: list[Batch]
) -> tuple[Step, Callable[[], Step]]:
    """The first step, and a function that gives the step to be timed."""
    trainer: Callable[[Batch], Tensor]
    if contender == OURS:
        recipe_step = workloads.train_step(workload, settings.device, settings.precision)
        objective = recipe_step.objective
        with _untuned():
            recipe_step.loss(primer)[0].backward()

        def trainer(batch: Batch) -> Tensor:
            return recipe_step(batch)["loss"]
    else:  # what a user gets who only converts the model: no graph, and weights quantized layer by layer
        objective = workloads.objective(workload)
        trainer = plain = PlainStep(objective, workload.optimizer, LR, settings.device, settings.dtype)
        plain.function = lambda batch: objective(batch)[0]
        with _untuned():
            plain.loss(primer).backward()
    objective.zero_grad()

    def step(number: int) -> Tensor:
        objective.start_step(number, BATCHES)
        return trainer(batches[number])

    def settle() -> Step:
        for number in range(WARMUP_STEPS + 1 if settings.on_gpu or settings.size != "toy" else 0):
            step(number % BATCHES)
        if contender == OURS and recipe_step.graph is not None and not recipe_step.graph.replays:
            raise RuntimeError("The step was not captured.")
        return step

    return step, settle


def _peer_step(
    workload: Workload, contender: str, settings: Settings, primer: Batch, batches: list[Batch]
) -> tuple[Step, Callable[[], Step]]:
    kind = contender.partition(",")[0]
    quantized = kind != "float"
    rounding = LIBRARIES.get(kind, Rounding)
    module = workloads.peer_loss(workload, rounding) if quantized else workloads.float_loss(workload)
    plain = PlainStep(module, workload.optimizer, LR, settings.device, settings.dtype)
    with torch.no_grad(), _untuned():
        plain.loss(*peer_inputs(workload, primer, 0, quantized))
    inputs = [peer_inputs(workload, batch, number, quantized) for number, batch in enumerate(batches)]

    def step(number: int) -> Tensor:
        return plain(*inputs[number])

    if "compiled" not in contender:
        return step, lambda: step
    plain.function = compiled(module, autotune="autotune" in contender)

    def settle() -> Step:
        """One graph for the whole step leaves out more than Inductor's own, which end at the optimizer."""
        if not settings.on_gpu:
            return step
        static = [tensor.clone() for tensor in inputs[0]]
        replay = captured(lambda: plain(*static), settings.device)

        def replayed(number: int) -> Tensor:
            for target, source in zip(static, inputs[number], strict=True):
                target.copy_(source)
            return replay()

        return replayed

    return step, settle
