"""Non-linear functions of each value, without which a stack of layers would be one linear map."""

import inspect
from typing import Any, ClassVar

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl_kernels import Array, Formula


class Activation:
    """Two formulas, with no `self`: `forward(x)`, and `backward(grad, x)` for the gradient of x.

    Write `backward(grad, y)` instead if the output y is enough: then x need not be kept.
    """

    forward: ClassVar[Formula]
    backward: ClassVar[Formula]
    monotone = False  # it never decreases, so it may swap places with a max-pool
    uses_output: ClassVar[bool]
    settings: ClassVar[dict[str, float]] = {}  # its function's other arguments
    name: ClassVar[str]  # that of its function

    def __init_subclass__(cls, name: str = "") -> None:
        cls.name = name or cls.__name__.lower()
        cls.uses_output = "y" in inspect.signature(cls.backward).parameters


class ReLU(Activation):
    monotone = True

    def forward(x: Any) -> Any:
        return np.maximum(x, 0)

    def backward(grad: Any, y: Any) -> Any:
        return np.where(y <= 0, 0, grad)


class Tanh(Activation):
    monotone = True

    def forward(x: Any) -> Any:
        return np.tanh(x)

    def backward(grad: Any, y: Any) -> Any:
        return grad * (1 - y * y)


class Sigmoid(Activation):
    monotone = True

    def forward(x: Any) -> Any:
        return 1 / (1 + np.exp(-x))  # if exp overflows to inf, this is still right

    def backward(grad: Any, y: Any) -> Any:
        return grad * y * (1 - y)


class Activate(Op):
    """The op that runs an activation's formulas over whole arrays."""

    elementwise = True

    def __init__(self, activation: type[Activation]) -> None:
        self.activation, self.monotone = activation, activation.monotone

    @property
    def name(self) -> str:
        return self.activation.name

    def forward(self, x: Array) -> Array:
        y = self.backend.map(self.activation.forward, x)
        self.saved = y if self.activation.uses_output else x
        return y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(self.activation.backward, grad, self.saved)]


def relu(x: Any) -> Tensor:
    """max(x, 0)"""
    return apply(Activate(ReLU), as_tensor(x))


def tanh(x: Any) -> Tensor:
    """Squash into -1..1."""
    return apply(Activate(Tanh), as_tensor(x))


def sigmoid(x: Any) -> Tensor:
    """1 / (1 + exp(-x))"""
    return apply(Activate(Sigmoid), as_tensor(x))
