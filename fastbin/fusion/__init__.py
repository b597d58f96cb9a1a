"""Fused units: a convolution with its BatchNorm, shortcut and activation, and the blocks that chain them."""

from fastbin.fusion.registered import register_block
from fastbin.fusion.unit import Shortcut, Unit

__all__ = ["Shortcut", "Unit", "register_block"]
