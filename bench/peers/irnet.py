"""IR-Net with the CMIM loss in plain PyTorch: the peer of the timings and of the accuracy comparisons.

`IRNet` is the network and `CMIM` the loss around it. The surrogate's schedule lives in buffers and nothing
reads a value on the host, so both compile to one graph. Run this file to train on CIFAR class folders:

    python bench/peers/irnet.py --data cifar10 --model resnet20_cifar --epochs 400
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

# Widths of the stages, and blocks in each.
NETS = {
    "resnet18": ((64, 128, 256, 512), 2),
    "resnet18_cifar": ((64, 128, 256, 512), 2),
    "resnet20_cifar": ((16, 32, 64), 3),
}


class Sign(torch.autograd.Function):
    """+1 from zero up and -1 below, with the error decay estimator as its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sharpness: Tensor, peak: Tensor) -> Tensor:
        ctx.save_for_backward(x, sharpness, peak)
        return x.sign().add_(0.5).sign_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, sharpness, peak = ctx.saved_tensors
        return torch.ops.aten.tanh_backward(gradient, (x * sharpness).tanh_()).mul_(peak), None, None


def pool(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The mean over the pixels, taken so that its gradient is channels-last too."""
    return x.permute(0, 2, 3, 1).mean((1, 2), dtype=dtype)


class BinaryConv(nn.Conv2d):
    sharpness: Tensor
    peak: Tensor

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1, bias=False)
        self.register_buffer("sharpness", torch.ones(()), persistent=False)
        self.register_buffer("peak", torch.ones(()), persistent=False)

    def sign(self, x: Tensor) -> Tensor:
        return Sign.apply(x, self.sharpness, self.peak)

    def forward(self, signs: Tensor) -> Tensor:
        deviation, mean = torch.std_mean(self.weight, (1, 2, 3), keepdim=True)
        standard = (self.weight - mean) / deviation
        scale = standard.detach().abs().mean((1, 2, 3), keepdim=True).log2().round().exp2()
        return F.conv2d(signs, self.sign(standard) * scale, None, self.stride, self.padding)


class PaddedShortcut(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2))


class Block(nn.Module):
    """Two binary convolutions, each with a shortcut of its own."""

    def __init__(self, inputs: int, outputs: int, padded: bool) -> None:
        super().__init__()
        self.conv1, self.bn1 = BinaryConv(inputs, outputs, outputs // inputs), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = BinaryConv(outputs, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample: nn.Module = nn.Identity()
        if inputs != outputs and padded:
            self.downsample = PaddedShortcut()
        elif inputs != outputs:
            self.downsample = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The output, and the second convolution's input after and before the sign."""
        middle = F.hardtanh(self.bn1(self.conv1(self.conv1.sign(x))).add_(self.downsample(x)))
        signs = self.conv2.sign(middle)
        return F.hardtanh(self.bn2(self.conv2(signs)).add_(middle)), (signs, middle)


class IRNet(nn.Module):
    """`net(images)` gives logits. Parameters have the names of timm's ResNet."""

    def __init__(self, name: str, classes: int, first_sharpness: float = 0.01) -> None:
        super().__init__()
        self.widths, blocks = NETS[name]
        self.first_sharpness = first_sharpness
        inputs, small = self.widths[0], name.endswith("_cifar")
        self.conv1 = nn.Conv2d(3, inputs, *((3, 1, 1) if small else (7, 2, 3)), bias=False)
        self.bn1 = nn.BatchNorm2d(inputs)
        self.maxpool = nn.Identity() if small else nn.MaxPool2d(3, 2, 1)
        for number, width in enumerate(self.widths, start=1):
            padded = name == "resnet20_cifar"
            stage = [Block(width if index else inputs, width, padded) for index in range(blocks)]
            self.add_module(f"layer{number}", nn.ModuleList(stage))
            inputs = width
        self.head_norm = nn.BatchNorm1d(inputs)
        self.fc = nn.Linear(inputs, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        self.start_epoch(0, 1)

    def start_epoch(self, epoch: int, epochs: int) -> None:
        sharpness = self.first_sharpness * (10 / self.first_sharpness) ** (epoch / epochs)
        for module in self.modules():
            if isinstance(module, BinaryConv):
                module.sharpness.fill_(sharpness)
                module.peak.fill_(max(sharpness, 1))

    def logits_and_taps(self, images: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        x = self.maxpool(F.hardtanh(self.bn1(self.conv1(images))))
        taps = []
        for number in range(1, len(self.widths) + 1):
            for block in getattr(self, f"layer{number}"):
                x, tap = block(x)
            taps.append(tap)
        return self.fc(self.head_norm(pool(x))), taps

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_taps(images)[0]


class CMIM(nn.Module):
    """`loss(images, labels, indices)`: cross-entropy plus teacher-free CMIM on the last tap of each stage.

    Negatives are shared by the batch, so all taps and both directions are one batched product.
    """

    banks: Tensor
    bank_labels: Tensor
    tap_weights: Tensor

    def __init__(
        self, net: IRNet, bank_size: int, negatives: int = 4096, weight: float = 0.1, tau: float = 0.1
    ) -> None:
        super().__init__()
        self.net, self.negatives, self.weight, self.tau = net, negatives, weight, tau
        self.heads = nn.ModuleList(nn.Linear(width, 128) for width in 2 * net.widths)
        self.register_buffer("banks", F.normalize(torch.randn(len(self.heads), bank_size, 128), dim=-1))
        self.register_buffer("bank_labels", torch.full((bank_size,), -1))
        self.register_buffer("tap_weights", 2.0 ** torch.arange(len(net.widths)) / (2 ** len(net.widths) - 1))
        cosines = F.normalize(torch.randn(4096, 128), dim=-1)
        self.log_partition = math.log((cosines / tau).exp().mean().item())

    def forward(self, images: Tensor, labels: Tensor, indices: Tensor) -> Tensor:
        """`indices` are the images' rows in the banks."""
        logits, taps = self.net.logits_and_taps(images)
        loss = F.cross_entropy(logits, labels)
        if not self.weight:
            return loss
        with torch.autocast(images.device.type, enabled=False):
            pooled = [pool(tap[side], self.banks.dtype) for side in (0, 1) for tap in taps]
            anchors = F.normalize(torch.stack([head(x) for head, x in zip(self.heads, pooled, strict=True)]), dim=-1)
        others = anchors.detach().roll(len(taps), 0)  # bank g holds the other view of the anchors g
        own = torch.where(self.bank_labels[indices, None] >= 0, self.banks[:, indices], others)

        rows = self.draw_rows()
        kept = labels[:, None] != self.bank_labels[rows]
        shift = self.log_partition + kept.sum(1).clamp(min=1).to(own.dtype).log()
        scores = (anchors @ self.banks[:, rows].mT).to(own.dtype) / self.tau - shift[:, None]
        losses = F.softplus(shift - (anchors * own).sum(-1) / self.tau) + (F.softplus(scores) * kept).sum(-1)

        self.banks[:, indices] = F.normalize(own + others, dim=-1)
        self.bank_labels[indices] = labels
        return loss + self.weight * (losses.mean(1).view(2, -1) * self.tap_weights).sum()

    def draw_rows(self) -> Tensor:
        size, device = len(self.bank_labels), self.banks.device
        if self.negatives >= size:
            return torch.arange(size, device=device)
        return torch.randint(size, (self.negatives,), device=device)


def read_images(folder: Path, limit: int | None) -> tuple[Tensor, Tensor]:
    """Normalised images and their labels; under a limit, equally many of each class."""
    files = ImageFolder(folder)
    rows, labels = np.random.default_rng(0).permutation(len(files)), np.array(files.targets)
    each = limit and limit // len(files.classes)
    rows = np.sort(np.concatenate([rows[labels[rows] == label][:each] for label in range(len(files.classes))]))
    pixels = torch.from_numpy(np.stack([files[row][0] for row in rows])) / 255
    images = (pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    return images.permute(0, 3, 1, 2), torch.from_numpy(labels[rows])


def pad_crop_flip(images: Tensor) -> Tensor:
    count, _, side, _ = images.shape
    padded = F.pad(images.permute(0, 2, 3, 1), (0, 0, 4, 4, 4, 4))
    rows, columns = torch.randint(9, (2, count, 1), device=images.device) + torch.arange(side, device=images.device)
    columns = torch.where(torch.rand(count, 1, device=images.device) < 0.5, columns, columns.flip(1))
    image = torch.arange(count, device=images.device)[:, None, None]
    return padded[image, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def train(options: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(options.seed)
    torch.backends.cudnn.benchmark = True
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    images, labels = (each.to(device) for each in read_images(options.data / "train", options.limit))
    net = IRNet(options.model, int(labels.max()) + 1)
    loss = CMIM(net, len(images), weight=options.cmim_weight)
    loss.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(loss.parameters(), options.lr, momentum=0.9, weight_decay=1e-4, fused=True)
    batches = math.ceil(len(images) / options.batch_size)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * batches)
    for epoch in range(options.epochs):
        net.start_epoch(epoch, options.epochs)
        for indices in torch.randperm(len(images), device=device).tensor_split(batches):
            with torch.autocast(device.type, torch.bfloat16):
                value = loss(pad_crop_flip(images[indices]), labels[indices], indices)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    images, labels = (each.to(device) for each in read_images(options.data / "test", options.val_limit))
    with torch.no_grad():
        logits = torch.cat([net.eval()(batch) for batch in images.split(options.batch_size)])
    hits = (logits.topk(5).indices == labels[:, None]).double()
    return {
        "top1": 100 * hits[:, 0].mean().item(),
        "top5": 100 * hits.sum(1).mean().item(),
        "samples": len(hits),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Train IR-Net in plain PyTorch, and print its test accuracy.")
    parser.add_argument("--data", type=Path, required=True, help="holds train/ and test/ class folders")
    parser.add_argument("--model", choices=NETS, default="resnet20_cifar")
    parser.add_argument("--epochs", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--cmim-weight", type=float, default=0.0)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--val-limit", type=int)
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(train(parser.parse_args())))


if __name__ == "__main__":
    main()
