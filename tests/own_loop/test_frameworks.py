"""Both losses under Lightning and the Hugging Face Trainer: they train, and resume as an unbroken run."""

import os
from copy import deepcopy
from unittest.mock import patch

import lightning
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification, ViTModel

import fastbin
from fastbin import CMIMLoss, SSQLLoss
from fastbin.objectives.ssql_methods import MoCo
from tests.training.children import forget_the_device

TINY = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
IMAGES = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
SAMPLES = [{"pixel_values": image, "labels": row % 2, "indices": row} for row, image in enumerate(IMAGES)]
EXAMPLE = {"pixel_values": IMAGES[:2]}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class WithCmim(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = fastbin.quantize(ViTForImageClassification(ViTConfig(num_hidden_layers=1, **TINY)), "bnn", EXAMPLE)
        self.added = CMIMLoss(self.model, EXAMPLE, bank_size=len(SAMPLES), features=8)

    def forward(self, pixel_values, labels, indices):
        with self.added.watch():
            outputs = self.model(pixel_values, labels=labels)
        return {"loss": outputs.loss + self.added(indices, labels), "logits": outputs.logits}


class WithSsql(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = ViTModel(ViTConfig(num_hidden_layers=1, **TINY))
        self.added = SSQLLoss(self.model, EXAMPLE, MoCo(16, 8, momentum=0.9, queue_size=16))

    def forward(self, pixel_values, labels, indices):
        return {"loss": self.added({"pixel_values": pixel_values}, {"pixel_values": pixel_values.flip(-1)})}


class Lit(lightning.LightningModule):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def training_step(self, batch):
        return self.module(**batch)["loss"]

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


def under_lightning(module, folder, resume):
    every_epoch = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=every_epoch, num_sanity_val_steps=0, **quiet)
    loader = DataLoader(SAMPLES, batch_size=8)
    trainer.fit(Lit(module), loader, loader, ckpt_path=folder / "epoch=0.ckpt" if resume else None)


def under_hugging_face(module, folder, resume):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    steps = {"num_train_epochs": 2, "per_device_train_batch_size": 8, "save_strategy": "epoch"}
    arguments = TrainingArguments(folder, learning_rate=0.01, eval_strategy="epoch", **steps, **quiet)
    trainer = Trainer(module, arguments, train_dataset=SAMPLES, eval_dataset=SAMPLES)
    trainer.train(str(folder / "checkpoint-2") if resume else None)


@pytest.fixture(autouse=True)
def _own_accelerator():
    """The Trainer leaves its settings in Accelerate's shared state and in the environment."""
    forget_the_device()
    with patch.dict(os.environ):
        yield
    forget_the_device()


@pytest.mark.parametrize("framework", [under_lightning, under_hugging_face])
@pytest.mark.parametrize("kind", [WithCmim, WithSsql])
def test_trains_and_resumes(framework, kind, tmp_path):
    whole = kind()
    first, resumed = deepcopy(whole), deepcopy(whole)
    framework(whole, tmp_path, resume=False)
    for part in ("model", "added"):
        before, after = (getattr(each, part).state_dict() for each in (first, whole))
        assert sum(not before[key].equal(after[key]) for key in before if key.endswith("weight")) >= 2
    framework(resumed, tmp_path, resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
