"""Dropout."""

from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.ops.host import FromHost
from minidl.runtime import randomness
from minidl_kernels import Array


class Dropout(Op):
    """The mask follows from a key, so the backward pass draws it again instead of storing it."""

    elementwise = keeps_probabilities = True

    def __init__(self, rate: float, key: Array) -> None:
        self.rate, self.key = rate, key

    def forward(self, x: Array) -> Array:
        return self.backend.dropout(x, self.rate, self.key)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.dropout(grad, self.rate, self.key)]


def _new_key() -> Array:
    return np.array([randomness.new_key()], np.uint64)


def check_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise ValueError(f"the dropout rate must be at least 0 and less than 1, not {rate}")
    return float(rate)


def dropout(x: Any, rate: float, *, training: bool) -> Tensor:
    """In training, zero a share `rate` of the values and scale the rest up to keep the mean."""
    values, rate = as_tensor(x), check_rate(rate)
    if not (training and rate):
        return values
    key = apply(FromHost(_new_key, (1,), np.uint64, values.device))
    return apply(Dropout(rate, key.array), values)
