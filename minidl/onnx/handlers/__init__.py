"""How each ONNX op is done with minidl's. Importing a family's file fills in its rows."""

from minidl.onnx.handlers import (
    constants,
    elementwise,
    layers,
    reductions,
    resize,
    shaping,
    windows,
)
from minidl.onnx.step import HANDLERS

__all__ = [
    "HANDLERS",
    "constants",
    "elementwise",
    "layers",
    "reductions",
    "resize",
    "shaping",
    "windows",
]
