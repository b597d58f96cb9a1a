"""Schemes by name, the multi-bit families among them."""

import re

from fastbin.errors import FastbinError, unknown_choice
from fastbin.quantizers import QuantizerSpec
from fastbin.schemes.binary import BINARY_SCHEMES, DOUBLE_SKIP
from fastbin.schemes.scheme import BlockForm, Scheme

FLOAT_BITS = 32
_FAMILIES = {  # prefix: kinds of weight and input quantizer
    "": ("minmax", "minmax"),
    "lsq-": ("lsq", "lsq"),
    "pact-": ("minmax", "pact"),
    "dorefa-": ("dorefa", "dorefa"),
}
_MULTI_BIT = re.compile(r"(?P<family>[a-z]+-)?(?:w(\d{1,4})a(\d{1,4})|(\d{1,4})w(\d{1,4})a)")
SCHEME_NAMES = ("float", *BINARY_SCHEMES, *(f"{family}wNaM" for family in _FAMILIES))


def get_scheme(scheme: str | Scheme) -> Scheme:
    """The scheme of this name, in any letter case. In wNaM or NwMa, N and M are 1 to 8, or 32 for float."""
    if isinstance(scheme, Scheme):
        return scheme
    name = str(scheme).strip().lower()
    if name == "float":
        return Scheme("float")
    if name in BINARY_SCHEMES:
        return BINARY_SCHEMES[name]
    match = _MULTI_BIT.fullmatch(name)
    if match is None or (match["family"] or "") not in _FAMILIES:
        examples = [f"{family}w{n}a{m}" for family in _FAMILIES for n in (2, 4, 8) for m in (2, 4, 8)]
        raise unknown_choice("scheme", name, ["float", *BINARY_SCHEMES, *examples])
    weight_bits, input_bits = (int(bits) for bits in match.groups()[1:] if bits is not None)
    return _multi_bit(match["family"] or "", weight_bits, input_bits)


def _multi_bit(family: str, weight_bits: int, input_bits: int) -> Scheme:
    name = f"{family}w{weight_bits}a{input_bits}"
    valid = [bits if bits == FLOAT_BITS else min(max(bits, 1), 8) for bits in (weight_bits, input_bits)]
    if valid != [weight_bits, input_bits]:
        nearest = f"{family}w{valid[0]}a{valid[1]}"
        raise FastbinError(f"Scheme {name!r}: a bit width is 1 to 8, or 32 for float. Nearest: {nearest}.")
    weight_kind, input_kind = _FAMILIES[family]
    if weight_kind == "dorefa" and weight_bits == 1:
        weight_kind = "layer_sign"
    # With two levels, PACT's usual clipping level of 10 would send every input to the lower one.
    options = {"clip": 1.0} if input_kind == "pact" and input_bits == 1 else {}
    return Scheme(
        name,
        None if weight_bits == FLOAT_BITS else QuantizerSpec(weight_kind, weight_bits),
        None if input_bits == FLOAT_BITS else QuantizerSpec(input_kind, input_bits, options),
        DOUBLE_SKIP if input_bits == 1 else BlockForm(),
    )
