"""Implicit im2col, or implicit GEMM: convolution as a product that reads patches in place."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous, copy_into, padded, transposed
from minidl_kernels.cpu.products.epilogue import Epilogue
from minidl_kernels.cpu.products.gemm import Gemm, run_gemm, strided_axis
from minidl_kernels.cpu.products.gemm_kernel import Axis
from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Pair, Window


def _pixel_axis(shape: Shape, count: Pair, stride: Pair, first: Pair = (0, 0)) -> Axis:
    """A grid of pixels in every image of a batch."""
    batch, height, width, channels = shape
    row_stride = width * channels
    start = first[0] * row_stride + first[1] * channels
    if count == (height, width) and stride == (1, 1):
        return strided_axis(batch * height * width, channels)._replace(start=start)
    return Axis(
        batch, *count, height * row_stride, stride[0] * row_stride, stride[1] * channels, start
    )


def _patch_axis(shape: Shape, size: Pair, dilation: Pair, channels: int) -> Axis:
    return Axis(*size, channels, dilation[0] * shape[2] * shape[3], dilation[1] * shape[3], 1)


def _grouped(gemm: Gemm, groups: int, channels: int, b_group_stride: int) -> Gemm:
    return gemm._replace(groups=groups, a_group_stride=channels, b_group_stride=b_group_stride)


@lru_cache(maxsize=1024)
def _forward_gemm(
    shape: Shape, filters: int, window: Window, groups: int, pool: Window | None
) -> Gemm:
    """The im2col matrix of padded images, times the weights."""
    channels, stride, pool_taps = shape[3] // groups, window.stride, strided_axis(1, 0)
    y_shape = window._replace(before=(0, 0), after=(0, 0)).output_shape(shape, filters)
    if pool:
        pool_taps = _pixel_axis((1, *shape[1:]), pool.size, stride)
        y_shape = pool.output_shape(y_shape, filters)
        stride = stride[0] * pool.stride[0], stride[1] * pool.stride[1]
    rows = _pixel_axis(shape, (y_shape[1], y_shape[2]), stride)
    patch = _patch_axis(shape, window.size, window.dilation, channels)
    out_rows, group_filters = strided_axis(rows.length, filters), filters // groups
    gemm = Gemm(
        rows,
        patch,
        strided_axis(patch.length, filters),
        out_rows,
        group_filters,
        pool_taps=pool_taps,
    )
    return _grouped(gemm, groups, channels, group_filters)


def can_fuse_pool(window: Window, pool: Window) -> bool:
    """Whether pooling inside the product computes no output twice, and none in the padding."""
    disjoint = pool.stride[0] >= pool.size[0] and pool.stride[1] >= pool.size[1]
    return disjoint and pool.before == pool.after == (0, 0) and 1 < pool.taps <= 64


def conv_block(
    x: Array,
    w: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    relu: bool,
    pool: Window | None,
    epilogue: Epilogue | None = None,
) -> tuple[Array, Array | None]:
    """Convolve, then max-pool and apply ReLU if asked, before anything leaves the cache."""
    shape = window.output_shape(x.shape, w.shape[3])
    y = buffers.empty(pool.output_shape(shape, shape[3]) if pool else shape, x.dtype)
    winners = buffers.empty(y.shape, pool.winner_dtype) if pool else None
    x = padded(x, window.before, window.after)
    gemm = _forward_gemm(x.shape, w.shape[3], window, groups, pool)
    run_gemm(gemm, x, contiguous(w), y, bias, relu, winners, epilogue)
    return y, winners


def forward(x: Array, w: Array, bias: Array | None, window: Window, groups: int = 1) -> Array:
    return conv_block(x, w, bias, window, groups, False, None)[0]


def weight_grad(grad: Array, x: Array, window: Window, groups: int = 1) -> Array:
    """The transposed im2col matrix times the gradient: the forward product, its axes swapped."""
    dw = buffers.empty((*window.size, x.shape[3] // groups, grad.shape[3]), x.dtype)
    x = padded(x, window.before, window.after)
    p = _forward_gemm(x.shape, grad.shape[3], window, groups, None)
    swapped = p._replace(a_rows=p.a_depth, a_depth=p.a_rows, b_depth=p.out_rows, out_rows=p.b_depth)
    run_gemm(swapped, x, contiguous(grad), dw)
    return dw


class Phase(NamedTuple):
    """Along one axis: input pixels that are a stride apart, and the taps that reach them.

    Within such a phase, a strided convolution's input gradient is a convolution at stride 1.
    """

    first_pixel: int
    pixels: int
    first_tap: int
    taps: int
    tap_step: int
    first_output: int  # the output that the first tap links to the first pixel
    output_step: int  # from one tap to the next


def _phases(window: Window, length: int, axis: int) -> list[Phase]:
    stride, dilation, before = window.stride[axis], window.dilation[axis], window.before[axis]
    tap_step, phases = stride // math.gcd(stride, dilation), []
    for tap in range(min(tap_step, window.size[axis])):
        pixel = (tap * dilation - before) % stride
        pixels, taps = range(pixel, length, stride), range(tap, window.size[axis], tap_step)
        output, step = (pixel + before - tap * dilation) // stride, -tap_step * dilation // stride
        phases += [Phase(pixel, len(pixels), tap, len(taps), tap_step, output, step)] * bool(pixels)
    return phases


def _grad_padding(phases: list[Phase], outputs: int) -> Pair:
    lowest = min((p.first_output + (p.taps - 1) * p.output_step for p in phases), default=0)
    highest = max((p.first_output + p.pixels for p in phases), default=0)
    return max(-lowest, 0), max(highest - outputs, 0)


@lru_cache(maxsize=1024)
def _input_grad_gemms(
    x_shape: Shape, filters: int, window: Window, groups: int
) -> tuple[Pair, Pair, list[Gemm]]:
    """How to pad the gradient, and one product for each phase of the stride."""
    batch, height, width, _ = window.output_shape(x_shape, filters)
    phases_y, phases_x = _phases(window, x_shape[1], 0), _phases(window, x_shape[2], 1)
    (top, bottom), (left, right) = _grad_padding(phases_y, height), _grad_padding(phases_x, width)
    shape = batch, top + height + bottom, left + width + right, filters
    channels, group_filters, gemms = x_shape[3] // groups, filters // groups, []
    tap, tap_row = filters * channels, window.size[1] * filters * channels
    for y, x in itertools.product(phases_y, phases_x):
        count, size = (y.pixels, x.pixels), (y.taps, x.taps)
        first_tap = y.first_tap * tap_row + x.first_tap * tap
        gemm = Gemm(
            a_rows=_pixel_axis(shape, count, (1, 1), (top + y.first_output, left + x.first_output)),
            a_depth=_patch_axis(shape, size, (y.output_step, x.output_step), group_filters),
            b_depth=Axis(
                *size, group_filters, y.tap_step * tap_row, x.tap_step * tap, channels, first_tap
            ),
            out_rows=_pixel_axis(x_shape, count, window.stride, (y.first_pixel, x.first_pixel)),
            columns=channels,
        )
        gemms.append(_grouped(gemm, groups, group_filters, group_filters * channels))
    return (top, left), (bottom, right), gemms


def input_grad(grad: Array, w: Array, x_shape: Shape, window: Window, groups: int = 1) -> Array:
    """Each pixel gathers from the outputs that it fed: a convolution with the kernel reversed."""
    before, after, gemms = _input_grad_gemms(x_shape, w.shape[3], window, groups)
    dx = buffers.empty(x_shape, grad.dtype)
    if sum(gemm.out_rows.length for gemm in gemms) * x_shape[3] < dx.size:
        copy_into(dx, 0)  # the window steps over some pixels
    grad, w_transposed = padded(grad, before, after), transposed(w)
    for gemm in gemms:
        run_gemm(gemm, grad, w_transposed, dx)
    return dx
