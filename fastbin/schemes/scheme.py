"""The description of a method."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args

from fastbin.errors import FastbinError, unknown_choice
from fastbin.quantizers import QuantizerSpec
from fastbin.quantizers.catalog import takes_option
from fastbin.quantizers.registry import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS
from fastbin.quantizers.surrogates import SURROGATES

Shortcut = Literal["none", "block", "conv", "gated"]
BlockActivation = Literal["keep", "none", "hardtanh", "rprelu"]
Placement = Literal["inputs", "outputs"]


def _check(kind: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise unknown_choice(kind, value, get_args(choices))


@dataclass(frozen=True)
class BlockForm:
    """How a ResNet's blocks are rebuilt. The defaults keep them as they are."""

    shortcut: Shortcut = "block"
    """One around the block, one around each convolution, the latter with a gate per channel, or none."""
    activation: BlockActivation = "keep"
    """What replaces ReLU, after which every sign would be +1."""
    pooled_downsample: bool = False
    """Average-pool ahead of the shortcut's 1x1 convolution, in place of its stride."""
    head_norm: bool = False
    """BatchNorm ahead of the classifier."""
    bypass: bool = True
    """Outside a ResNet's blocks, give each binary convolution a real-valued shortcut of its own."""

    def __post_init__(self) -> None:
        _check("shortcut", self.shortcut, Shortcut)
        _check("block activation", self.activation, BlockActivation)


@dataclass(frozen=True)
class Scheme:
    """A method. Start from `get_scheme(name)` and change it with `dataclasses.replace`."""

    name: str
    weight: QuantizerSpec | None = None
    """None leaves the weights in float."""
    activation: QuantizerSpec | None = None
    """The quantizer of each layer's input. None leaves it in float."""
    block: BlockForm = BlockForm()
    placement: Placement = "inputs"
    """With "outputs" a ResNet's shortcuts and last output are quantized too, and its stem at 8 bits."""
    output_scale: bool = False
    """Give each layer XNOR++'s learned output scale."""
    overrides: "dict[str, str | Scheme]" = field(default_factory=dict)
    """Other schemes for the layers whose names match these patterns. The last match wins."""

    def __post_init__(self) -> None:
        _check("placement", self.placement, Placement)

    def with_surrogate(self, *, weight: str | None = None, activation: str | None = None) -> Self:
        """The same scheme with other surrogate gradients for its signs: built-in ones, or registered ones."""
        changes: dict[str, Any] = {}
        for role, surrogate, registry in (
            ("weight", weight, WEIGHT_QUANTIZERS),
            ("activation", activation, INPUT_QUANTIZERS),
        ):
            if surrogate is None:
                continue
            SURROGATES.find(surrogate)
            spec = getattr(self, role)
            if spec is None or not takes_option(registry.find(spec.kind), "surrogate"):
                how = "float" if spec is None else f"quantized by {spec.kind}, which takes none"
                raise FastbinError(f"The {role}s of {self.name} cannot have a surrogate: they are {how}.")
            changes[role] = spec.with_options(surrogate=surrogate)
        return replace(self, **changes)

    @property
    def is_binary(self) -> bool:
        return self.activation is not None and self.activation.bits == 1

    @property
    def is_float(self) -> bool:
        return self.weight is None and self.activation is None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Scheme":
        """The inverse of `dataclasses.asdict`."""
        overrides = {
            pattern: other if isinstance(other, str) else cls.from_dict(other)
            for pattern, other in fields["overrides"].items()
        }
        fields = with_specs(fields) | {"block": BlockForm(**fields["block"]), "overrides": overrides}
        return cls(**fields)


def with_specs(fields: dict[str, Any]) -> dict[str, Any]:
    """The same fields, with "weight" and "activation" turned from dicts back into specs."""
    return fields | {role: fields[role] and QuantizerSpec(**fields[role]) for role in ("weight", "activation")}
