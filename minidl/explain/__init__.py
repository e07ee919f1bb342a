"""Look inside a network."""

from minidl.explain.layers import activations

__all__ = ["activations"]
