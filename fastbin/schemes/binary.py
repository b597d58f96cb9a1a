"""The binary methods that are made of the built-in quantizers. docs/schemes.md has their formulas."""

from typing import Any

from fastbin.quantizers import QuantizerSpec
from fastbin.schemes.scheme import BlockForm, Scheme


def _sign(**options: Any) -> QuantizerSpec:
    return QuantizerSpec("sign", options=options)


SINGLE_SKIP = BlockForm("block", "hardtanh")
DOUBLE_SKIP = BlockForm("conv", "hardtanh", head_norm=True)

_SCHEMES = (
    Scheme("bnn", _sign(clip_latent=True), _sign(), SINGLE_SKIP),
    Scheme("xnor", QuantizerSpec("xnor"), _sign(), SINGLE_SKIP),
    Scheme("xnorpp", _sign(), _sign(), SINGLE_SKIP, output_scale=True),
    Scheme("dorefa", QuantizerSpec("layer_sign"), QuantizerSpec("dorefa"), SINGLE_SKIP),
    Scheme(
        "bireal",
        _sign(scaling="mean"),
        _sign(surrogate="poly"),
        BlockForm("conv", "none", pooled_downsample=True),
    ),
    Scheme(
        "irnet",
        _sign(surrogate="ede", standardize=True, scaling="power_of_two", scale_gradient=True),
        _sign(surrogate="ede"),
        DOUBLE_SKIP,
    ),
    Scheme(
        "rbnn",
        QuantizerSpec("rotated"),
        # At this cap the surrogate is Bi-Real's. A sharper one multiplies the gradient in every layer.
        _sign(surrogate="rbnn", least_sharpness=1.0, most_sharpness=2**0.5, standardize=True),
        DOUBLE_SKIP,
    ),
    Scheme(
        "reactnet",
        _sign(scaling="mean"),
        QuantizerSpec("shifted_sign"),
        BlockForm("conv", "rprelu", pooled_downsample=True),
    ),
    Scheme(
        "bbg",
        _sign(surrogate="identity", center=True, scaling="mean"),
        QuantizerSpec("step"),
        BlockForm("gated", "none"),
    ),
)
BINARY_SCHEMES = {scheme.name: scheme for scheme in _SCHEMES}
