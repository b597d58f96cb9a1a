"""Optimizers and schedules whose learning rates stay in the same device tensors for a whole run."""

import math
import warnings
from typing import Any, get_args

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fastbin.errors import FastbinError, unknown_choice
from fastbin.models import no_decay
from fastbin.objectives.base import Objective, ParameterGroup
from fastbin.training.config import OptimizerName, Schedule, TrainConfig


class Lars(SGD):
    """SGD that scales each matrix's gradient to `trust` times the matrix's norm (arXiv 1708.03888).

    It rests on the fused SGD step, which reads its learning rate from the device and can be skipped there.
    """

    trust = 0.001

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        groups = [{**group, "lars_decay": group["weight_decay"], "weight_decay": 0.0} for group in groups]
        super().__init__(groups, momentum=momentum, fused=True)
        self.register_step_pre_hook(lambda *_: self._scale_gradients())

    @torch.no_grad()
    def _scale_gradients(self) -> None:
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients, decay = [weight.grad for weight in weights], group["lars_decay"]
            weight_norms = torch.stack(torch._foreach_norm(weights))
            norms = torch.stack(torch._foreach_norm(gradients))
            ratios = self.trust * weight_norms / (norms + decay * weight_norms)
            ratios = ratios.where((weight_norms > 0) & (norms > 0), 1)
            if decay:
                torch._foreach_add_(gradients, weights, alpha=decay)
            for gradient, ratio in zip(gradients, ratios, strict=True):
                if gradient.ndim > 1:
                    gradient.mul_(ratio)


def create_optimizer(objective: Objective, config: TrainConfig) -> Optimizer:
    """A fused optimizer for the trainable parameters, which must already be on their device."""
    groups = _parameter_groups(objective, config)
    if config.optimizer in ("adam", "adamw"):
        # Warm-up steps and short batches run outside the graph by design.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        adam = Adam if config.optimizer == "adam" else AdamW
        return adam(groups, fused=True, capturable=groups[0]["lr"].is_cuda)
    optimizer: Optimizer
    if config.optimizer == "sgd":
        optimizer = SGD(groups, momentum=config.momentum, fused=True)
    elif config.optimizer == "lars":
        optimizer = Lars(groups, momentum=config.momentum)
    else:
        raise unknown_choice("optimizer", config.optimizer, get_args(OptimizerName))
    if config.momentum:
        # Fused SGD's own buffers hold garbage if its first step is skipped, or a gradient comes late.
        for weight in trained_parameters(optimizer):
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def trained_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    """The optimizer's parameters, group by group. A checkpoint lists their state in this order."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def lr_factor(config: TrainConfig, step: int, steps: int) -> float:
    """The share of the peak learning rate at `step` (from 0) of `steps`."""
    warmup = round(steps * config.warmup_epochs / max(config.epochs, 1))
    if step < warmup:
        return (step + 1) / warmup
    progress = (step - warmup) / (steps - warmup)
    match config.schedule:
        case "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        case "linear":
            return 1 - progress
        case "step" if config.drop_every:
            return 0.1 ** (step // config.drop_every)
        case "step":
            return 0.1 ** sum(step >= round(milestone * steps) for milestone in config.milestones)
        case "constant":
            return 1.0
    raise unknown_choice("schedule", config.schedule, get_args(Schedule))


def set_lr(optimizer: Optimizer, factor: float) -> None:
    """Set each scheduled group's rate to `factor` times its peak, in place."""
    for group in optimizer.param_groups:
        if group["scheduled"]:
            group["lr"].fill_(group["peak_lr"] * factor)


def optimizer_state(optimizer: Optimizer) -> list[dict[str, Tensor]]:
    """Each parameter's state, in the order of `trained_parameters`."""
    return [optimizer.state.get(weight, {}) for weight in trained_parameters(optimizer)]


def load_optimizer_state(optimizer: Optimizer, states: list[dict[str, Tensor]]) -> None:
    """Restore `optimizer_state`'s list. Unlike `load_state_dict`, it keeps the rate tensors and memory layouts."""
    for weight, state in zip(trained_parameters(optimizer), states, strict=True):
        optimizer.state[weight] = {
            name: value.to(weight.device) if name == "step" else torch.empty_like(weight).copy_(value)
            for name, value in state.items()
        }


def _parameter_groups(objective: Objective, config: TrainConfig) -> list[dict[str, Any]]:
    undecayed = {objective.get_parameter(name) for name in no_decay(objective)}
    remaining = {weight for weight in objective.parameters() if weight.requires_grad}
    if not remaining:
        raise FastbinError("Nothing to train: every parameter is frozen.")
    members: dict[tuple[float, bool, float], list[nn.Parameter]] = {}
    for group in [*objective.parameter_groups(), ParameterGroup(list(objective.parameters()))]:
        for weight in group.parameters:
            if weight not in remaining:
                continue
            remaining.remove(weight)
            decay = config.weight_decay if group.weight_decay is None else group.weight_decay
            if weight in undecayed or (weight.ndim <= 1 and not config.decay_vectors):
                decay = 0.0
            members.setdefault((config.lr * group.lr_scale, group.scheduled, decay), []).append(weight)
    return [
        {
            "params": weights,
            "lr": torch.tensor(peak, dtype=torch.float32, device=weights[0].device),
            "peak_lr": peak,
            "scheduled": scheduled,
            "weight_decay": decay,
        }
        for (peak, scheduled, decay), weights in members.items()
    ]
