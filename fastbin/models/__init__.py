"""Conversion of timm and other models, the papers' own nets, and model files."""

from fastbin.models import nets  # registers the nets with timm
from fastbin.models.conversion.convert import quantize
from fastbin.models.diagnostics import Diagnostics
from fastbin.models.factory import create_model
from fastbin.models.files.model_file import load, save
from fastbin.models.files.transfer import open_model
from fastbin.models.precision import frozen_ranges, full_precision, observe_ranges, set_bits
from fastbin.models.report import summary
from fastbin.models.upkeep import after_step, no_decay, regularization, start_epoch

__all__ = [
    "Diagnostics",
    "after_step",
    "create_model",
    "frozen_ranges",
    "full_precision",
    "load",
    "nets",
    "no_decay",
    "observe_ranges",
    "open_model",
    "quantize",
    "regularization",
    "save",
    "set_bits",
    "start_epoch",
    "summary",
]
