"""Schemes by name, the multi-bit families among them."""

import re
from dataclasses import replace

from fastbin.errors import FastbinError
from fastbin.quantizers import QuantizerSpec
from fastbin.quantizers.catalog import check_specs
from fastbin.quantizers.registry import Registry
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
SCHEMES: Registry[Scheme] = Registry("scheme", {"float": Scheme("float"), **BINARY_SCHEMES})


def scheme_names() -> tuple[str, ...]:
    """The registered names, and a pattern for each multi-bit family."""
    return (*SCHEMES, *(f"{family}wNaM" for family in _FAMILIES))


def register_scheme(name: str | Scheme, scheme: Scheme | None = None) -> Scheme:
    """Let `get_scheme`, `quantize` and `--scheme` find a scheme, and return it under that name.

    Call it as `register_scheme(name, scheme)`, or as `register_scheme(scheme)` for the scheme's own name.
    """
    if isinstance(name, Scheme):
        return register_scheme(name.name, name)
    if not isinstance(scheme, Scheme):
        raise FastbinError(f"register_scheme takes a Scheme, not {scheme!r}.")
    name = str(name).strip().lower()
    if (match := _MULTI_BIT.fullmatch(name)) and (match["family"] or "") in _FAMILIES:
        raise FastbinError(f"{name!r} is one of fastbin's own schemes. Choose another name.")
    check_specs(scheme.weight, scheme.activation)
    SCHEMES.add(name, replace(scheme, name=name))
    return SCHEMES[name]


def get_scheme(scheme: str | Scheme) -> Scheme:
    """The scheme of this name, in any letter case. In wNaM or NwMa, N and M are 1 to 8, or 32 for float."""
    if isinstance(scheme, Scheme):
        return scheme
    name = str(scheme).strip().lower()
    if name in SCHEMES:
        return SCHEMES[name]
    match = _MULTI_BIT.fullmatch(name)
    if match is None or (match["family"] or "") not in _FAMILIES:
        examples = [f"{family}w{n}a{m}" for family in _FAMILIES for n in (2, 4, 8) for m in (2, 4, 8)]
        raise SCHEMES.unknown(name, [*SCHEMES, *examples])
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
