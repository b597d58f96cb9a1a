"""A run that takes a fraction of a second, yet has every kind of state that a real one has."""

import json
import os
import signal
from dataclasses import dataclass

import torch
from torch import nn

import fastbin
from fastbin.objectives import ranks
from fastbin.objectives.supervised import Supervised
from fastbin.training import TrainConfig, run_recipe, start, train
from fastbin.training.accuracy import evaluate_classifier

SAMPLES, CLASSES, VALIDATION = 72, 3, 23
TIMINGS = {"images_per_second", "step_seconds", "data_wait_seconds"}


@dataclass(frozen=True, kw_only=True)
class ToyConfig(TrainConfig):
    model: str = "toy"
    scheme: str | None = "float"
    epochs: int = 3
    batch_size: int = 16  # five steps an epoch, the last one short
    lr: float = 0.05
    log_every: int = 2
    precision: str = "fp32"


def toy_model(scheme="float", norm=nn.BatchNorm2d):
    layers = []
    for channels in (3, 8, 8):
        layers += [nn.Conv2d(channels, 8, 3, padding=1, bias=False), norm(8), nn.Hardtanh()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, CLASSES))
    return model if scheme == "float" else fastbin.quantize(model, scheme)


class ToyBatches:
    """Images whose brightest channel is their class. `before(epoch, position, batch)` sees each."""

    def __init__(self, samples=SAMPLES, batch_size=16, device="cpu", shuffled=True, before=None):
        self.samples, self.batch_size, self.shuffled, self.before = samples, batch_size, shuffled, before
        labels = torch.arange(samples) % CLASSES
        images = torch.randn(samples, 3, 6, 6, generator=torch.Generator().manual_seed(samples))
        images[torch.arange(samples), labels] += 1
        self.images, self.labels = images.to(device), labels.to(device)

    def __len__(self):
        return -(-self.samples // self.batch_size)

    def epoch(self, epoch, start=0):
        order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(epoch))
        for position, rows in list(enumerate(order.split(self.batch_size)))[start:]:
            rows = rows[ranks.rank() :: ranks.world_size()]
            batch = {"images": self.images[rows], "labels": self.labels[rows]}
            if self.before:
                self.before(epoch, position, batch)
            yield batch

    def prepare(self, batch):
        noise = 0.1 * torch.randn_like(batch["images"]) if self.shuffled else 0
        return batch | {"images": (batch["images"] + noise).contiguous(memory_format=torch.channels_last)}


class ToyObjective(Supervised):
    """Adds a second forward pass, a queue fed by all ranks, a weight that follows the step, and a change
    at the start of each epoch that must not be made twice."""

    def __init__(self, model):
        super().__init__(model, label_smoothing=0.1, mixup=0.4, ema=0.9)
        self.register_buffer("queue", torch.randn(32, CLASSES))
        self.register_buffer("weight", torch.zeros(()), persistent=False)

    def forward(self, batch):
        loss, scalars = super().forward(batch)
        logits = self.model(batch["images"].flip(-1)).float()
        pull = (logits.mean(0) - self.queue.mean(0)).square().mean()
        self.queue.copy_(torch.cat([ranks.gather(logits), self.queue])[: len(self.queue)])
        return loss + self.weight * pull, scalars | {"pull": pull}

    def start_epoch(self, epoch, epochs):
        super().start_epoch(epoch, epochs)
        self.queue += torch.randn_like(self.queue)

    def start_step(self, step, steps):
        self.weight.fill_(0.1 * step / steps)

    def save(self, path, metadata):
        path.write_bytes(b"a model")


def train_toy(config, before=None, samples=SAMPLES, change=lambda objective: None):
    """Returns the result and the objective."""
    device = start(config).device
    objective = ToyObjective(toy_model(config.scheme))
    change(objective)
    validation = ToyBatches(VALIDATION, 8, device, shuffled=False)
    batches = ToyBatches(samples, config.batch_size, device, before=before)
    result = train(config, objective, batches, lambda: evaluate_classifier(objective.trained_model(), validation))
    return result, objective


def signal_at(number, epoch, position):
    """A `before` that sends this process a real signal."""

    def before(*now):
        if now[:2] == (epoch, position):
            os.kill(os.getpid(), signal.Signals(number))

    return before


def saved(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True, map_location="cpu")


def saved_step(folder):
    return saved(folder)["position"]["step"]


def rows(folder, split):
    everything = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row for row in everything if row["split"] == split]


def assert_same_run(folder, expected):
    for part in ("objective", "optimizer"):
        torch.testing.assert_close(saved(folder)[part], saved(expected)[part], rtol=0, atol=0)
    assert rows(folder, "val") == rows(expected, "val")
    steps = [row["step"] for row in rows(folder, "train")]
    assert steps == sorted(set(steps))


if __name__ == "__main__":
    run_recipe(train_toy, ToyConfig())
