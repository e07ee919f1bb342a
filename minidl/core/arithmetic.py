"""The ops behind a tensor's operators, each beside its gradient.

A gradient may have the output's shape: the backward pass sums it over any broadcast axes.
"""

from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl_kernels import Array


class Add(Op):
    elementwise = keeps_probabilities = True

    def forward(self, a: Any, b: Any) -> Array:
        return self.backend.map(np.add, a, b)

    def backward(self, grad: Array) -> Gradients:
        return grad, grad


class Subtract(Op):
    elementwise = keeps_probabilities = True

    def forward(self, a: Any, b: Any) -> Array:
        return self.backend.map(np.subtract, a, b)

    def backward(self, grad: Array) -> Gradients:
        return grad, self.backend.map(np.negative, grad) if self.needs_grad[1] else None


class Multiply(Op):
    elementwise = keeps_probabilities = True

    def forward(self, a: Any, b: Any) -> Array:
        self.a, self.b = a, b
        return self.backend.map(np.multiply, a, b)

    def backward(self, grad: Array) -> Gradients:
        return (
            self.backend.map(np.multiply, grad, self.b) if self.needs_grad[0] else None,
            self.backend.map(np.multiply, grad, self.a) if self.needs_grad[1] else None,
        )


class Divide(Op):
    elementwise = keeps_probabilities = True

    def forward(self, a: Any, b: Any) -> Array:
        self.a, self.b = a, b
        return self.backend.map(np.divide, a, b)

    def backward(self, grad: Array) -> Gradients:
        each, a, b = self.backend.map, self.a, self.b
        return (
            each(np.divide, grad, b) if self.needs_grad[0] else None,
            each(lambda grad, a, b: -grad * (a / b) / b, grad, a, b)
            if self.needs_grad[1]
            else None,
        )


class Power(Op):
    elementwise = keeps_probabilities = True

    def forward(self, a: Any, b: Any) -> Array:
        self.a, self.b = a, b
        return self.backend.map(lambda a, b: a**b, a, b)

    def backward(self, grad: Array) -> Gradients:
        formulas = (  # the comparisons keep a**0 and 0**b flat, where the plain rules give NaN
            lambda grad, a, b: grad * b * a ** (b - 1 + (b == 0)),
            lambda grad, a, b: grad * a**b * np.log(a + (a == 0), dtype=grad.dtype),
        )
        pairs = zip(formulas, self.needs_grad)
        return [self.backend.map(f, grad, self.a, self.b) if need else None for f, need in pairs]


class Square(Op):
    elementwise = True

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.map(lambda x: x * x, x)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(lambda grad, x: grad * 2 * x, grad, self.x)]


class Sqrt(Op):
    elementwise = True

    def forward(self, x: Array) -> Array:
        self.y = self.backend.map(np.sqrt, x)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(lambda grad, y: grad / (2 * y), grad, self.y)]


class Exp(Op):
    elementwise = True

    def forward(self, x: Array) -> Array:
        self.y = self.backend.map(np.exp, x)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(np.multiply, grad, self.y)]


class Log(Op):
    elementwise = True

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.map(np.log, x)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(np.divide, grad, self.x)]


class Abs(Op):
    elementwise = True

    def forward(self, x: Array) -> Array:
        self.x = x
        return self.backend.map(np.absolute, x)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(lambda grad, x: grad * np.sign(x), grad, self.x)]


class MatMul(Op):
    """Matrices, or stacks of them."""

    def forward(self, a: Array, b: Array) -> Array:
        self.a, self.b = a, b
        return self.product(a, b)

    def backward(self, grad: Array) -> Gradients:
        return (
            self.product(grad, self.b.swapaxes(-1, -2)) if self.needs_grad[0] else None,
            self.product(self.a.swapaxes(-1, -2), grad) if self.needs_grad[1] else None,
        )

    def product(self, a: Array, b: Array) -> Array:
        if a.ndim == b.ndim == 2:
            return self.backend.matmul(a, b)
        return self.backend.compute(lambda a, b: a @ b, a, b)  # type: ignore[no-any-return]
