"""The activations of newer networks. Each is a smoother, leakier or cheaper relative of ReLU."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from minidl.checks import check_finite
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.ops.activations import Activate, Activation, Sigmoid
from minidl_kernels.special import erfc


class ReLU6(Activation):
    monotone = True

    def forward(x: Any) -> Any:
        return np.minimum(np.maximum(x, 0), 6)

    def backward(grad: Any, y: Any) -> Any:
        return np.where((y <= 0) | (y >= 6), 0, grad)


@lru_cache(maxsize=64)  # the slope is compiled into the formulas, so keep them
def _leaky(slope: float) -> type[Activation]:
    class LeakyReLU(Activation, name="leaky_relu"):
        monotone, settings = slope >= 0, {"slope": slope}

        def forward(x: Any) -> Any:
            return np.where(x > 0, x, x * slope)

        def backward(grad: Any, x: Any) -> Any:
            return np.where(x > 0, grad, grad * slope)

    return LeakyReLU


class SiLU(Activation):
    def forward(x: Any) -> Any:
        return x / (1 + np.exp(-x))

    def backward(grad: Any, x: Any) -> Any:
        s = Sigmoid.forward(x)
        return grad * s * (1 + x * (1 - s))


class GELU(Activation):
    def forward(x: Any) -> Any:
        return x * 0.5 * erfc(x * -math.sqrt(0.5))

    def backward(grad: Any, x: Any) -> Any:
        z = x * -math.sqrt(0.5)
        density = np.exp(-(z * z)) * (2 * math.pi) ** -0.5
        return grad * (0.5 * erfc(z) + x * density)


class Erf(Activation):
    monotone = True

    def forward(x: Any) -> Any:
        return 1 - erfc(x)

    def backward(grad: Any, x: Any) -> Any:
        return grad * np.exp(-(x * x)) * (2 / math.sqrt(math.pi))


class HardSigmoid(Activation, name="hard_sigmoid"):
    monotone = True

    def forward(x: Any) -> Any:
        return ReLU6.forward(x + 3) / 6

    def backward(grad: Any, y: Any) -> Any:
        return np.where((y <= 0) | (y >= 1), 0, grad * (1 / 6))


class HardSwish(Activation, name="hard_swish"):
    def forward(x: Any) -> Any:
        return x * ReLU6.forward(x + 3) * (1 / 6)

    def backward(grad: Any, x: Any) -> Any:
        return np.where(x <= -3, 0, np.where(x >= 3, grad, grad * (x * (1 / 3) + 0.5)))


def relu6(x: Any) -> Tensor:
    """ReLU, capped at 6."""
    return apply(Activate(ReLU6), as_tensor(x))


def leaky_relu(x: Any, slope: float = 0.01) -> Tensor:
    """x where it is positive, and slope * x elsewhere, so that no unit dies."""
    return apply(Activate(_leaky(check_finite(slope, "slope"))), as_tensor(x))


def silu(x: Any) -> Tensor:
    """x * sigmoid(x), also called swish."""
    return apply(Activate(SiLU), as_tensor(x))


def gelu(x: Any) -> Tensor:
    """x times the chance that a standard normal number is below x. The exact form, with erf."""
    return apply(Activate(GELU), as_tensor(x))


def erf(x: Any) -> Tensor:
    """The error function, from which other frameworks build their GELU."""
    return apply(Activate(Erf), as_tensor(x))


def hard_sigmoid(x: Any) -> Tensor:
    """relu6(x + 3) / 6: a sigmoid of three straight lines."""
    return apply(Activate(HardSigmoid), as_tensor(x))


def hard_swish(x: Any) -> Tensor:
    """x * hard_sigmoid(x)"""
    return apply(Activate(HardSwish), as_tensor(x))
