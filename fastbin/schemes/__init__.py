"""Named methods: which quantizers a layer gets, and which form a residual block takes."""

from fastbin.schemes.binary import BINARY_SCHEMES
from fastbin.schemes.names import SCHEME_NAMES, get_scheme
from fastbin.schemes.scheme import BlockForm, Scheme

__all__ = ["BINARY_SCHEMES", "SCHEME_NAMES", "BlockForm", "Scheme", "get_scheme"]
