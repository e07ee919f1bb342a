"""Layers, and the modules that are built from them. Each file lists its own in `__all__`."""

from typing import TYPE_CHECKING

from minidl.nn import activations, containers, layers
from minidl.nn.activations import *  # noqa: F403
from minidl.nn.containers import *  # noqa: F403
from minidl.nn.layers import *  # noqa: F403
from minidl.nn.module import Module as Module
from minidl.nn.module import observe as observe

if not TYPE_CHECKING:  # a type checker follows the imports, but cannot read a computed list
    __all__ = ["Module", "observe"] + activations.__all__ + containers.__all__ + layers.__all__  # noqa: RUF005
