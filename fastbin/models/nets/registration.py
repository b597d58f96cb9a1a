"""What the papers' nets share in order to behave as timm models."""

from typing import Any

from timm.layers import create_classifier
from timm.models import checkpoint_seq
from torch import Tensor, nn

from fastbin.errors import FastbinError

CIFAR_CONFIG = {
    "num_classes": 10,
    "input_size": (3, 32, 32),
    "crop_pct": 1.0,
    "interpolation": "bilinear",
    "mean": (0.4914, 0.4822, 0.4465),
    "std": (0.2470, 0.2435, 0.2616),
    "classifier": "fc",
}


def widened_channels(channels: int, width: float) -> int:
    if width <= 0:
        raise FastbinError(f"The width multiplier must be above 0, not {width}.")
    return max(2, 2 * round(channels * width / 2))


class StagedNet(nn.Module):
    """`stem`, `stages`, `global_pool` and `fc`, with the methods that users of timm expect."""

    stem: nn.Module
    stages: nn.Sequential
    global_pool: nn.Module
    num_features: int
    grad_checkpointing = False

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        pool_type: Any = self.global_pool.pool_type if global_pool is None else global_pool
        self.num_classes = num_classes
        self.global_pool, self.fc = create_classifier(self.num_features, num_classes, pool_type=pool_type)
        self.head_hidden_size = self.num_features * self.global_pool.feat_mult()  # type: ignore[operator]
        self.fc.to(next(self.parameters()))

    def get_classifier(self) -> nn.Module:
        return self.fc

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def forward_features(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        return checkpoint_seq(self.stages, x) if self.grad_checkpointing else self.stages(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        x = self.global_pool(x)
        return x if pre_logits else self.fc(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))
