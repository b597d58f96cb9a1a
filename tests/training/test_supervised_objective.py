from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastbin.data import Normalize, Preprocessing
from fastbin.objectives.distillation import Teacher, distillation_loss
from fastbin.objectives.moving_average import MovingAverage
from fastbin.objectives.supervised import Supervised
from fastbin.training.accuracy import evaluate_classifier
from tests.training.toy import ToyBatches, toy_model

SMALL = Preprocessing(size=6)


def test_mixup_blends_labels_as_it_blends_images():
    labels = torch.arange(4000) % 4
    linear, seen = nn.Linear(4, 4), []
    linear.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    objective = Supervised(nn.Sequential(nn.Flatten(), linear), mixup=0.5, label_smoothing=0.1)
    loss, _ = objective({"images": F.one_hot(labels).float().view(-1, 4, 1, 1), "labels": labels})
    blend = seen[0]
    torch.testing.assert_close(loss, F.cross_entropy(linear(blend), blend, label_smoothing=0.1))
    own = blend.gather(1, labels[:, None])
    assert (own.mean().item(), own.var().item()) == pytest.approx((0.5, 1 / 8), abs=0.02)  # Beta(0.5, 0.5)


def test_distillation_by_its_formula():
    student, teacher = torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log()
    divergence = 0.9 * torch.tensor(1.8).log() + 0.1 * torch.tensor(0.2).log()
    torch.testing.assert_close(distillation_loss(student, teacher), divergence)
    torch.testing.assert_close(distillation_loss(3 * student, 3 * teacher, temperature=3), 9 * divergence)


def test_a_teacher_stays_frozen_and_can_replace_the_labels():
    student, teacher = toy_model(), toy_model()
    before = deepcopy(teacher.state_dict())
    objective = Supervised(
        student, teacher=Teacher(teacher, SMALL, SMALL), label_weight=0, distill_weight=2, temperature=1
    ).train()
    batch = next(ToyBatches().epoch(0))
    loss, _ = objective(batch)
    loss.backward()
    expected = 2 * distillation_loss(student(batch["images"]), teacher(batch["images"]))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(teacher.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in teacher.parameters())
    assert all(weight.grad is not None for weight in student.parameters())


def test_a_teacher_sees_images_at_its_own_size_and_scale():
    own = Preprocessing(size=12, mean=(0.5, 0.4, 0.3), std=(0.5, 0.6, 0.7))
    colours = torch.randint(256, (2, 3, 1, 1))
    seen = Teacher(nn.Identity(), own, SMALL)(Normalize(SMALL)(colours.expand(-1, -1, 6, 6)))
    torch.testing.assert_close(seen, Normalize(own)(colours.expand(-1, -1, 12, 12)))


def test_the_moving_average_warms_up_and_copies_what_is_no_statistic():
    model = nn.BatchNorm1d(1)
    holder = nn.Sequential(model)
    holder.register_buffer("bits", torch.zeros(()))
    average, expected = MovingAverage(holder, decay=0.3), 1.0
    for update, decay in enumerate([1 / 10, 2 / 11, 3 / 12, 0.3, 0.3]):
        for tensor in (model.weight.data, model.running_var, model.num_batches_tracked, holder.bits):
            tensor.fill_(update)
        average.update(holder)
        expected = decay * expected + (1 - decay) * update
    mean = average.model[0]
    assert (mean.weight.item(), mean.running_var.item()) == pytest.approx((expected, expected))
    assert (mean.num_batches_tracked, average.model.bits, average.train().model.training) == (4, 4, False)


def test_accuracy_counts_each_image_and_gives_nan_no_credit():
    batches = ToyBatches(samples=23, batch_size=5, shuffled=False)
    batches.images = -torch.arange(8.0).repeat(23, 1).view(23, 8, 1, 1)
    batches.labels = torch.arange(23) % 8
    metrics = evaluate_classifier(nn.Flatten(), batches)
    assert (metrics["top1"], metrics["top5"], metrics["samples"]) == (100 * 3 / 23, 100 * 15 / 23, 23)
    assert metrics["loss"] == pytest.approx(F.cross_entropy(batches.images.flatten(1), batches.labels))
    assert evaluate_classifier(lambda images: images.flatten(1) * torch.nan, batches)["top5"] == 0


def test_a_teacher_sees_16_bit_files_at_its_own_depth():
    values, (mean, std) = torch.rand(2, 3, 4, 4) * 4096, (0.4, 0.2)
    own, students = (Preprocessing(size=4, mean=(mean,) * 3, std=(std,) * 3, bit_depth=bits) for bits in (14, 12))
    adapted = Teacher(torch.nn.Identity(), own, students).adapt((values / 2**12 - mean) / std)
    torch.testing.assert_close(adapted, (values / 2**14 - mean) / std)
