"""Tensor, an array that remembers how it was computed, and `apply`, which makes it remember."""

import math
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from minidl.checks import NUMBERS, check_broadcast, check_matmul
from minidl.core import graph
from minidl.core.arithmetic import (
    Abs,
    Add,
    Divide,
    Exp,
    Log,
    MatMul,
    Multiply,
    Power,
    Sqrt,
    Square,
    Subtract,
)
from minidl.core.constant import ArgMax, Detach, Logical
from minidl.core.graph import Node, Op, grad_mode
from minidl.core.movement import Index, Move, Reshape, Transpose, squeezed
from minidl.core.reductions import Axis, Max, Mean, Min, Std, Sum, Var
from minidl.core.selection import Clip
from minidl.core.variable import Variable
from minidl.errors import ShapeError
from minidl.runtime import numpy_calls
from minidl.runtime.devices import backend_for
from minidl.runtime.storage import choose_dtype


def apply(op: Op, *inputs: Any) -> "Tensor":
    """Every op's function ends here. An input is a tensor, a float, or None for one left out."""
    inputs, device = _promote(op, inputs)
    op.backend, wanted = backend_for(device), grad_mode.enabled and op.differentiable
    op.needs_grad = [wanted and isinstance(x, Tensor) and x.node is not None for x in inputs]
    return hook.run(op, inputs)


def run(op: Op, inputs: Sequence[Any]) -> "Tensor":
    output = op.forward(*[x.array if isinstance(x, Tensor) else x for x in inputs])
    return record(op, inputs, output)


def record(op: Op, inputs: Sequence[Any], output: Any) -> "Tensor":
    """Make `output` a tensor, with a node that leads back to the inputs."""
    result = Tensor.wrap(output, op.output_device or op.backend.device)
    if any(op.needs_grad):
        sources = [x.node if needed else None for x, needed in zip(inputs, op.needs_grad)]
        result.node = Node(output.shape, op, sources)
    return result


class Hook(threading.local):
    """Code that watches ops or speeds them up wraps `run` here. Read `hook.run` as `run`."""

    run: Callable[[Op, Sequence[Any]], "Tensor"] = staticmethod(run)


hook = Hook()


def _operator(op: type[Op], *, reflected: bool = False) -> Callable[["Tensor", Any], "Tensor"]:
    """The method for `a + b` and its kin; if `reflected`, for `b + a` where only a is a tensor."""

    def method(a: "Tensor", b: Any) -> "Tensor":
        if not isinstance(b, Tensor):  # a Python float takes on the array's precision
            b = float(b) if isinstance(b, NUMBERS) else as_tensor(b, like=a)
        if type(b) is not float and a._value.shape != b._value.shape:
            check_broadcast(*((b.shape, a.shape) if reflected else (a.shape, b.shape)))
        return apply(op(), b, a) if reflected else apply(op(), a, b)

    return method


def _in_place(method: Callable[["Tensor", Any], "Tensor"]) -> Callable[["Tensor", Any], "Tensor"]:
    return lambda a, b: a._become(method(a, b))


def _comparison(compare: np.ufunc) -> Callable[["Tensor", Any], Any]:
    def method(a: "Tensor", b: Any) -> Any:
        if b is None or isinstance(b, str):
            return NotImplemented
        a, b = to_same_device(a, b)
        check_broadcast(a.shape, b.shape)
        return apply(Logical(compare), a, b)

    return method


class Tensor(Variable):
    """An n-dimensional array with a gradient. It copies `data`; floats become float32."""

    # It inherits `array`, `shape` and `numpy()` from Storage, and `node` and `grad` from Variable.
    grad: "Tensor | None"

    def __init__(
        self,
        data: Any,
        *,
        requires_grad: bool = False,
        dtype: DTypeLike | None = None,
        device: str | None = None,
    ) -> None:
        if grad_mode.enabled and not requires_grad:
            numpy_calls.check_list(data)
        super().__init__(data, "float32" if dtype is None and requires_grad else dtype, device)
        self.requires_grad = requires_grad

    # Gradients

    def backward(self, grad: Any = None) -> None:
        """Add the gradient of this value to `grad` of every leaf behind it, and free the graph."""
        if self.node is None:
            raise RuntimeError(
                "nothing to differentiate: this tensor was computed under no_grad, or from "
                "tensors that do not require gradients"
            )
        if grad is None and self.size != 1:
            raise ShapeError(f"backward needs one number or a `grad`, but got shape {self.shape}")
        first = self.backend.full(self.shape, 1, self.dtype) if grad is None else self.conform(grad)
        for node, node_grad in graph.backward(self.node, first):
            if (tensor := node.grad_owner()) is not None:
                new = Tensor.wrap(node_grad, tensor.device)
                tensor.grad = new if tensor.grad is None else tensor.grad + new

    def detach(self) -> "Tensor":
        """The same values, cut off from the graph."""
        result = apply(Detach(), self)
        result.probabilities = self.probabilities and self.probabilities.detach()
        return result

    # Arithmetic

    __add__, __radd__ = _operator(Add), _operator(Add, reflected=True)
    __sub__, __rsub__ = _operator(Subtract), _operator(Subtract, reflected=True)
    __mul__, __rmul__ = _operator(Multiply), _operator(Multiply, reflected=True)
    __truediv__, __rtruediv__ = _operator(Divide), _operator(Divide, reflected=True)
    _power, __rpow__ = _operator(Power), _operator(Power, reflected=True)
    __iadd__, __isub__ = _in_place(__add__), _in_place(__sub__)
    __imul__, __itruediv__ = _in_place(__mul__), _in_place(__truediv__)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)
    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __and__ = __rand__ = _comparison(np.bitwise_and)
    __or__ = __ror__ = _comparison(np.bitwise_or)
    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return self * -1

    def __invert__(self) -> "Tensor":
        return apply(Logical(np.invert), self)

    def __pow__(self, exponent: Any) -> "Tensor":
        is_square = isinstance(exponent, int | float) and exponent == 2
        return apply(Square(), self) if is_square else self._power(exponent)

    def __matmul__(self, other: Any) -> "Tensor":
        a, b = self, as_tensor(other, like=self)
        check_matmul(a.shape, b.shape)
        if b.ndim == 1:  # a vector is a column on the right, and a row on the left
            return (a @ b[:, None])[..., 0]
        return (a[None] @ b)[..., 0, :] if a.ndim == 1 else apply(MatMul(), a, b)

    def __rmatmul__(self, other: Any) -> "Tensor":
        return as_tensor(other, like=self) @ self

    def abs(self) -> "Tensor":
        return apply(Abs(), self)

    __abs__ = abs

    def clip(self, min: Any = None, max: Any = None) -> "Tensor":
        limits = -math.inf if min is None else min, math.inf if max is None else max
        return apply(Clip(), *as_operands([self, *limits], like=self))

    def exp(self) -> "Tensor":
        return apply(Exp(), self)

    def log(self) -> "Tensor":
        return apply(Log(), self)

    def sqrt(self) -> "Tensor":
        return apply(Sqrt(), self)

    def sum(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(Sum(self.shape, axis, keepdims), self)

    def mean(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(Mean(self.shape, axis, keepdims), self)

    def max(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(Max(self.shape, axis, keepdims), self)

    def min(self, axis: Axis = None, *, keepdims: bool = False) -> "Tensor":
        return apply(Min(self.shape, axis, keepdims), self)

    def argmax(self, axis: int | None = None) -> "Tensor":
        axis = None if axis is None else normalize_axis_index(operator.index(axis), self.ndim)
        return apply(ArgMax(axis), self)

    def var(self, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> "Tensor":
        """As in NumPy, it divides by the count less `ddof`. PyTorch's default is `ddof=1`."""
        return apply(Var(self.shape, axis, keepdims, ddof), self)

    def std(self, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> "Tensor":
        return apply(Std(self.shape, axis, keepdims, ddof), self)

    def squeeze(self, axis: Axis = None) -> "Tensor":
        """Without these axes of length 1; by default, without all of them."""
        return self.reshape(squeezed(self.shape, axis))

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        return apply(Reshape(shape), self)

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """Put the axes in the given order; by default, reverse them."""
        return apply(Transpose(axes, self.ndim), self)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def __getitem__(self, index: Any) -> "Tensor":
        return apply(Index(index), self)

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def to(self, device: str | None = None, *, dtype: DTypeLike | None = None) -> "Tensor":
        """These values on another device, or as another type."""
        device = device or self.device
        if device == self.device and (dtype is None or self.dtype == dtype):
            return self
        dtype = choose_dtype(self.dtype, self.dtype if dtype is None else dtype)
        source = self if dtype.kind == "f" else self.detach()
        result = apply(Move(device, dtype), source)
        result.preprocessing = self.preprocessing
        return result

    # How NumPy and Python see it

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Any:
        if self.node and not self.node.error and grad_mode.enabled:  # not after `backward`
            numpy_calls.check_reader(sys._getframe(1))
        return super().__array__(dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return numpy_calls.call(function, arguments, options, grad_mode.enabled)

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return numpy_calls.call(function, arguments, options, grad_mode.enabled)

    def __repr__(self) -> str:
        return f"Tensor({self.describe()}{', requires_grad=True' * self.requires_grad})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and pickles are new leaves: they share no node with the original."""
        new = partial(
            Tensor, requires_grad=self.requires_grad, dtype=self.dtype, device=self.device
        )
        return new, (self.numpy(),), {"role": self.role}


def as_tensor(value: Any, like: Any = None) -> Tensor:
    """`value` if it is a tensor. Otherwise a copy, with the device and float type of `like`."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(like, Tensor):
        return Tensor(value)
    return Tensor(value, dtype=like.dtype if like.dtype.kind == "f" else None, device=like.device)


def as_operands(values: Sequence[Any], like: Tensor) -> list[Any]:
    """Floats, and tensors that broadcast together."""
    operands = [float(x) if isinstance(x, NUMBERS) else as_tensor(x, like) for x in values]
    for a, b in combinations([x for x in operands if isinstance(x, Tensor)], 2):
        check_broadcast(a.shape, b.shape)
    return operands


def to_same_device(a: Tensor, other: Any) -> tuple[Tensor, Tensor]:
    """Both on the GPU if either is there: for labels, which wait on the CPU until they are used."""
    b = as_tensor(other, like=a)
    device = b.device if a.device == "cpu" else a.device
    return a.to(device), b.to(device)


def _promote(op: Op, inputs: tuple[Any, ...]) -> tuple[tuple[Any, ...], str]:
    """The inputs with one float type, as kernels need them, and the device that they are on."""
    device, dtype, alike = "cpu", None, True
    for x in inputs:
        if not isinstance(x, Tensor):
            continue
        if dtype is None:
            device, dtype = x.device, x._value.dtype
        elif x.device != device:
            both = " and ".join(sorted([device, x.device]))
            raise ValueError(f"{op.name} got tensors on {both}: move them to one device with .to()")
        alike = alike and x._value.dtype is dtype and (dtype.kind == "f" or op.rearranges)
    if alike or not op.differentiable:
        return inputs, device
    wide = any(isinstance(x, Tensor) and x.dtype == np.float64 for x in inputs)
    widest = "float64" if wide else "float32"
    promoted = tuple(x.to(dtype=widest) if isinstance(x, Tensor) else x for x in inputs)
    for old, new in zip(inputs, promoted):
        if new is not old:
            new.role = old.role
    return promoted, device
