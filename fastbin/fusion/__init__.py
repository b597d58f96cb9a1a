"""Fused units: a convolution with its BatchNorm, shortcut and activation, and the blocks that chain them."""
