"""Batch normalisation: give each channel mean 0 and variance 1, then a learnt scale and shift."""

from typing import Any

import numpy as np

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.tensor import Tensor, apply, as_tensor
from minidl_kernels import Array


def _normalize(x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    return (x - mean) * scale + bias


def _sums(grad: Any, x: Any, mean: Any) -> Any:
    return grad, grad * (x - mean)


def _input_grad(grad: Any, x: Any, mean: Any, scale: Any, offset: Any, slope: Any) -> Any:
    return (grad - offset - (x - mean) * slope) * scale


class BatchNorm(Op):
    def __init__(self, mean: Array, variance: Array, eps: float, from_batch: bool) -> None:
        self.mean, self.variance, self.eps, self.from_batch = mean, variance, eps, from_batch

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        self.x, self.mean = x, self.mean.astype(x.dtype, copy=False)
        self.inverse_deviation = 1 / np.sqrt(self.variance.astype(x.dtype) + self.eps)
        self.scale = weight * self.inverse_deviation
        return self.backend.map(_normalize, x, self.mean, self.scale, bias)

    def backward(self, grad: Array) -> Gradients:
        x, mean = self.x, self.mean
        bias_grad, moment = self.backend.channel_sums(_sums, grad, x, mean)
        weight_grad = moment * self.inverse_deviation
        if not self.needs[0]:
            return [None, weight_grad, bias_grad]
        # Every value also moved the batch's mean and variance, and through them every output.
        share = x.shape[-1] / x.size if self.from_batch else 0.0
        offset, slope = bias_grad * share, weight_grad * self.inverse_deviation * share
        dx = self.backend.map(_input_grad, grad, x, mean, self.scale, offset, slope)
        return [dx, weight_grad, bias_grad]


def check_settings(momentum: float, eps: float) -> None:
    if not (0 <= momentum <= 1 and eps > 0):
        raise ValueError(f"momentum must be in 0..1 and eps above 0, not {momentum} and {eps}")


def batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over every axis but the last.

    In training it uses the batch's statistics, and moves the running ones, if given, towards
    them. Otherwise it uses the running ones.
    """
    check_settings(momentum, eps)
    x = as_tensor(x, like=weight if isinstance(weight, Tensor) else None)
    x = x if x.dtype.kind == "f" else x.to(dtype="float32")
    weight, bias = as_tensor(weight, like=x), as_tensor(bias, like=x)
    running = [given for given in (running_mean, running_var) if given is not None]
    if not all(isinstance(given, Tensor) and given.device == x.device for given in running):
        raise TypeError(f"the running statistics must be tensors on {x.device}, as the input is")
    if len(running) == 1 or not (training or running):
        raise ValueError("batch_norm needs both running statistics, or in training neither")
    for per_channel in weight, bias, *running:
        if x.ndim < 2 or not x.shape[-1] or per_channel.shape != x.shape[-1:]:
            raise ShapeError(f"expected input (batch, ..., *{per_channel.shape}), got {x.shape}")
    if not training:
        return apply(BatchNorm(running[0].array, running[1].array, eps, False), x, weight, bias)
    count = x.size // x.shape[-1]
    if count < 2:
        raise ShapeError(f"batch statistics need several values per channel, got shape {x.shape}")
    mean, variance = x.backend.moments(x.array)
    y = apply(BatchNorm(mean, variance, eps, True), x, weight, bias)
    for average, latest in zip(running, (mean, variance * (count / (count - 1)))):
        moved = average.array + momentum * (latest - average.array)
        average.replace(moved.astype(average.dtype, copy=False))
    return y
