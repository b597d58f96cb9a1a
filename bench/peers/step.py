"""The peers' training step, as an expert writes it: autocast, channels-last and a fused optimizer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.net(images), labels)


class PlainStep:
    """`step(*inputs)` trains once and returns the loss. Set `function` to a compiled form of the module."""

    def __init__(self, module: nn.Module, optimizer: str, lr: float, device: torch.device, dtype: torch.dtype) -> None:
        torch.backends.cudnn.benchmark = True
        self.module = module.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.function: Callable[..., Tensor] = module
        self.device, self.dtype = device, dtype
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.optimizer = (
            torch.optim.SGD(weights, lr, momentum=0.9, weight_decay=1e-4, fused=True)
            if optimizer == "sgd"
            else torch.optim.Adam(weights, lr, weight_decay=1e-4, fused=True, capturable=device.type == "cuda")
        )

    def loss(self, *inputs: object) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.function(*inputs)

    def __call__(self, *inputs: object) -> Tensor:
        loss = self.loss(*inputs)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
