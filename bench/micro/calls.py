"""Ops and layers as eager code calls them, the host's time included, on small and large inputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from bench.micro.case import Case, random_images
from bench.micro.critic import critic_case
from bench.micro.matmuls import layer_contenders, random_rows
from bench.micro.quantizers import BITS, round_contenders, sign_contenders, weight_cases
from bench.tasks import OURS, Settings

TABLE = "Ops and layers, forward and backward"


def call_cases(settings: Settings) -> Iterator[Case]:
    def images(*shape: int) -> tuple[Tensor]:
        return (random_images(settings, *shape, requires_grad=True),)

    def case(label: str, inputs: Any, contenders: dict[str, Any]) -> Case:
        return Case(TABLE, label, inputs, contenders, None, backward=True, graph=False)

    def eager_only(kernel: Case, label: str) -> Case:
        return case(label, kernel.inputs, {name: kernel.contenders[name] for name in (OURS, "eager")})

    for batch, channels, side in settings.sized([(2, 32, 8), (256, 128, 28)], [(2, 32, 8), (16, 128, 28)], [(2, 8, 4)]):
        shape, rows = f"{batch}x{channels}x{side}x{side}", batch * side * side
        make_images = partial(images, batch, channels, side, side)
        conv, linear = (
            partial(nn.Conv2d, channels, channels, 3, padding=1),
            partial(nn.Linear, channels, 4 * channels),
        )
        yield case(f"sign, {shape}", make_images, sign_contenders(channels))
        yield case(f"{BITS}-bit quantizer, {shape}", make_images, round_contenders(channels))
        yield case(f"QuantConv2d 3x3, {BITS} bits, {shape}", make_images, layer_contenders(conv, nn.Conv2d, BITS))
        yield case(
            f"QuantLinear to {4 * channels}, {BITS} bits, {rows}x{channels}",
            partial(random_rows, settings, rows, channels),
            layer_contenders(linear, nn.Linear, BITS),
        )
        critic = critic_case(settings, "softmax", batch, 64 * batch, channels)
        yield eager_only(critic, f"contrastive_loss, {batch}x{64 * batch}x{channels}")
    if settings.on_gpu:  # elsewhere its kernel row has no graph either
        weights = next(weight_cases(settings))
        yield eager_only(weights, f"batched_weights, {weights.label.partition(',')[0]}")
