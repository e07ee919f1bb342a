"""Launch the kernels of `depthwise.cu`."""

import math
from functools import lru_cache

from minidl_kernels.cuda.elementwise import reductions
from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, pack_width
from minidl_kernels.cuda.runtime.structs import geometry
from minidl_kernels.interface import IDENTITY, Activation, Array, Shape
from minidl_kernels.window import Window


def forward(
    gpu: Gpu, x: Array, w: Array, bias: Array | None, window: Window, activation: Activation
) -> Array:
    y = gpu.empty(window.output_shape(x.shape, x.shape[3]), x.dtype)
    kernel = _kernel("depthwise", x.shape[3], activation)
    gpu.launch_elementwise(kernel, x.dtype, y.size, y, x, w, bias, geometry(x.shape, window))
    return y


def input_grad(gpu: Gpu, grad: Array, w: Array, x_shape: Shape, window: Window) -> Array:
    dx, kernel = gpu.empty(x_shape, grad.dtype), _kernel("depthwise_input_grad", x_shape[3])
    gpu.launch_elementwise(kernel, dx.dtype, dx.size, dx, grad, w, geometry(x_shape, window))
    return dx


def weight_grad(gpu: Gpu, grad: Array, x: Array, window: Window) -> Array:
    kernel = reductions.with_reduction_memory(_kernel("depthwise_weight_grad", x.shape[3]))
    pixels, weights = math.prod(grad.shape[:3]), window.taps * x.shape[3]
    blocks, threads, blocks_y, config = reductions.reduce_config(pixels, weights, kernel.width)
    dw = gpu.empty((blocks_y, weights), x.dtype)
    gpu.launch(kernel, x.dtype, blocks, threads, dw, grad, x, geometry(x.shape, window), config)
    return reductions.sum_partials(gpu, dw).reshape(*window.size, 1, x.shape[3])


@lru_cache(maxsize=1024)
def _kernel(name: str, channels: int, activation: Activation = IDENTITY) -> Kernel:
    activate = codegen.function("activate", activation.forward, 1)
    return Kernel("depthwise", name, pack_width(channels), activate)
