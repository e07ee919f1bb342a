"""Activations as layers. Each one's function is also known by its name, for `activation=`."""

from collections.abc import Callable
from typing import Any

from minidl.checks import check_finite
from minidl.core.tensor import Tensor, as_tensor
from minidl.nn.built_in import Layer, built_in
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

    def __init__(self, slope: float = 0.01) -> None:
        self.slope = check_finite(slope, "slope")

    def forward(self, x: Tensor) -> Tensor:
        return modern_activations.leaky_relu(x, self.slope)


@built_in
class Softmax(Layer):
    forward = staticmethod(softmax.softmax)


_FUNCTIONS = [globals()[layer].forward for layer in __all__ if layer != "LeakyReLU"]
_FUNCTIONS += [modern_activations.leaky_relu]
ACTIVATIONS: dict[str | None, Callable[[Any], Tensor]] = {None: as_tensor}
ACTIVATIONS |= {function.__name__: function for function in _FUNCTIONS}


def check_activation(name: str | None) -> str | None:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose from {list(ACTIVATIONS)}")
    return name
