"""A plain function in the place of a layer."""

import inspect
from collections.abc import Callable
from typing import Any

from minidl.nn.built_in import BUILT_IN
from minidl.nn.module import Module


class Lambda(Module):
    """Not built in, since a file cannot hold its code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    def __repr__(self) -> str:
        return f"Lambda({getattr(self.function, '__name__', type(self.function).__name__)})"


def function_of(layer: type[Module]) -> Any:
    """The function that a layer stands for: its `forward`, unless that has settings to pass on."""
    return getattr(layer, "function", layer.forward)


def as_module(value: Any) -> Module:
    """One of minidl's own functions becomes its layer, which can be saved."""
    if isinstance(value, Module):
        return value
    if inspect.isclass(value) or not callable(value):
        raise TypeError(f"expected a layer, such as nn.ReLU(), or a function, got {value!r}")
    layer = next((cls for cls in BUILT_IN.values() if function_of(cls) is value), None)
    return layer() if layer else Lambda(value)
