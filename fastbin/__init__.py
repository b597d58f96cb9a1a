"""Train binary and 2-8 bit vision networks."""

from fastbin.calibration import calibrate
from fastbin.deploy import export
from fastbin.errors import FastbinError
from fastbin.layers import QuantConv2d, QuantLinear, batched_weights
from fastbin.loading import load
from fastbin.models import (
    after_step,
    create_model,
    full_precision,
    quantize,
    save,
    set_bits,
    start_epoch,
    summary,
)
from fastbin.ops.backend import use_backend
from fastbin.schemes import Scheme, get_scheme

__all__ = [
    "FastbinError",
    "QuantConv2d",
    "QuantLinear",
    "Scheme",
    "after_step",
    "batched_weights",
    "calibrate",
    "create_model",
    "export",
    "full_precision",
    "get_scheme",
    "load",
    "quantize",
    "save",
    "set_bits",
    "start_epoch",
    "summary",
    "use_backend",
]
