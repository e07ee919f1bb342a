"""Layers, and the modules that are built from them. Each file lists its own in `__all__`."""

from typing import TYPE_CHECKING

from minidl.nn import activations, containers, convolutions, graph, layers, normalization
from minidl.nn.activations import *  # noqa: F403
from minidl.nn.containers import *  # noqa: F403
from minidl.nn.convolutions import *  # noqa: F403
from minidl.nn.graph import *  # noqa: F403
from minidl.nn.layers import *  # noqa: F403
from minidl.nn.module import Module as Module
from minidl.nn.module import observe as observe
from minidl.nn.normalization import *  # noqa: F403

if not TYPE_CHECKING:  # a type checker follows the imports, but cannot read a computed list
    _FILES = activations, containers, convolutions, graph, layers, normalization
    __all__ = ["Module", "observe"] + [name for file in _FILES for name in file.__all__]
