"""Activations as layers. Each one's function is also known by its name, for `activation=`."""

from collections.abc import Callable
from typing import Any

from minidl.core.tensor import Tensor, as_tensor
from minidl.nn.built_in import Layer, built_in
from minidl.ops import activations, softmax

__all__ = ["ReLU", "Sigmoid", "Softmax", "Tanh"]


@built_in
class ReLU(Layer):
    forward = staticmethod(activations.relu)


@built_in
class Tanh(Layer):
    forward = staticmethod(activations.tanh)


@built_in
class Sigmoid(Layer):
    forward = staticmethod(activations.sigmoid)


@built_in
class Softmax(Layer):
    forward = staticmethod(softmax.softmax)


_FUNCTIONS = [globals()[layer].forward for layer in __all__]
ACTIVATIONS: dict[str | None, Callable[[Any], Tensor]] = {None: as_tensor}
ACTIVATIONS |= {function.__name__: function for function in _FUNCTIONS}


def check_activation(name: str | None) -> str | None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose from {list(ACTIVATIONS)}")
    return name
