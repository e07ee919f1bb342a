"""The fully connected layer."""

from typing import Any

from minidl.checks import check_bias
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl_kernels import Array


class Dense(Op):
    has_weights, reads_along = True, (-1,)

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        return self.backend.matmul(x, w, bias)

    def backward(self, grad: Array) -> Gradients:
        return [
            self.backend.matmul(grad, self.w.T) if self.needs_grad[0] else None,
            self.weight_grad(grad) if self.needs_grad[1] else None,
            self.backend.bias_grad(grad) if self.needs_grad[2] else None,
        ]

    def weight_grad(self, grad: Array) -> Array:
        return self.backend.matmul(self.x.T, grad)


def dense(x: Any, w: Any, bias: Any = None) -> Tensor:
    """`x @ w + bias` along the last axis of `x`. `w` is (in, out)."""
    x = as_tensor(x, like=w)
    w, bias = as_tensor(w, like=x), None if bias is None else as_tensor(bias, like=x)
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) != 2 or 0 in w_shape:
        raise ShapeError(f"expected weights of shape (in, out), got {w_shape}")
    inputs, units = w_shape
    if x_shape[-1:] != (inputs,):
        hint = "; flatten it first" if x.ndim > 2 and x.size == len(x) * inputs else ""
        raise ShapeError(f"expected input of shape (batch, {inputs}), got {x_shape}{hint}")
    check_bias(bias, units)
    if len(x_shape) != 2:
        return dense(x.reshape(-1, inputs), w, bias).reshape(*x_shape[:-1], units)
    return apply(Dense(), x, w, bias)
