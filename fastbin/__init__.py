"""Train binary and 2-8 bit vision networks."""

from fastbin.calibration import allocate_bits, calibrate, sensitivity
from fastbin.deploy import export
from fastbin.errors import FastbinError
from fastbin.fusion import Shortcut, Unit, register_block
from fastbin.layers import QuantConv1d, QuantConv2d, QuantConvTranspose2d, QuantLinear, batched_weights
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
from fastbin.objectives.cmim_loss import CMIMLoss
from fastbin.objectives.ssql_loss import SSQLLoss
from fastbin.ops.backend import use_backend
from fastbin.quantizers import register_quantizer, register_surrogate
from fastbin.schemes import Scheme, get_scheme, register_scheme

__all__ = [
    "CMIMLoss",
    "FastbinError",
    "QuantConv1d",
    "QuantConv2d",
    "QuantConvTranspose2d",
    "QuantLinear",
    "SSQLLoss",
    "Scheme",
    "Shortcut",
    "Unit",
    "after_step",
    "allocate_bits",
    "batched_weights",
    "calibrate",
    "create_model",
    "export",
    "full_precision",
    "get_scheme",
    "load",
    "quantize",
    "register_block",
    "register_quantizer",
    "register_scheme",
    "register_surrogate",
    "save",
    "sensitivity",
    "set_bits",
    "start_epoch",
    "summary",
    "use_backend",
]
