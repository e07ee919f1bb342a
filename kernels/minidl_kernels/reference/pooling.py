"""Pooling: gather each patch as convolution does, then reduce it channel by channel."""

import numpy as np

from minidl_kernels.interface import Array, Shape
from minidl_kernels.reference.convolution import gather, scatter
from minidl_kernels.window import Window


def max_pool(x: Array, window: Window) -> tuple[Array, Array]:
    """The largest value under each window, and which of the window's taps it is."""
    patches = gather(x, window, fill=-np.inf)
    largest = patches.max(axis=3, keepdims=True)
    # The winner is patches.argmax(axis=3), except that padding never wins.
    inside = gather(np.ones((1, *x.shape[1:3], 1), bool), window)
    candidates = inside & ((patches == largest) | np.isnan(patches))
    return largest[:, :, :, 0], candidates.argmax(axis=3).astype(window.winner_dtype)  # the first


def max_pool_grad(grad: Array, winners: Array, x_shape: Shape, window: Window) -> Array:
    """Only the winner affected the output, so it gets the whole gradient."""
    won = winners[:, :, :, None] == np.arange(window.taps)[:, None]  # has the patches' shape
    return scatter(np.where(won, grad[:, :, :, None], 0), x_shape, window)


def avg_pool(x: Array, window: Window) -> Array:
    means: Array = gather(x, window).mean(axis=3)
    return means


def avg_pool_grad(grad: Array, x_shape: Shape, window: Window) -> Array:
    patch_grads = np.repeat(grad[:, :, :, None] / window.taps, window.taps, axis=3)
    return scatter(patch_grads, x_shape, window)
