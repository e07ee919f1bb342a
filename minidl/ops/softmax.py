"""Softmax: scores along the last axis, as probabilities."""

from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl_kernels import Array


class Softmax(Op):
    reads_along = (-1,)

    def forward(self, x: Array) -> Array:
        _, powers, total = self.backend.softmax_terms(x)
        self.y = self.backend.map(np.divide, powers, total)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        total = self.backend.sum(self.backend.map(np.multiply, grad, self.y), (grad.ndim - 1,))
        return [self.backend.map(lambda grad, y, total: y * (grad - total), grad, self.y, total)]


class LogSoftmax(Op):
    reads_along = (-1,)

    def forward(self, x: Array) -> Array:
        self.y = self.backend.log_softmax(x)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        operands = grad, self.y, self.backend.sum(grad, (grad.ndim - 1,))
        return [self.backend.map(lambda grad, y, total: grad - np.exp(y) * total, *operands)]


def softmax(x: Any) -> Tensor:
    """Turn scores along the last axis into probabilities that sum to 1."""
    return apply(Softmax(), _scores(x))


def log_softmax(x: Any) -> Tensor:
    """The logarithm of `softmax`, finite even where that rounds to 0."""
    return apply(LogSoftmax(), _scores(x))


def _scores(x: Any) -> Tensor:
    scores = as_tensor(x)
    if not scores.shape or not scores.shape[-1]:
        raise ShapeError(f"softmax needs scores along the last axis, got shape {scores.shape}")
    return scores
