"""The ops behind a tensor's operators and methods, each beside its gradient."""

import math
from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl_kernels import Array, Backend, Formula, Shape


def unbroadcast(backend: Backend, grad: Array, shape: Shape) -> Array:
    """Broadcasting copies a value, so its gradient is the sum over the copies."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != grad.shape[axis])
    return backend.sum(grad, axes).reshape(shape)


class Binary(Op):
    """`y = formula(a, b)`, where one of the two may be a plain number."""

    mixes = True
    formula: ClassVar[Formula]
    gradients: ClassVar[tuple[Formula, Formula]]  # (grad, a, b) -> the gradient of a; of b

    def forward(self, a: Any, b: Any) -> Array:
        if a is None or b is None:
            raise TypeError(f"{self.name} needs numbers, not None")
        self.shapes = getattr(a, "shape", ()), getattr(b, "shape", ())
        if self.shapes[0] != self.shapes[1] and all(self.shapes):
            check_broadcast(*self.shapes)
        self.keep(a, b)
        return self.backend.map(type(self).formula, a, b)

    def keep(self, a: Any, b: Any) -> None:
        self.operands = a, b

    def share(self, side: int, grad: Array) -> Array:
        return self.backend.map(self.gradients[side], grad, *self.operands)

    def backward(self, grad: Array) -> Gradients:
        return [
            unbroadcast(self.backend, self.share(side, grad), shape) if self.needs[side] else None
            for side, shape in enumerate(self.shapes)
        ]


def check_broadcast(a: Shape, b: Shape) -> None:
    if any(m != n and 1 not in (m, n) for m, n in zip(reversed(a), reversed(b))):
        raise ShapeError(f"shapes {a} and {b} do not broadcast together")


class Add(Binary):
    formula = staticmethod(lambda a, b: a + b)

    def keep(self, a: Any, b: Any) -> None:
        """The gradient does not depend on the operands, so they need not outlive the call."""

    def share(self, side: int, grad: Array) -> Array:
        return grad


class Subtract(Add):
    formula = staticmethod(lambda a, b: a - b)

    def share(self, side: int, grad: Array) -> Array:
        return self.backend.map(np.negative, grad) if side else grad


class Multiply(Binary):
    formula = staticmethod(lambda a, b: a * b)
    gradients = (lambda grad, a, b: grad * b, lambda grad, a, b: grad * a)


class Divide(Binary):
    formula = staticmethod(lambda a, b: a / b)
    gradients = (lambda grad, a, b: grad / b, lambda grad, a, b: -grad * (a / b) / b)


class Power(Binary):
    formula = staticmethod(lambda a, b: a**b)
    gradients = (  # x**0 and 0**x are flat, though the general rules give NaN there
        lambda grad, a, b: grad * b * a ** (b - 1 + (b == 0)),
        lambda grad, a, b: grad * a**b * np.log(a + (a == 0)),
    )


class Unary(Op):
    """`y = formula(x)`."""

    formula: ClassVar[Formula]
    gradient: ClassVar[Formula]  # (grad, x, y) -> the gradient of x

    def forward(self, x: Array) -> Array:
        self.x, self.y = x, self.backend.map(type(self).formula, x)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.map(type(self).gradient, grad, self.x, self.y)]


class Square(Unary):
    formula = staticmethod(lambda x: x * x)
    gradient = staticmethod(lambda grad, x, y: grad * 2 * x)


class Exp(Unary):
    formula = np.exp
    gradient = staticmethod(lambda grad, x, y: grad * y)


class Log(Unary):
    formula = np.log
    gradient = staticmethod(lambda grad, x, y: grad / x)


class Sqrt(Unary):
    formula = np.sqrt
    gradient = staticmethod(lambda grad, x, y: grad / (2 * y))


class Abs(Unary):
    formula = np.absolute
    gradient = staticmethod(lambda grad, x, y: grad * np.sign(x))


class MatMul(Op):
    """Matrices, or stacks of them."""

    def forward(self, a: Array, b: Array) -> Array:
        check_broadcast(a.shape[:-2], b.shape[:-2])
        self.a, self.b = a, b
        return self.product(a, b)

    def backward(self, grad: Array) -> Gradients:
        a, b = self.a, self.b
        pairs = (grad, b.swapaxes(-1, -2)), (a.swapaxes(-1, -2), grad)
        return [
            unbroadcast(self.backend, self.product(*pair), operand.shape) if needed else None
            for pair, operand, needed in zip(pairs, (a, b), self.needs)
        ]

    def product(self, a: Array, b: Array) -> Array:
        return self.backend.matmul(a, b) if a.ndim == b.ndim == 2 else a @ b


class Reduction(Op):
    mixes = True

    def __init__(self, axis: int | Iterable[int] | None, keepdims: bool) -> None:
        self.axis, self.keepdims = axis, keepdims

    def forward(self, x: Array) -> Array:
        axis: Any = self.axis
        self.axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        y = self.reduce(x)
        self.x_shape, self.kept_shape = x.shape, y.shape
        return y if self.keepdims else y.squeeze(self.axes)

    def reduce(self, x: Array) -> Array:
        return self.backend.sum(x, self.axes)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.xp.broadcast_to(grad.reshape(self.kept_shape), self.x_shape)]


class Sum(Reduction):
    """Every element counts once, so each gets the output's gradient."""


class Mean(Reduction):
    def reduce(self, x: Array) -> Array:
        self.count = float(math.prod(x.shape[axis] for axis in self.axes))
        return self.backend.map(Divide.formula, super().reduce(x), self.count)

    def backward(self, grad: Array) -> Gradients:
        return super().backward(self.backend.map(Divide.formula, grad, self.count))


class Max(Reduction):
    """Equal maxima share the gradient."""

    def reduce(self, x: Array) -> Array:
        if any(x.shape[axis] == 0 for axis in self.axes):
            raise ShapeError(f"shape {x.shape} has no values to take the largest of")
        self.x, self.y = x, self.backend.max(x, self.axes)
        return self.y

    def backward(self, grad: Array) -> Gradients:
        backend, x, y = self.backend, self.x, self.y
        ties = backend.sum(
            backend.map(_where_equal, x, y, backend.full(y.shape, 1, y.dtype)), self.axes
        )
        each = backend.map(Divide.formula, grad.reshape(y.shape), ties)
        return [backend.map(_where_equal, x, y, each)]


def _where_equal(a: Any, b: Any, value: Any) -> Any:
    return (a == b) * value


class Reshape(Op):
    rearranges = True

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        try:
            return x.reshape(self.shape)
        except ValueError:
            raise ShapeError(f"cannot reshape {x.shape} into {self.shape}") from None

    def backward(self, grad: Array) -> Gradients:
        return [grad.reshape(self.x_shape)]


class Transpose(Op):
    rearranges = True

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Array) -> Gradients:
        return [grad.transpose(np.argsort([axis % grad.ndim for axis in self.axes]).tolist())]


class Index(Op):
    rearranges = True

    def __init__(self, index: tuple[Any, ...]) -> None:
        self.index = index

    def forward(self, x: Array) -> Array:
        self.x_shape = x.shape
        return self.backend.pick(x, self.index)

    def backward(self, grad: Array) -> Gradients:
        return [self.backend.pick_grad(grad, self.x_shape, self.index)]


class Move(Op):
    """A copy on another device, or with another float type."""

    rearranges = True

    def __init__(self, target: Backend, dtype: Any) -> None:
        self.target, self.dtype = target, dtype

    def forward(self, x: Array) -> Array:
        return transfer(x, self.backend, self.target, self.dtype)

    def backward(self, grad: Array) -> Gradients:
        return [transfer(grad, self.target, self.backend, grad.dtype)]


def transfer(x: Array, source: Backend, target: Backend, dtype: Any) -> Array:
    """A copy, by way of the host only if the devices differ."""
    return target.upload(x if source.device == target.device else source.download(x), dtype)
