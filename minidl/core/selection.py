"""The ops that choose between their inputs. Whichever is chosen gets the gradient."""

from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl_kernels import Array


class Where(Op):
    elementwise = keeps_probabilities = True

    def forward(self, condition: Array, a: Any, b: Any) -> Array:
        self.condition = condition
        return self.backend.map(lambda c, a, b: np.where(c, a, b), condition, a, b)

    def backward(self, grad: Array) -> Gradients:
        formulas = lambda grad, c: np.where(c, grad, 0), lambda grad, c: np.where(c, 0, grad)
        pairs = zip(formulas, self.needs_grad[1:])
        return [
            None,
            *(self.backend.map(f, grad, self.condition) if need else None for f, need in pairs),
        ]


class Maximum(Op):
    """Equal inputs get half of the gradient each."""

    elementwise = keeps_probabilities = True

    def forward(self, a: Any, b: Any) -> Array:
        self.rivals = (a, b), (b, a)
        return self.backend.map(np.maximum, a, b)

    def backward(self, grad: Array) -> Gradients:
        pairs = zip(self.rivals, self.needs_grad)
        return [self.backend.map(_if_larger, grad, *both) if need else None for both, need in pairs]


class Minimum(Maximum):
    def forward(self, a: Any, b: Any) -> Array:
        self.rivals = (b, a), (a, b)
        return self.backend.map(np.minimum, a, b)


def _if_larger(grad: Any, a: Any, b: Any) -> Any:
    return np.where(a < b, 0, np.where(a == b, grad * 0.5, grad))


class Clip(Op):
    elementwise = keeps_probabilities = True

    def forward(self, x: Array, low: Any, high: Any) -> Array:
        self.inputs = x, low, high
        return self.backend.map(
            lambda x, low, high: np.minimum(np.maximum(x, low), high), x, low, high
        )

    def backward(self, grad: Array) -> Gradients:
        formulas = (
            lambda grad, x, low, high: np.where((x >= low) & (x <= high), grad, 0),
            lambda grad, x, low, high: np.where((x < low) & (low < high), grad, 0),
            lambda grad, x, low, high: np.where((x > high) | (high < low), grad, 0),
        )
        pairs = zip(formulas, self.needs_grad)
        return [self.backend.map(f, grad, *self.inputs) if need else None for f, need in pairs]
