"""Post-training quantization: ranges, fitting to the float model, and bits under a budget."""

from fastbin.calibration.budget import Sensitivity, allocate_bits, sensitivity
from fastbin.calibration.methods import calibrate

__all__ = ["Sensitivity", "allocate_bits", "calibrate", "sensitivity"]
