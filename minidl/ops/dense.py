"""The fully connected layer."""

from typing import Any

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops import fusion
from minidl.tensor import Tensor, apply, as_tensor
from minidl_kernels import Array


class Dense(Op):
    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        return self.backend.matmul(x, w, bias)

    def backward(self, grad: Array) -> Gradients:
        return [
            self.backend.matmul(grad, self.w.T) if self.needs[0] else None,
            fusion.transposed_product(self.backend, self.x, grad) if self.needs[1] else None,
            self.backend.bias_grad(grad) if self.needs[2] else None,
        ]


def dense(x: Any, w: Any, bias: Any = None) -> Tensor:
    """`x @ w + bias` along the last axis of `x`. `w` is (in, out)."""
    x = as_tensor(x, like=w if isinstance(w, Tensor) else None)
    w, bias = as_tensor(w, like=x), None if bias is None else as_tensor(bias, like=x)
    x_shape, w_shape = x.shape, w.shape
    if len(w_shape) != 2 or 0 in w_shape:
        raise ShapeError(f"expected weights of shape (in, out), got {w_shape}")
    inputs, units = w_shape
    if x_shape[-1:] != (inputs,):
        hint = "; flatten it first" if x.ndim > 2 and x.size == len(x) * inputs else ""
        raise ShapeError(f"expected input of shape (batch, {inputs}), got {x_shape}{hint}")
    if bias is not None and bias.shape != (units,):
        raise ShapeError(f"expected a bias of shape {(units,)}, got {bias.shape}")
    if len(x_shape) != 2:
        return dense(x.reshape(-1, inputs), w, bias).reshape(*x_shape[:-1], units)
    return apply(Dense(), x, w, bias)
