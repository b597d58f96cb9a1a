"""Named methods: which quantizers a layer gets, and which form a residual block takes."""

from fastbin.quantizers.registry import INPUT_QUANTIZERS, WEIGHT_QUANTIZERS
from fastbin.schemes import adabin, recu  # noqa: F401 (they register themselves, as a user's module does)
from fastbin.schemes.binary import BINARY_SCHEMES
from fastbin.schemes.names import SCHEMES, get_scheme, register_scheme, scheme_names
from fastbin.schemes.scheme import BlockForm, Scheme

for _registry in (INPUT_QUANTIZERS, WEIGHT_QUANTIZERS, SCHEMES):
    _registry.mark_built_in()

__all__ = ["BINARY_SCHEMES", "BlockForm", "Scheme", "get_scheme", "register_scheme", "scheme_names"]
