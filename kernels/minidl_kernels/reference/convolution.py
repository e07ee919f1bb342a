"""Convolution as a matrix product.

Copy the patch under each position of the window into a row of a matrix ("im2col"). Each filter,
flattened, is a column of a second matrix. Their product holds every filter's response at every
position, and both gradients are products too:

    y = patches @ w        dw = patches.T @ dy        dpatches = dy @ w.T

`patches` is (batch * out height * out width, taps * channels), and `w` (taps * channels, filters).
"""

from collections.abc import Iterator

import numpy as np

from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window


def tap_slices(window: Window, x_shape: Shape) -> Iterator[tuple[slice, slice, slice]]:
    """For each tap (one cell of the window), the pixels of the padded image that it visits."""
    _, out_height, out_width, _ = window.output_shape(x_shape, channels=0)
    (stride_y, stride_x), (dilation_y, dilation_x) = window.stride, window.dilation
    for row, column in np.ndindex(window.size):
        top, left = row * dilation_y, column * dilation_x
        rows = slice(top, top + out_height * stride_y, stride_y)
        yield slice(None), rows, slice(left, left + out_width * stride_x, stride_x)


def padding(window: Window) -> list[tuple[int, int]]:
    """How many pixels to add before and after each axis, for `np.pad`."""
    return [(0, 0), *zip(window.before, window.after), (0, 0)]


def gather(x: Array, window: Window, fill: float = 0) -> Array:
    """Every patch: (batch, out height, out width, taps, channels)."""
    padded = np.pad(x, padding(window), constant_values=fill)
    return np.stack([padded[tap] for tap in tap_slices(window, x.shape)], axis=3)


def scatter(patches: Array, x_shape: Shape, window: Window) -> Array:
    """The transpose of `gather`: a pixel gets the sum of all its copies."""
    padded = np.pad(np.zeros(x_shape, patches.dtype), padding(window))
    for number, tap in enumerate(tap_slices(window, x_shape)):
        padded[tap] += patches[:, :, :, number]
    top, left = window.before
    return padded[:, top : top + x_shape[1], left : left + x_shape[2]]


def im2col(x: Array, window: Window) -> Array:
    return gather(x, window).reshape(-1, window.taps * x.shape[3])


def col2im(columns: Array, x_shape: Shape, window: Window) -> Array:
    patches = columns.reshape(*window.output_shape(x_shape, window.taps), x_shape[3])
    return scatter(patches, x_shape, window)


def conv2d(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    y = _split(im2col(x, window), groups, window.taps) @ _split(w, groups)
    y = _join(y).reshape(window.output_shape(x.shape, w.shape[3]))
    return y if bias is None else y + bias


def conv2d_input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int) -> Array:
    patch_grads = _split(grad, groups) @ _split(w, groups).mT
    return col2im(_join(patch_grads, window.taps), x_shape, window)


def conv2d_weight_grad(grad: Array, x: Array, window: Window, groups: int) -> Array:
    dw = _split(im2col(x, window), groups, window.taps).mT @ _split(grad, groups)
    return _join(dw).reshape(*window.size, x.shape[3] // groups, grad.shape[3])


# Groups are independent convolutions side by side, so they make a stack of matrices, which `@`
# multiplies one by one and `.mT` transposes. With one group, these two only reshape.


def _split(array: Array, groups: int, taps: int = 1) -> Array:
    """From (..., taps * groups * channels) to (groups, rows, taps * channels)."""
    channels = array.shape[-1] // taps // groups
    parts = array.reshape(-1, taps, groups, channels).transpose(2, 0, 1, 3)
    return parts.reshape(*parts.shape[:2], taps * channels)


def _join(stack: Array, taps: int = 1) -> Array:
    """The reverse of `_split`."""
    groups, rows, width = stack.shape
    parts = stack.reshape(groups, rows, taps, width // taps).transpose(1, 2, 0, 3)
    return parts.reshape(rows, groups * width)
