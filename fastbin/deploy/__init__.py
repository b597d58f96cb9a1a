"""Exports and their check, the inference engines, and ONNX."""

from fastbin.deploy.files import export
from fastbin.deploy.packed import freeze
from fastbin.deploy.replay import Replay

__all__ = ["Replay", "export", "freeze"]
