"""BBG, Balanced Binary Neural Networks with Gated Residual (arXiv 1909.12117), on ImageNet."""

from dataclasses import dataclass, replace
from typing import Literal

from fastbin.errors import FastbinError
from fastbin.schemes import Scheme, get_scheme
from fastbin.schemes.scheme import Shortcut
from fastbin.training import Result, run_recipe
from fastbin.training.classification import DIGITS_DEMO, Classification, ClassificationConfig
from fastbin.training.config import OptimizerName, Schedule

SHORTCUTS: dict[str, Shortcut] = {"none": "none", "plain": "conv", "gated": "gated"}


@dataclass(frozen=True, kw_only=True)
class BbgConfig(ClassificationConfig):
    """Train a binary network with balanced weights and gated residuals, on Bi-Real Net's schedule."""

    scheme: str = "bbg"
    """bbg, or another binary scheme to try the two switches on."""
    epochs: int = 256
    batch_size: int = 512
    optimizer: OptimizerName = "adam"
    lr: float = 1e-3
    weight_decay: float = 0.0
    schedule: Schedule = "linear"
    label_smoothing: float = 0.1
    balance: bool = True
    """Centre each filter before taking its signs."""
    gate: Literal["none", "plain", "gated"] = "gated"
    """The shortcut around each binary convolution: none, the identity, or a learned gain per channel."""


def chosen_scheme(config: BbgConfig) -> Scheme:
    scheme = get_scheme(config.scheme)
    if scheme.is_float:
        return scheme
    if scheme.weight is None or scheme.weight.kind != "sign":
        raise FastbinError(f"BBG's switches need plain sign weights. Train {scheme.name} with qat.py.")
    return replace(
        scheme,
        weight=scheme.weight.with_options(center=config.balance),
        block=replace(scheme.block, shortcut=SHORTCUTS[config.gate]),
    )


def main(config: BbgConfig) -> Result:
    return Classification(config, chosen_scheme(config)).train()


if __name__ == "__main__":
    run_recipe(main, BbgConfig(), demo=DIGITS_DEMO)
