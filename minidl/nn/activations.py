"""Activations as layers. Each one's function is also known by its name, for `activation=`."""

from collections.abc import Callable
from typing import Any

from minidl.checks import check_finite
from minidl.core.tensor import Tensor, as_tensor
from minidl.nn.built_in import BuiltIn, Layer, built_in
from minidl.nn.functions import as_module, function_of
from minidl.nn.module import Module
from minidl.ops import activations, modern_activations, softmax

__all__ = [
    "GELU",
    "HardSigmoid",
    "HardSwish",
    "LeakyReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]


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
class ReLU6(Layer):
    forward = staticmethod(modern_activations.relu6)


@built_in
class SiLU(Layer):
    forward = staticmethod(modern_activations.silu)


@built_in
class GELU(Layer):
    forward = staticmethod(modern_activations.gelu)


@built_in
class HardSigmoid(Layer):
    forward = staticmethod(modern_activations.hard_sigmoid)


@built_in
class HardSwish(Layer):
    forward = staticmethod(modern_activations.hard_swish)


@built_in
class LeakyReLU(Layer):
    """x where it is positive, and slope * x elsewhere."""

    function = staticmethod(modern_activations.leaky_relu)

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = check_finite(slope, "slope")

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, self.slope)


@built_in
class Softmax(Layer):
    forward = staticmethod(softmax.softmax)


_FUNCTIONS = [function_of(globals()[layer]) for layer in __all__]
ACTIVATIONS: dict[str | None, Callable[[Any], Tensor]] = {None: as_tensor}
ACTIVATIONS |= {function.__name__: function for function in _FUNCTIONS}

Activation = str | Callable[[Tensor], Tensor] | None


def check_activation(activation: Activation) -> str | Module | None:
    if activation in _FUNCTIONS:
        return activation.__name__  # type: ignore[union-attr]
    if callable(activation):
        return as_module(activation)
    if activation not in list(ACTIVATIONS):
        raise ValueError(
            f"unknown activation {activation!r}: choose from {list(ACTIVATIONS)}, or a function"
        )
    return activation


def activate(activation: str | Module | None, x: Tensor) -> Tensor:
    if activation is None:
        return x
    if isinstance(activation, str):
        return ACTIVATIONS[activation](x)
    y: Tensor = as_module(activation)(x)  # a function may have been assigned since
    return y


class Activated(BuiltIn):
    """A module with an `activation`, which is one of its parts if it has no name."""

    activation: str | Module | None

    def child_names(self) -> list[str]:
        return ["activation"] if isinstance(self.activation, Module) else []
