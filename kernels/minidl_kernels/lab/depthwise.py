"""Depthwise convolution in plain NumPy and Numba: each channel has one filter of its own.

No sum runs over channels, so there is no matrix product to hand to BLAS, and a value is used only
once per tap. What counts is how often the arrays pass through memory.
"""

from collections.abc import Callable

import numba
import numpy as np

from minidl_kernels import Array, Pair, Window, buffers
from minidl_kernels.lab.rung import Calls
from minidl_kernels.reference.convolution import padding, tap_slices

# "contract" lets the compiler make one instruction of a multiplication and an addition.
parallel = numba.njit(parallel=True, fastmath={"contract"}, cache=True)


def numpy_taps(window: Window, x: Array, w: Array, grad: Array) -> Calls:
    """For each tap, scale a shifted view of the whole batch. No patch is copied."""
    taps = list(zip(tap_slices(window, x.shape), w.reshape(window.taps, -1)))

    def forward() -> Array:
        padded, y = np.pad(x, padding(window)), np.zeros_like(grad)
        for pixels, weights in taps:
            y += padded[pixels] * weights
        return y

    def input_grad() -> Array:
        padded, (top, left) = np.pad(np.zeros_like(x), padding(window)), window.before
        for pixels, weights in taps:
            padded[pixels] += grad * weights
        return padded[:, top : top + x.shape[1], left : left + x.shape[2]]

    def weight_grad() -> Array:
        padded = np.pad(x, padding(window))
        sums = [np.einsum("nijc,nijc->nc", padded[pixels], grad).sum(0) for pixels, _ in taps]
        return np.reshape(sums, w.shape)

    return {"forward": forward, "input-grad": input_grad, "weight-grad": weight_grad}


def numba_taps(window: Window, x: Array, w: Array, grad: Array) -> Calls:
    """The naive loops with the channels innermost, where they lie side by side and fill vectors."""

    def weight_grad() -> Array:
        per_row = buffers.empty((grad.shape[1], *w.shape), w.dtype)
        sums: Array = _weight_grad(grad, x, per_row, *geometry).sum(0)
        return sums

    geometry = window.stride, window.dilation, window.before
    return {
        "forward": lambda: _forward(x, w, buffers.empty(grad.shape, x.dtype), *geometry),
        "input-grad": lambda: _input_grad(grad, w, buffers.empty(x.shape, x.dtype), *geometry),
        "weight-grad": weight_grad,
    }


@numba.njit(cache=True)
def _columns(offset: int, stride: int, in_width: int, out_width: int) -> range:
    """The output columns j for which input column `j * stride + offset` is not padding."""
    return range(max(0, -(offset // stride)), min(out_width, -((offset - in_width) // stride)))


@parallel
def _forward(x: Array, w: Array, y: Array, stride: Pair, dilation: Pair, before: Pair) -> Array:
    """A thread finishes one output row at a time, which stays in the cache through all the taps."""
    for job in numba.prange(y.shape[0] * y.shape[1]):
        n, i = divmod(np.int64(job), y.shape[1])
        y[n, i] = 0
        for a, b in np.ndindex(w.shape[:2]):
            row, offset = i * stride[0] + a * dilation[0] - before[0], b * dilation[1] - before[1]
            if 0 <= row < x.shape[1]:
                for j in _columns(offset, stride[1], x.shape[2], y.shape[2]):
                    for c in range(x.shape[3]):
                        y[n, i, j, c] += x[n, row, j * stride[1] + offset, c] * w[a, b, 0, c]
    return y


@parallel
def _input_grad(
    dy: Array, w: Array, dx: Array, stride: Pair, dilation: Pair, before: Pair
) -> Array:
    """Each input row gathers from the output rows that read it, so no two threads add to one."""
    for job in numba.prange(dx.shape[0] * dx.shape[1]):
        n, row = divmod(np.int64(job), dx.shape[1])
        dx[n, row] = 0
        for a, b in np.ndindex(w.shape[:2]):
            i, between = divmod(row + before[0] - a * dilation[0], stride[0])
            offset = b * dilation[1] - before[1]
            if 0 <= i < dy.shape[1] and not between:
                for j in _columns(offset, stride[1], dx.shape[2], dy.shape[2]):
                    for c in range(dx.shape[3]):
                        dx[n, row, j * stride[1] + offset, c] += dy[n, i, j, c] * w[a, b, 0, c]
    return dx


@parallel
def _weight_grad(
    dy: Array, x: Array, dw: Array, stride: Pair, dilation: Pair, before: Pair
) -> Array:
    """Every pixel adds to the same few weights, so each output row has a gradient of its own."""
    for i in numba.prange(dy.shape[1]):
        dw[i] = 0
        for n, a, b in np.ndindex((len(x), dw.shape[1], dw.shape[2])):
            row = np.int64(i) * stride[0] + a * dilation[0] - before[0]
            offset = b * dilation[1] - before[1]
            if 0 <= row < x.shape[1]:
                for j in _columns(offset, stride[1], x.shape[2], dy.shape[2]):
                    for c in range(x.shape[3]):
                        dw[i, a, b, 0, c] += dy[n, i, j, c] * x[n, row, j * stride[1] + offset, c]
    return dw


def numba_3x3(window: Window, x: Array, w: Array, grad: Array) -> Calls:
    """All nine taps in one expression: the sum stays in a register, and is stored once."""
    if (window.size, window.dilation) != ((3, 3), (1, 1)) or max(window.before + window.after) > 1:
        raise NotImplementedError("3x3 only, with no dilation and a padding of at most 1")

    def forward() -> Array:
        y, zeros = (
            buffers.empty(grad.shape, x.dtype),
            np.zeros((max(x.shape[2], 3), x.shape[3]), x.dtype),
        )
        by_column = np.ascontiguousarray(w[:, :, 0].swapaxes(0, 1))
        _forward_3x3(x, by_column, y, zeros, window.stride, window.before)
        return y

    return {"forward": forward}


@parallel
def _forward_3x3(x: Array, w: Array, y: Array, zeros: Array, stride: Pair, before: Pair) -> None:
    """`w` is (column, row, channel). Off the image, a row of pixels or a column of `w` is zeros."""
    _, height, width, channels = x.shape
    for job in numba.prange(y.shape[0] * y.shape[1]):
        n, i = divmod(np.int64(job), y.shape[1])
        row = i * stride[0] - before[0] + 1
        above = x[n, row - 1] if row > 0 else zeros
        level = x[n, row]
        below = x[n, row + 1] if row + 1 < height else zeros
        for j in range(y.shape[2]):
            mid = j * stride[1] - before[1] + 1
            left, right = max(mid - 1, 0), min(mid + 1, width - 1)
            u = w[0] if mid > 0 else zeros
            v = w[1]
            t = w[2] if mid + 1 < width else zeros
            out = y[n, i, j]
            for c in range(channels):
                out[c] = (
                    above[left, c] * u[0, c] + above[mid, c] * v[0, c] + above[right, c] * t[0, c]
                    + level[left, c] * u[1, c] + level[mid, c] * v[1, c] + level[right, c] * t[1, c]
                    + below[left, c] * u[2, c] + below[mid, c] * v[2, c] + below[right, c] * t[2, c]
                )  # fmt: skip


RUNGS: dict[str, Callable[[Window, Array, Array, Array], Calls]] = {
    "numpy-taps": numpy_taps,
    "numba-taps": numba_taps,
    "numba-3x3": numba_3x3,
}
