"""The plain-data description of a quantizer, which schemes hold and model files store."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from fastbin.errors import FastbinError


def check_bits(bits: object) -> int:
    if isinstance(bits, bool) or not isinstance(bits, int):
        raise FastbinError(f"A bit width is a whole number from 1 to 8, not {bits!r}.")
    if not 1 <= bits <= 8:
        raise FastbinError(f"A bit width is from 1 to 8, not {bits}. Nearest: {min(max(bits, 1), 8)}.")
    return bits


@dataclass(frozen=True)
class QuantizerSpec:
    """A registered quantizer's name, its bit width, and further arguments of its class, which must be JSON."""

    kind: str
    bits: int = 1
    options: dict[str, Any] = field(default_factory=dict)
    pinned: bool = False
    """Whether `set_bits` leaves it alone."""

    def __post_init__(self) -> None:
        check_bits(self.bits)

    def with_options(self, **options: Any) -> Self:
        """The same spec with these options added or changed."""
        return replace(self, options={**self.options, **options})
