"""A DeepLabv3+ head on a fastbin backbone, for classes or for depth."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.ops import Conv2dNormActivation

from fastbin.data.dense import VOID
from fastbin.tasks.dense.metrics import DepthScores, SegmentationScores
from fastbin.tasks.downstream.model import DownstreamModel, in_groups
from fastbin.tasks.downstream.pyramid import Pyramid

ATROUS_RATES = (3, 6, 9)  # DeepLab's 6, 12 and 18 at stride 16
DETAIL_CHANNELS = 48
LONGEST_ASPECT = 16


class DeepLab(DownstreamModel):
    """Atrous pooling at stride 32, sharpened with the map at stride 4.

    The backbone is not dilated: a frozen one then computes just what it was trained to, at half the cost.
    """

    mean: Tensor
    std: Tensor

    def build(self, backbone: nn.Module) -> None:
        spec, width = self.spec, self.spec.head_width
        self.pyramid = Pyramid(backbone, (4, 32))
        self.detail = Conv2dNormActivation(self.pyramid.channels[0], DETAIL_CHANNELS, 1)
        self.context = ASPP(self.pyramid.channels[1], ATROUS_RATES, width)
        self.merge = Conv2dNormActivation(DETAIL_CHANNELS + width, width, 3)
        self.output = nn.Conv2d(width, len(spec.classes) or 1, 1)
        for name, values in (("mean", spec.mean), ("std", spec.std)):
            self.register_buffer(name, 255 * torch.tensor(values)[:, None, None], persistent=False)

    @property
    def backbone(self) -> nn.Module:
        return self.pyramid.body

    def forward(self, images: Tensor) -> Tensor:
        """Logits or log-depths at the images' size, for pixels from 0 to 255."""
        return F.interpolate(self._at_stride_4(images), images.shape[-2:], mode="bilinear")

    def _at_stride_4(self, images: Tensor) -> Tensor:
        fine, coarse = self.pyramid((images - self.mean) / self.std)
        context = F.interpolate(self.context(coarse), fine.shape[-2:], mode="bilinear")
        return self.output(self.merge(torch.cat([context, self.detail(fine)], dim=1))).float()

    @torch.no_grad()
    def predict(self, images: Sequence[Tensor]) -> list[Tensor]:
        return in_groups(self._predict_alike, images)

    def _predict_alike(self, images: list[Tensor]) -> list[Tensor]:
        batch, size = torch.stack(images).float(), images[0].shape[-2:]
        if self.spec.image_size:
            # A sliver of an image would otherwise grow without bound.
            scale = self.spec.image_size / max(min(size), max(size) / LONGEST_ASPECT)
            scaled = [max(round(side * scale), 32) for side in size]
            batch = F.interpolate(batch, scaled, mode="bilinear", antialias=True)
        # One at a time: the logits of a whole batch of photos take many gigabytes.
        outputs = self._at_stride_4(batch).split(1)
        return [self.decode(F.interpolate(output, size, mode="bilinear"))[0] for output in outputs]

    def decode(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        raise NotImplementedError

    def scores(self) -> SegmentationScores | DepthScores:
        raise NotImplementedError


class Segmenter(DeepLab):
    task = "segmentation"

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(dim=1)

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        total = F.cross_entropy(self(images), targets.long(), ignore_index=VOID, reduction="sum")
        return total / (targets != VOID).sum().clamp(min=1)  # the built-in mean is NaN if all is void

    def scores(self) -> SegmentationScores:
        return SegmentationScores(len(self.spec.classes), self.mean.device)


class DepthEstimator(DeepLab):
    task = "depth"

    def decode(self, outputs: Tensor) -> Tensor:
        return outputs[:, 0].exp()

    def loss(self, images: Tensor, targets: Tensor) -> Tensor:
        """The mean squared error of log-depth: the square of the score."""
        measured = targets > 0
        errors = self(images)[:, 0] - targets.where(measured, 1).log()
        return (errors * measured).square().sum() / measured.sum().clamp(min=1)

    def scores(self) -> DepthScores:
        return DepthScores(self.mean.device)
