"""The flags of the BBG recipes."""

from dataclasses import dataclass, replace
from typing import Literal

from fastbin.errors import FastbinError
from fastbin.schemes import Scheme, get_scheme
from fastbin.schemes.scheme import Shortcut
from fastbin.training.classification import ClassificationConfig

SHORTCUTS: dict[str, Shortcut] = {"none": "none", "plain": "conv", "gated": "gated"}


@dataclass(frozen=True, kw_only=True)
class BbgConfig(ClassificationConfig):
    """Train a binary network with balanced weights and gated residuals."""

    scheme: str = "bbg"
    """bbg, or another binary scheme to try the two switches on."""
    balance: bool = True
    """Centre each filter before taking its signs."""
    gate: Literal["none", "plain", "gated"] = "gated"
    """The shortcut around each binary convolution: none, the identity, or a learned gain per channel."""

    def switched_scheme(self) -> Scheme:
        """The scheme with the two switches applied."""
        scheme = get_scheme(self.scheme)
        if scheme.is_float:
            return scheme
        if scheme.weight is None or scheme.weight.kind != "sign":
            raise FastbinError(f"BBG's switches need plain sign weights. Train {scheme.name} with qat.py.")
        return replace(
            scheme,
            weight=scheme.weight.with_options(center=self.balance),
            block=replace(scheme.block, shortcut=SHORTCUTS[self.gate]),
        )
