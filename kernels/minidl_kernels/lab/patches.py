"""im2col and col2im in Numba. Training never needs them, since it reads patches in place."""

import math

import numpy as np

from minidl_kernels import Array, Shape, Window, buffers, threads
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share
from minidl_kernels.lab.naive import Axis, Images, axes_of


@kernel
def _copy_patches(
    thread_id: int,
    num_threads: int,
    is_col2im: int,
    inputs: Images,
    outputs: Images,
    rows: Axis,
    columns: Axis,
    x: Pointer,
    matrix: Pointer,
) -> None:
    """Copy each patch of `x` into its row of `matrix`, or for col2im add it back."""
    channels = inputs.channels
    first, stop = share(thread_id, num_threads, inputs.batch * outputs.height)
    if is_col2im:  # patches overlap, so an image belongs to one thread
        first, stop = share(thread_id, num_threads, inputs.batch)
        first, stop = first * outputs.height, stop * outputs.height
    offset = first * outputs.width * outputs.channels
    for out_row in range(first, stop):
        n, i = divmod(out_row, outputs.height)
        for j in range(outputs.width):
            for a in range(rows.taps):
                row = i * rows.stride + a * rows.dilation - rows.padding
                for b in range(columns.taps):
                    column = j * columns.stride + b * columns.dilation - columns.padding
                    inside = 0 <= row < inputs.height and 0 <= column < inputs.width
                    pixel = ((n * inputs.height + row) * inputs.width + column) * channels
                    if not is_col2im:
                        for c in range(channels):
                            matrix[offset + c] = x[pixel + c] if inside else 0
                    elif inside:
                        for c in range(channels):
                            x[pixel + c] += matrix[offset + c]
                    offset += channels


def _run(is_col2im: int, x: Array, matrix: Array, window: Window) -> None:
    shapes = Images(*x.shape), Images(*window.output_shape(x.shape, matrix.shape[1]))
    _copy_patches(threads.count(), Static(is_col2im), *shapes, *axes_of(window), x, matrix)


def im2col(x: Array, window: Window) -> Array:
    shape = math.prod(window.output_shape(x.shape, 1)), window.taps * x.shape[3]
    matrix = buffers.empty(shape, x.dtype)
    _run(0, np.ascontiguousarray(x), matrix, window)
    return matrix


def col2im(columns: Array, x_shape: Shape, window: Window) -> Array:
    x = buffers.empty(x_shape, columns.dtype)
    x.fill(0)
    _run(1, x, np.ascontiguousarray(columns), window)
    return x
