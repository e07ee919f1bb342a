"""Pooling, and max-pool together with the activation after it."""

from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import C_TYPES, Gpu, Kernel, pack_width
from minidl_kernels.cuda.runtime.structs import geometry
from minidl_kernels.interface import IDENTITY, Activation, Array, Shape
from minidl_kernels.window import Window


def max_pool(gpu: Gpu, x: Array, window: Window, activation: Activation) -> tuple[Array, Array]:
    shape = window.output_shape(x.shape, x.shape[3])
    y, winners = gpu.empty(shape, x.dtype), gpu.empty(shape, window.winner_dtype)
    kernel = _kernel("max_pool", shape[3], window.winner_dtype, activation)
    gpu.launch_elementwise(kernel, x.dtype, y.size, y, winners, x, geometry(x.shape, window))
    return y, winners


def max_pool_grad(
    gpu: Gpu,
    grad: Array,
    y: Array,
    winners: Array,
    x_shape: Shape,
    window: Window,
    activation: Activation,
) -> Array:
    kernel = _kernel("max_pool_grad", x_shape[3], window.winner_dtype, activation)
    return _compute(gpu, kernel, x_shape, grad, y, winners, geometry(x_shape, window))


def avg_pool(gpu: Gpu, x: Array, window: Window) -> Array:
    shape = window.output_shape(x.shape, x.shape[3])
    return _compute(gpu, _kernel("avg_pool", shape[3]), shape, x, geometry(x.shape, window))


def avg_pool_grad(gpu: Gpu, grad: Array, x_shape: Shape, window: Window) -> Array:
    kernel = _kernel("avg_pool_grad", x_shape[3])
    return _compute(gpu, kernel, x_shape, grad, geometry(x_shape, window))


def _compute(gpu: Gpu, kernel: Kernel, shape: Shape, first: Array, *rest: Any) -> Array:
    out = gpu.empty(shape, first.dtype)
    gpu.launch_elementwise(kernel, out.dtype, out.size, out, first, *rest)
    return out


@lru_cache(maxsize=1024)
def _kernel(
    name: str, channels: int, winner: str = "uint8", activation: Activation = IDENTITY
) -> Kernel:
    definitions = (
        f"typedef {C_TYPES[np.dtype(winner).char]} Winner;\n"
        + codegen.function("activate", activation.forward, 1)
        + codegen.function("activation_grad", activation.backward, 2)
    )
    return Kernel("pooling", name, pack_width(channels), definitions)
