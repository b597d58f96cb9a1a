"""One optimizer step, from a raw batch to updated weights."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from fastbin.data.batches import Batch
from fastbin.errors import FastbinError
from fastbin.layers import batched_weights
from fastbin.models import regularization
from fastbin.objectives.base import Objective, Scalars
from fastbin.training.config import Precision, TrainConfig
from fastbin.training.graph import GraphedStep
from fastbin.training.host import has_bfloat16, keep_freed_memory, sound_bfloat16, strided_float_convolutions
from fastbin.training.optimizers import create_optimizer, trained_parameters
from fastbin.training.processes import average_statistics, distribute

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class TrainStep:
    """Augmentation, forward, backward and optimizer, with no wait for the device.

    `step = TrainStep(objective, batches.prepare, config, device)`, then `step(batch)` for each raw batch.
    It moves the objective to the device. Give an `accelerator` to train on several processes.

    From the first loss or gradient that is not finite, the optimizer changes nothing and the scalar
    "halted" is 1. So the caller may look many steps later and still find the weights that failed.
    """

    def __init__(
        self,
        objective: Objective,
        prepare: Callable[[Batch], Batch],
        config: TrainConfig,
        device: torch.device,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.objective = objective.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self._module = distribute(objective, config, accelerator) if accelerator else objective
        self._prepare = prepare
        self._config = config
        self._device = device
        self.dtype = autocast_dtype(config.precision, device)
        self.optimizer = create_optimizer(objective, config)
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self._parameters = trained_parameters(self.optimizer)
        self._average_statistics = average_statistics(objective)
        self._recomputes = any(getattr(part, "grad_checkpointing", False) for part in objective.modules())
        self._penalises = regularization(objective.model) is not None
        self._halted = torch.zeros((), dtype=torch.bool, device=device)
        is_exposed = device.type == "cpu" and self.dtype != torch.float32
        self._guarded = strided_float_convolutions(objective) if is_exposed else []
        self._names: list[str] = []
        self.graph: GraphedStep | None = None
        if device.type == "cpu":
            keep_freed_memory()
        if device.type == "cuda" and objective.capturable:
            torch.backends.cudnn.benchmark = True
            if config.cuda_graph and self._module is objective:
                self.graph = GraphedStep(self._run, device, forget=self.optimizer.zero_grad)

    def __call__(self, batch: Batch, eager: bool = False) -> Scalars:
        """Returns "loss", "grad_norm", "halted" and the objective's scalars. Hooks need an `eager` step."""
        values = self.graph(batch, eager) if self.graph else self._run(batch)
        return dict(zip(self._names, values.unbind(), strict=True))

    def loss(self, batch: Batch, module: nn.Module | None = None) -> tuple[Tensor, Scalars]:
        """The forward pass alone, on a raw batch."""
        batch = self._prepare(batch)
        model = self.objective.model
        with (
            # Autocast's cache would hand a weight cast without gradient to a later pass that needs one.
            torch.autocast(self._device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False),
            nullcontext() if self._recomputes else batched_weights(model),
            _explaining_batch_norm(),
        ):
            loss, scalars = (self.objective if module is None else module)(batch)
        penalty = regularization(model) if self._penalises else None
        return loss if penalty is None else loss + penalty, scalars

    def parts(self, batch: Batch) -> list[tuple[Batch, float]]:
        """The parts over which gradients accumulate, each with its share of the batch."""
        size = batch_length(batch)
        count = min(self._config.accumulate, size // 2)  # BatchNorm needs two samples
        if count <= 1:
            return [(batch, 1.0)]
        rows = [slice(size * part // count, size * (part + 1) // count) for part in range(count)]
        return [
            (
                {name: value[part] if _has_rows(value) else value for name, value in batch.items()},
                (part.stop - part.start) / size,
            )
            for part in rows
        ]

    def _run(self, batch: Batch) -> Tensor:
        scalars = self._accumulate_gradients(batch)
        with torch.no_grad():
            scalars |= self._update_weights(scalars["loss"])
            self.optimizer.zero_grad()
            self._average_statistics()
            self.objective.after_step()
        self._names = list(scalars)
        return torch.stack([value.float().reshape(()) for value in scalars.values()])

    def _accumulate_gradients(self, batch: Batch) -> Scalars:
        means: Scalars = {}
        parts = self.parts(batch)
        no_sync = getattr(self._module, "no_sync", nullcontext)
        for number, (part, share) in enumerate(parts, start=1):
            with nullcontext() if number == len(parts) else no_sync(), sound_bfloat16(self._guarded):
                loss, scalars = self.loss(part, self._module)
                self.scaler.scale(loss if share == 1 else loss * share).backward()
            for name, value in {"loss": loss, **scalars}.items():
                weighted = value.detach() if share == 1 else value.detach().float() * share
                means[name] = means[name] + weighted if name in means else weighted
        return means

    def _update_weights(self, loss: Tensor) -> Scalars:
        self.scaler.unscale_(self.optimizer)
        gradients = [weight.grad for weight in self._parameters if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if self._config.clip_grad is not None:
            nn.utils.clip_grads_with_norm_(self._parameters, self._config.clip_grad, norm)
        if self.scaler.is_enabled():  # in fp16 an overflowing gradient only lowers the loss scale
            self._halted |= ~loss.isfinite()
            skip = self._halted | ~norm.isfinite()
        else:
            self._halted |= ~(loss + norm).isfinite()
            skip = self._halted
        self.optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self.scaler.update()
        return {"grad_norm": norm, "halted": self._halted}


@contextmanager
def _explaining_batch_norm() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise FastbinError(
            "This model has a BatchNorm on 1 x 1 feature maps, which cannot train on one image at a time. "
            "Give each process at least 2: raise --batch-size, add training images, or use fewer processes."
        ) from None


def autocast_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """The dtype of the products: as asked, else the launcher's, else bfloat16 where the hardware has it."""
    on_gpu = device.type == "cuda"
    has_bf16 = (
        torch.cuda.is_bf16_supported(including_emulation=False) if on_gpu else device.type == "cpu" and has_bfloat16()
    )
    if precision != "auto":
        return _DTYPES[precision]
    # "no" is also what the launcher passes when it was told nothing.
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launched == "no":
        return torch.bfloat16 if has_bf16 else torch.float32
    if launched not in _DTYPES:
        raise FastbinError(f"Mixed precision {launched} is not supported: choose bf16 or fp16.")
    return _DTYPES[launched]


def batch_length(batch: Batch) -> int:
    """The number of samples in a batch."""
    return next(len(value) for value in batch.values() if _has_rows(value))


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim > 0)
