"""A user's own op."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op, grad_mode
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.runtime.numpy_calls import check_list
from minidl.runtime.storage import read_only
from minidl_kernels import Array


class Function(ABC):
    """Write `forward` and `backward` on arrays, then call an instance on tensors.

        class Cube(md.Function):
            def forward(self, x):
                self.x = x
                return x**3

            def backward(self, grad):
                return grad * 3 * self.x**2

        y = Cube()(x)

    Each call works on its own copy of the instance, so one instance can be used many times.
    After the first input, all but float arrays and tensors arrive as they were given.
    """

    @abstractmethod
    def forward(self, *inputs: Any) -> Any:
        """The output. Keep on `self` what `backward` needs. The inputs are read-only."""

    @abstractmethod
    def backward(self, grad: Any) -> Any:
        """The gradient of the input, or a tuple with one for each input (None for none)."""

    def __call__(self, *inputs: Any) -> Tensor:
        if not inputs:
            raise TypeError(f"{type(self).__name__} needs at least one input")
        fixed = {i: _snapshot(x) for i, x in enumerate(inputs) if i and not _is_float(x)}
        first = as_tensor(inputs[0])
        rest = [None if i in fixed else as_tensor(x, first) for i, x in enumerate(inputs[1:], 1)]
        return apply(_Checked(copy.copy(self), fixed), first, *rest)


class _Checked(Op):
    """Keeps a mistake in a user's op from reaching other tensors, or a kernel."""

    def __init__(self, function: Function, fixed: dict[int, Any]) -> None:
        self.function, self.fixed = function, fixed

    @property
    def name(self) -> str:
        return type(self.function).__name__

    def forward(self, *inputs: Any) -> Array:
        self.shapes, self.dtype = [np.shape(x) for x in inputs], inputs[0].dtype
        arguments = [_read_only(self.fixed.get(i, x)) for i, x in enumerate(inputs)]
        return self.own(self.function.forward(*arguments), "forward")

    def backward(self, grad: Array) -> Gradients:
        result = self.function.backward(_read_only(grad))
        grads = list(result) if isinstance(result, tuple | list) else [result]
        if len(grads) != len(self.shapes):
            raise ValueError(
                f"{self.name}.backward gave {len(grads)} gradients for {len(self.shapes)} inputs"
            )
        pairs = zip(grads, self.needs_grad)
        grads = [self.own(g, "backward") if need and g is not None else None for g, need in pairs]
        for number, (input_grad, shape) in enumerate(zip(grads, self.shapes)):
            if input_grad is not None and input_grad.shape != shape:
                raise ShapeError(
                    f"{self.name}.backward gave shape {input_grad.shape} for input {number}, "
                    f"which has shape {shape}"
                )
        return grads

    def own(self, result: Any, method: str) -> Array:
        if result is None or isinstance(result, tuple):
            raise TypeError(f"{self.name}.{method} must return an array, not {type(result)}")
        array: Array = self.backend.xp.array(result, self.dtype)
        return array


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.dtype.kind == "f"


def _snapshot(value: Any) -> Any:
    if grad_mode.enabled:
        check_list(value)
    return value.array if isinstance(value, Tensor) else copy.copy(value)


def _read_only(value: Any) -> Any:
    """Arrays on a GPU have no such flag, so they are copied."""
    return read_only(value) if isinstance(value, np.ndarray) else copy.copy(value)
