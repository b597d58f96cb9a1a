"""SSQL in plain PyTorch, on any timm ResNet: the peer of the timings and the oracle of the float64 test.

Bit widths are tensors and nothing reads a value on the host, so `SSQL` compiles to one graph that serves all
35 bit pairs. Weights are quantized once a step for both views, and backward keeps a mask of each quantizer.
"""

import copy
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

SMALLEST_SCALE = 1e-8
Range = tuple[Tensor, Tensor]


def make_resnet(name: str) -> nn.Module:
    """A timm ResNet without its classifier; the suffix `_cifar` gives it a 3x3 stem and no max-pool."""
    net: Any = timm.create_model(name.removesuffix("_cifar"), num_classes=0)
    if name.endswith("_cifar"):
        net.conv1 = nn.Conv2d(3, net.conv1.out_channels, 3, padding=1, bias=False)
        net.maxpool = nn.Identity()
    return net


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def quantize_weight(weight: Tensor, levels: Any) -> Tensor:
    """Symmetric and per output channel, with the gradient flowing through the scale; levels is 2^bits - 1."""
    largest = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True)
    largest = largest.clamp(min=SMALLEST_SCALE * levels / 2)
    steps = weight / largest * (levels / 2)
    rounded = steps.detach().round()
    codes = rounded.clamp(-(levels + 1) / 2, (levels - 1) / 2)
    return (codes + (steps - steps.detach()) * (codes == rounded)) * (2 * largest / levels)


class QuantizeActivation(torch.autograd.Function):
    """Affine and per tensor; the gradient passes where the rounded value was not clipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: Tensor, high: Tensor, levels: Tensor | float) -> Tensor:
        low, high = low.clamp(max=0), high.clamp(min=0)
        scale = ((high - low) / levels).clamp(min=SMALLEST_SCALE)
        first = (low / scale).round()
        rounded = (at_least_fp32(x) / scale).round_()
        codes = rounded.clamp(first, first + levels)
        ctx.save_for_backward(codes == rounded)
        return (codes * scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return grad * ctx.saved_tensors[0], None, None, None


class FloatPass:
    """Runs layers as they are, and records the range of each activation over all views."""

    def __init__(self, record: bool) -> None:
        self.record = record
        self.ranges: dict[str, Range] = {}

    def weight(self, name: str, layer: Any, pinned: bool) -> Tensor:
        return layer.weight

    def norm(self, layer: Any, x: Tensor) -> Tensor:
        return layer(x)

    def activation(self, name: str, x: Tensor, pinned: bool) -> Tensor:
        if self.record:
            low, high = (at_least_fp32(bound) for bound in x.detach().aminmax())
            if name in self.ranges:
                low, high = low.minimum(self.ranges[name][0]), high.maximum(self.ranges[name][1])
            self.ranges[name] = low, high
        return x


class QuantizedPass:
    """Runs layers at the drawn bits (8 where pinned), leaving BatchNorm's running statistics alone."""

    def __init__(self, ranges: dict[str, Range], weight_levels: Tensor, activation_levels: Tensor) -> None:
        self.ranges, self.weight_levels, self.activation_levels = ranges, weight_levels, activation_levels
        self.weights: dict[str, Tensor] = {}

    def weight(self, name: str, layer: Any, pinned: bool) -> Tensor:
        if name not in self.weights:
            self.weights[name] = quantize_weight(layer.weight, 255.0 if pinned else self.weight_levels)
        return self.weights[name]

    def norm(self, layer: Any, x: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, layer.weight, layer.bias, training=True, eps=layer.eps)

    def activation(self, name: str, x: Tensor, pinned: bool) -> Tensor:
        return QuantizeActivation.apply(x, *self.ranges[name], 255.0 if pinned else self.activation_levels)


Pass = FloatPass | QuantizedPass


def apply_layer(run: Pass, name: str, layer: nn.Module, x: Tensor, pinned: bool = False) -> Tensor:
    if isinstance(layer, nn.Sequential):
        for index, inner in enumerate(layer):
            x = apply_layer(run, f"{name}.{index}", inner, x, pinned)
        return x
    if isinstance(layer, nn.Conv2d):
        return layer._conv_forward(x, run.weight(name, layer, pinned), layer.bias)
    if isinstance(layer, nn.Linear):
        return F.linear(x, run.weight(name, layer, pinned), layer.bias)
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        return run.norm(layer, x)
    return layer(x)


def apply_block(run: Pass, name: str, block: Any, x: Tensor) -> Tensor:
    shortcut = x if block.downsample is None else apply_layer(run, f"{name}.shortcut", block.downsample, x)
    depth = 3 if hasattr(block, "conv3") else 2
    for index in range(1, depth + 1):
        x = apply_layer(run, f"{name}.{index}", getattr(block, f"conv{index}"), x)
        x = run.norm(getattr(block, f"bn{index}"), x)
        x = run.activation(f"{name}.{index}", (x + shortcut if index == depth else x).relu_(), pinned=False)
    return x


class Encoder(nn.Module):
    def __init__(self, backbone: Any, projector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.projector = backbone, projector

    def forward(self, x: Tensor, run: Pass) -> Tensor:
        net = self.backbone
        x = run.norm(net.bn1, apply_layer(run, "stem", net.conv1, x, pinned=True))
        # Rounding commutes with the max-pool, and costs a quarter as much after it.
        x = run.activation("stem", net.maxpool(x.relu_()), pinned=True)
        for name, stage in net.named_children():
            if name.startswith("layer"):
                for index, block in enumerate(stage):
                    x = apply_block(run, f"{name}.{index}", block, x)
        return apply_layer(run, "projector", self.projector, x.mean((2, 3)), pinned=True)


def hidden_layer(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]


def unit(x: Tensor) -> Tensor:
    return F.normalize(at_least_fp32(x), dim=1)


def nt_xent(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    both = unit(torch.cat([first, second]))
    rows = torch.arange(len(both), device=both.device)
    logits = (both @ both.T / temperature).masked_fill(rows[:, None] == rows, -torch.inf)
    return F.cross_entropy(logits, rows.roll(len(first)))


class SSQL(nn.Module):
    """The loss of one step of "simsiam", "byol", "moco" or "simclr"; without bits, of the plain method.

    Call `update_momentum_encoder` after each optimizer step of BYOL and MoCo.
    """

    queue: Tensor
    position: Tensor

    def __init__(
        self,
        backbone: Any,
        method: str = "simsiam",
        width: int = 2048,
        predictor_width: int = 2048,
        contrastive_dim: int = 256,
        queue_size: int = 4096,
        key_groups: int = 4,
    ) -> None:
        super().__init__()
        self.method, self.key_groups = method, key_groups
        features = backbone.num_features
        if method in ("simsiam", "byol"):
            last = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width, affine=False)]
            projector = nn.Sequential(*hidden_layer(features, width), *hidden_layer(width, width), *last)
            self.predictor = nn.Sequential(*hidden_layer(width, predictor_width), nn.Linear(predictor_width, width))
        else:
            projector = nn.Sequential(
                nn.Linear(features, width), nn.ReLU(inplace=True), nn.Linear(width, contrastive_dim)
            )
        self.encoder = Encoder(backbone, projector)
        if method in ("byol", "moco"):
            self.momentum_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        if method == "moco":
            self.register_buffer("queue", unit(torch.randn(queue_size, contrastive_dim)))
            self.register_buffer("position", torch.zeros((), dtype=torch.int64))

    def forward(
        self, x1: Tensor, x2: Tensor, weight_bits: Tensor | None = None, activation_bits: Tensor | None = None
    ) -> Tensor:
        views = [x1] if self.method == "moco" else [x1, x2]
        float_pass = FloatPass(record=weight_bits is not None)
        z = [self.encoder(x, float_pass) for x in views]
        targets = self.targets(z, x1, x2)
        loss = nt_xent(z[0], z[1], 0.5) if self.method == "simclr" else self.agreement(z, targets, float_pass)
        if weight_bits is not None and activation_bits is not None:
            dtype = self.encoder.backbone.conv1.weight.dtype
            levels = [(2**bits - 1).to(dtype) for bits in (weight_bits, activation_bits)]
            quantized_pass = QuantizedPass(float_pass.ranges, *levels)
            zq = [self.encoder(x, quantized_pass) for x in views]
            loss = (loss + self.agreement(zq, targets, quantized_pass)) / 2
        if self.method == "moco":
            self.enqueue(targets[0])
        return loss

    @torch.no_grad()
    def targets(self, z: list[Tensor], x1: Tensor, x2: Tensor) -> list[Tensor]:
        """What each of `z` should predict: the other view."""
        run = FloatPass(record=False)
        if self.method == "byol":
            z = [self.momentum_encoder(x, run) for x in (x1, x2)]
        if self.method == "moco":
            # Keys are normalised in interleaved groups, so batch statistics do not give the positive away.
            groups = [self.momentum_encoder(x2[g :: self.key_groups], run) for g in range(self.key_groups)]
            return [unit(torch.stack(groups, dim=1).flatten(0, 1))]
        return [z[1].detach(), z[0].detach()]

    def agreement(self, z: list[Tensor], targets: list[Tensor], run: Pass) -> Tensor:
        if self.method == "moco":
            queries = unit(z[0])
            positive = (queries * targets[0]).sum(1, keepdim=True)
            logits = torch.cat([positive, queries @ self.queue.clone().T], dim=1) / 0.2
            return -logits.log_softmax(1)[:, 0].mean()
        if self.method == "simclr":
            return (nt_xent(z[0], targets[0], 0.5) + nt_xent(z[1], targets[1], 0.5)) / 2
        cosines = [(unit(self.predict(a, run)) * unit(b)).sum(1) for a, b in zip(z, targets, strict=True)]
        return -torch.cat(cosines).mean()

    def predict(self, z: Tensor, run: Pass) -> Tensor:
        first, norm, relu, last = self.predictor
        return last(relu(run.norm(norm, first(z))))

    @torch.no_grad()
    def enqueue(self, keys: Tensor) -> None:
        rows = (self.position + torch.arange(len(keys), device=keys.device)) % len(self.queue)
        self.queue.index_copy_(0, rows, keys)
        self.position += len(keys)

    @torch.no_grad()
    def update_momentum_encoder(self) -> None:
        decay = 0.999 if self.method == "moco" else 0.99
        slow, fast = list(self.momentum_encoder.parameters()), list(self.encoder.parameters())
        torch._foreach_lerp_(slow, fast, 1 - decay)  # type: ignore[arg-type]
