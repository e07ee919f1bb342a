"""The NumPy functions that keep a tensor's gradient, each with the ops that do its work.

A call that does not fit the entry's signature, or gets NotImplemented, only reads the tensor.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor, as_tensor
from minidl.ops.activations import tanh
from minidl.ops.selection import maximum, minimum, where
from minidl.ops.shaping import PAD_MODES, concatenate, pad, split, stack


def _operator(name: str, reflected: str = "") -> Callable[[Any, Any], Any]:
    """NumPy also sends `array + tensor` here, so `a + b` would never end."""
    method, other = (
        getattr(Tensor, f"__{name}__"),
        getattr(Tensor, f"__{reflected or 'r' + name}__"),
    )
    return lambda a, b: method(a, b) if isinstance(a, Tensor) else other(b, a)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    return as_tensor(a, like=low if isinstance(low, Tensor) else high).clip(low, high)


def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in PAD_MODES or np.ndim(constant_values):
        return NotImplemented
    return pad(array, pad_width, mode=mode, value=constant_values)


def _dot(a: Any, b: Any) -> Any:
    return np.matmul(a, b) if {np.ndim(a), np.ndim(b)} <= {1, 2} else NotImplemented


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    of_vectors = x.ndim == 1 or isinstance(axis, int)
    if ord == 1 and of_vectors:
        return abs(x).sum(axis, keepdims=keepdims)
    if ord not in (None, 2 if of_vectors else "fro"):
        return NotImplemented
    squares = (x**2).sum(axis, keepdims=keepdims)
    return where(squares == 0, 0, squares).sqrt()  # which keeps sqrt's infinite slope from x


def _expand_dims(a: Any, axis: Any) -> Any:
    """Let NumPy work out the new shape, on an array that takes no memory."""
    return a.reshape(np.expand_dims(np.broadcast_to(0, a.shape), axis).shape)


def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return a.transpose(order)


TABLE: dict[Any, Callable[..., Any]] = {
    np.add: _operator("add"),
    np.subtract: _operator("sub"),
    np.multiply: _operator("mul"),
    np.divide: _operator("truediv"),
    np.power: _operator("pow"),
    np.matmul: _operator("matmul"),
    np.less: _operator("lt", "gt"),
    np.less_equal: _operator("le", "ge"),
    np.greater: _operator("gt", "lt"),
    np.greater_equal: _operator("ge", "le"),
    np.equal: _operator("eq", "eq"),
    np.not_equal: _operator("ne", "ne"),
    np.bitwise_and: _operator("and"),
    np.bitwise_or: _operator("or"),
    np.invert: Tensor.__invert__,
    np.negative: Tensor.__neg__,
    np.absolute: abs,
    np.square: lambda x: x**2,
    np.sqrt: Tensor.sqrt,
    np.exp: Tensor.exp,
    np.log: Tensor.log,
    np.log2: lambda x: x.log() / np.log(2),
    np.log10: lambda x: x.log() / np.log(10),
    np.tanh: tanh,
    np.maximum: maximum,
    np.minimum: minimum,
    np.where: where,
    np.clip: _clip,
    np.sum: Tensor.sum,
    np.mean: Tensor.mean,
    np.max: Tensor.max,
    np.amax: Tensor.max,
    np.min: Tensor.min,
    np.amin: Tensor.min,
    np.var: Tensor.var,
    np.std: Tensor.std,
    np.dot: _dot,
    np.linalg.norm: _norm,
    np.concatenate: lambda arrays, axis=0: (
        NotImplemented if axis is None else concatenate(arrays, axis)
    ),
    np.stack: stack,
    np.split: split,
    np.pad: _pad,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.ndim: lambda a: a.ndim,
    np.ravel: lambda a: a.reshape(-1),
    np.squeeze: Tensor.squeeze,
    np.expand_dims: _expand_dims,
    np.transpose: lambda a, axes=None: a.transpose(() if axes is None else axes),
    np.swapaxes: _swapaxes,
    # NumPy's own code for these only calls the tensor's methods.
    **{f: inspect.unwrap(f) for f in (np.moveaxis, np.flip)},
}
