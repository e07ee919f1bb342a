"""Batch normalisation: give each channel mean 0 and variance 1, then a learnt scale and shift."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.core.graph import Gradients, Op
from minidl.core.tensor import Tensor, apply, as_tensor
from minidl.errors import ShapeError
from minidl_kernels import Array, Formula, Shape


def normalized(x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    return (x - mean) * scale + bias


def summands(grad: Any, x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    """Summed over each channel, they give the gradients of the bias and of the scale."""
    return grad, grad * (x - mean)


def input_grad(grad: Any, x: Any, mean: Any, scale: Any, bias: Any, offset: Any, slope: Any) -> Any:
    """x also moved the batch's mean and variance: `offset` and `slope` are their effects."""
    return (grad - offset - (x - mean) * slope) * scale


class BatchNorm(Op):
    has_weights = True
    momentum: float  # with which `batch_norm` has moved the running statistics

    def __init__(self, mean: Array, variance: Array, eps: float, batch_axes: Shape) -> None:
        """`batch_axes` are those that the statistics were taken over; none for running ones."""
        self.mean, self.variance, self.eps, self.reads_along = mean, variance, eps, batch_axes

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        self.operands = x, *self.coefficients(weight), bias
        return self.backend.map(normalized, *self.operands)

    def coefficients(self, weight: Array) -> tuple[Array, Array]:
        """Each channel's mean and scale."""
        mean, variance = (a.astype(weight.dtype, copy=False) for a in (self.mean, self.variance))
        self.deviation, scale = self.backend.map_all(_scaling, variance, self.eps, weight)
        return mean, scale

    def backward(self, grad: Array) -> Gradients:
        sums = self.backend.channel_sums(summands, grad, *self.operands)
        return self.gradients(sums, input_grad, grad, *self.operands)

    def gradients(self, sums: Sequence[Array], formula: Formula, *operands: Any) -> Gradients:
        """From the sums of the `summands`, with a formula for the gradient of x."""
        x = self.operands[0]
        influence = x.shape[-1] / x.size if self.reads_along else 0.0  # of one value on a mean
        weight_grad, *effects = self.backend.map_all(_corrections, *sums, self.deviation, influence)
        dx = self.backend.map(formula, *operands, *effects) if self.needs_grad[0] else None
        return dx, weight_grad, sums[0]


def _scaling(variance: Any, eps: Any, weight: Any) -> Any:
    deviation = np.sqrt(variance + eps)
    return deviation, weight / deviation


def _corrections(bias_grad: Any, scale_grad: Any, deviation: Any, influence: Any) -> Any:
    weight_grad = scale_grad / deviation
    return weight_grad, bias_grad * influence, weight_grad / deviation * influence


def _moving_averages(
    old_mean: Any, old_var: Any, mean: Any, var: Any, unbias: Any, momentum: Any
) -> Any:
    return old_mean + momentum * (mean - old_mean), old_var + momentum * (var * unbias - old_var)


def check_settings(momentum: float, eps: float) -> None:
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be in 0..1, not {momentum}")
    check_eps(eps)


def check_eps(eps: float) -> float:
    if not eps > 0:
        raise ValueError(f"eps must be above 0, not {eps}")
    return float(eps)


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
    x = as_tensor(x, like=weight)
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
    if training:
        mean, variance = _batch_statistics(x, running, float(momentum))
    else:
        mean, variance = running[0].array, running[1].array
    batch_axes = tuple(range(x.ndim - 1)) if training else ()
    op = BatchNorm(mean, variance, float(eps), batch_axes)
    op.buffers, op.momentum = running, float(momentum)
    return apply(op, x, weight, bias)


def _batch_statistics(x: Tensor, running: list[Tensor], momentum: float) -> tuple[Array, Array]:
    count = x.size // x.shape[-1]
    if count < 2:
        raise ShapeError(f"batch statistics need several values per channel, got shape {x.shape}")
    mean, variance = x.backend.moments(x.array)
    if running:
        averages = [average.writable_array() for average in running]
        latest = mean, variance, count / (count - 1), momentum
        x.backend.map_all(_moving_averages, *averages, *latest, into=averages)
        for average, array in zip(running, averages):
            average.replace(array)
    return mean, variance
