"""Layer and group normalisation. Unlike batch norm, they take each example by itself."""

import math
from functools import partial
from typing import Any

import numpy as np

from minidl.checks import check_int
from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl.ops.batch_norm import check_eps
from minidl_kernels import Array


class LayerNorm(Op):
    """Its sums are in minidl_kernels/reference/normalization.py."""

    has_weights, reads_along = True, ()  # as far as pixels go, each reads only itself

    def __init__(self, eps: float) -> None:
        self.eps = eps

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        self.rows, self.weight = self.backend.reshape(x, (-1, len(weight))), weight
        y, self.statistics = self.backend.layer_norm(self.rows, weight, bias, self.eps)
        return y.reshape(x.shape)

    def backward(self, grad: Array) -> Gradients:
        saved = self.rows, self.statistics, self.weight
        rows = self.backend.reshape(grad, self.rows.shape)
        dx, *others = self.backend.layer_norm_grads(rows, *saved)
        return dx.reshape(grad.shape), *others


class GroupNorm(Op):
    """Sums are taken over each channel of each image, and those few are then pooled in groups."""

    has_weights = True

    def __init__(self, groups: int, eps: float, ndim: int) -> None:
        self.groups, self.eps, self.reads_along = groups, eps, tuple(range(1, ndim - 1))

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        backend, shape = self.backend, x.shape
        x = backend.reshape(x, (len(x), math.prod(shape[1:-1]), shape[-1]))
        self.x, self.weight = x, weight
        self.group_mean = partial(_group_mean, self.groups, x.shape[1])
        self.mean = mean = backend.compute(self.group_mean, *backend.image_sums(lambda x: [x], x))
        squares = backend.image_sums(lambda x, mean: [(x - mean) * (x - mean)], x, mean)
        variance = backend.compute(self.group_mean, *squares)
        self.scale = backend.map(
            lambda variance, eps: 1 / np.sqrt(variance + eps), variance, self.eps
        )
        operands = x, mean, backend.map(np.multiply, self.scale, weight), bias
        return backend.map(lambda x, mean, a, b: (x - mean) * a + b, *operands).reshape(shape)

    def backward(self, grad: Array) -> Gradients:
        backend, x, mean, shape = self.backend, self.x, self.mean, grad.shape
        grad = backend.reshape(grad, x.shape)
        sums = backend.image_sums(lambda g, x, mean: (g, g * (x - mean)), grad, x, mean)
        small = self.group_mean, *sums, self.scale, self.weight
        factor, offset, slope, *others = backend.compute(_from_sums, *small)
        operands = grad, factor, offset, x, mean, slope
        dx = backend.map(
            lambda g, a, offset, x, mean, slope: g * a - offset - (x - mean) * slope, *operands
        )
        return dx.reshape(shape), *others


def _group_mean(groups: int, pixels: int, sums: Array) -> Array:
    """From each channel's sum, the mean of that channel's group."""
    size = sums.shape[-1] // groups
    means = sums.reshape(len(sums), groups, size).sum(2, keepdims=True) / (pixels * size)
    return means.repeat(size, 2).reshape(sums.shape)  # type: ignore[no-any-return]


def _from_sums(group_mean: Any, bias_grads: Array, sums: Array, scale: Array, weight: Array) -> Any:
    """x also moved its group's mean and variance: `offset` and `slope` are their effects."""
    weight_grads = sums * scale
    offset = group_mean(bias_grads * weight) * scale
    slope = group_mean(weight_grads * weight) * scale * scale
    return scale * weight, offset, slope, weight_grads.sum((0, 1)), bias_grads.sum((0, 1))


def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float = 1e-5) -> Tensor:
    """Normalise over the last axis: for images, over each pixel's channels."""
    return apply(LayerNorm(check_eps(eps)), *_checked(x, weight, bias))


def group_norm(x: Any, weight: Any, bias: Any, *, groups: int, eps: float = 1e-5) -> Tensor:
    """Normalise each example over its pixels, and over each of `groups` runs of channels."""
    (x, weight, bias), groups = _checked(x, weight, bias), check_int(groups, "groups")
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise ShapeError(f"expected input (batch, ..., channels), got {x.shape}")
    if x.shape[-1] % groups:
        raise ShapeError(f"{x.shape[-1]} channels do not divide into {groups} groups")
    return apply(GroupNorm(groups, check_eps(eps), x.ndim), x, weight, bias)


def _checked(x: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor]:
    if weight is None or bias is None:
        raise TypeError("a norm needs a weight and a bias: pass ones and zeros to change nothing")
    x = as_tensor(x, like=weight)
    weight, bias = as_tensor(weight, like=x), as_tensor(bias, like=x)
    if x.shape[-1:] in ((), (0,)) or not weight.shape == bias.shape == x.shape[-1:]:
        raise ShapeError(
            f"input of shape {x.shape} needs a weight and a bias for each place along its last "
            f"axis, got shapes {weight.shape} and {bias.shape}"
        )
    return x, weight, bias
