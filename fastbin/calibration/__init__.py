"""Post-training quantization: ranges, fitting to the float model, and bits under a budget."""

from fastbin.calibration.methods import calibrate

__all__ = ["calibrate"]
