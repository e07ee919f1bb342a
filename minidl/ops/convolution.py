"""Convolution. Its sums are in minidl_kernels/reference/convolution.py."""

from typing import Any

from minidl.checks import check_bias, check_filters, check_int
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.ops.windows import Padding, Size, window_over
from minidl_kernels import Array, Window


class Conv2d(Op):
    has_weights = True
    window: Window  # the filter's size, with the stride, the dilation and the padding

    def __init__(self, window: Window, groups: int) -> None:
        self.window, self.groups = window, groups

    def forward(self, x: Array, w: Array, bias: Array | None) -> Array:
        self.x, self.w = x, w
        return self.backend.conv2d(x, w, bias, self.window, self.groups)

    def backward(self, grad: Array) -> Gradients:
        backend, x, w, window, groups = self.backend, self.x, self.w, self.window, self.groups
        needs_x, needs_w, needs_bias = self.needs_grad
        return (
            backend.conv2d_input_grad(grad, w, x.shape, window, groups) if needs_x else None,
            backend.conv2d_weight_grad(grad, x, window, groups) if needs_w else None,
            backend.bias_grad(grad) if needs_bias else None,  # grad.sum(axis=(0, 1, 2))
        )


def conv2d(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: Size = 1,
    padding: Padding = "valid",
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters (height, width, in / groups, out) over images (batch, height, width, in)."""
    x, groups = as_tensor(x, like=w), check_int(groups, "groups")
    w, bias = as_tensor(w, like=x), None if bias is None else as_tensor(bias, like=x)
    check_filters(x.shape, w.shape, groups)
    check_bias(bias, w.shape[3])
    window = window_over(x.shape, (w.shape[0], w.shape[1]), stride, padding, dilation)
    return apply(Conv2d(window, groups), x, w, bias)
