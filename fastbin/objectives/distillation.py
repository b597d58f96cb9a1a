"""A frozen teacher, and the loss that draws a student's predictions towards its own."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastbin.data.preprocessing import Preprocessing


def distillation_loss(logits: Tensor, teacher_logits: Tensor, temperature: float = 1.0) -> Tensor:
    """The mean KL(teacher || student) of `(B, classes)` logits at temperature T.

    It is multiplied by T², so that the gradient's size does not follow T. The teacher gets no gradient.
    """
    student = F.log_softmax(logits.float() / temperature, dim=-1)
    teacher = F.log_softmax(teacher_logits.detach().float() / temperature, dim=-1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


class Teacher(nn.Module):
    """A model that stays frozen in eval mode, and sees the student's images at its own size and scale."""

    gain: Tensor
    shift: Tensor

    def __init__(self, model: nn.Module, own: Preprocessing, students: Preprocessing) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()
        self.size, self.interpolation = own.size, own.interpolation
        # 16-bit files are scaled to 0-1 by the bits that each model takes to be in use.
        scale = 2.0 ** (students.bit_depth - own.bit_depth) if students.bit_depth and own.bit_depth else 1.0
        self.renormalises = (own.mean, own.std, 1) != (students.mean, students.std, scale)
        mean, std, student_mean, student_std = torch.tensor([own.mean, own.std, students.mean, students.std]).view(
            4, 3, 1, 1
        )
        self.register_buffer("gain", scale * student_std / std, persistent=False)
        self.register_buffer("shift", (scale * student_mean - mean) / std, persistent=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def adapt(self, images: Tensor) -> Tensor:
        """The student's `(B, 3, H, W)` input, resized and normalised as the teacher expects."""
        if self.renormalises:
            images = torch.addcmul(self.shift, images, self.gain)
        if images.shape[-2:] != (self.size, self.size):
            shrinks = images.shape[-1] > self.size
            images = F.interpolate(images, (self.size, self.size), mode=self.interpolation, antialias=shrinks)
        return images

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """The teacher's outputs for the student's images."""
        return self.model(self.adapt(images))
