"""The entry to calibration."""

from collections.abc import Iterable
from typing import Any, Literal, get_args

from torch import nn

from fastbin.errors import unknown_choice
from fastbin.models import precision

Method = Literal["fit", "minmax"]


def calibrate(model: nn.Module, batches: Iterable[Any], method: Method = "fit") -> nn.Module:
    """Set the activation ranges from batches of images, or of (images, labels)."""
    if method not in get_args(Method):
        raise unknown_choice("calibration method", method, get_args(Method))
    return precision.calibrate(model, batches)
