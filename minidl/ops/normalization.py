"""Batch normalisation: give each channel mean 0 and variance 1, then a learnt scale and shift."""

from functools import cache
from typing import Any

import numpy as np

from minidl.autograd import Gradients, Op
from minidl.errors import ShapeError
from minidl.ops import fusion
from minidl.tensor import Tensor, as_tensor
from minidl_kernels import IDENTITY, Activation, Array, Formula


@cache
def _formulas(activation: Activation) -> tuple[Formula, Formula, Formula]:
    """The three passes. Going back, they compute the output again rather than read it."""

    def output(x: Any, mean: Any, scale: Any, bias: Any) -> Any:
        return activation.forward((x - mean) * scale + bias)

    def sums(grad: Any, x: Any, mean: Any, scale: Any, bias: Any) -> Any:
        grad = activation.backward(grad, output(x, mean, scale, bias))
        return grad, grad * (x - mean)

    def input_grad(
        grad: Any, x: Any, mean: Any, scale: Any, bias: Any, offset: Any, slope: Any
    ) -> Any:
        grad = activation.backward(grad, output(x, mean, scale, bias))
        return (grad - offset - (x - mean) * slope) * scale

    return output, sums, input_grad


def _scaling(variance: Any, eps: Any, weight: Any) -> Any:
    deviation = np.sqrt(variance + eps)
    return deviation, weight / deviation


def _corrections(bias_grad: Any, moment: Any, deviation: Any, share: Any) -> Any:
    weight_grad = moment / deviation
    return weight_grad, bias_grad * share, weight_grad / deviation * share


def _moved(old_mean: Any, old_var: Any, mean: Any, var: Any, unbias: Any, momentum: Any) -> Any:
    return old_mean + momentum * (mean - old_mean), old_var + momentum * (var * unbias - old_var)


class BatchNorm(Op):
    activation = IDENTITY

    def __init__(self, mean: Array, variance: Array, eps: float, from_batch: bool) -> None:
        self.mean, self.variance, self.eps, self.from_batch = mean, variance, eps, from_batch

    def forward(self, x: Array, weight: Array, bias: Array) -> Array:
        mean, variance = (a.astype(x.dtype, copy=False) for a in (self.mean, self.variance))
        self.deviation, scale = self.backend.map_all(_scaling, variance, self.eps, weight)
        self.operands = x, mean, scale, bias
        return self.backend.map(_formulas(self.activation)[0], *self.operands)

    def backward(self, grad: Array) -> Gradients:
        _, sums, input_grad = _formulas(self.activation)
        bias_grad, moment = self.backend.channel_sums(sums, grad, *self.operands)
        # Every value also moved the batch's mean and variance, and through them every output.
        share = grad.shape[-1] / grad.size if self.from_batch else 0.0
        totals = bias_grad, moment, self.deviation, share
        weight_grad, offset, slope = self.backend.map_all(_corrections, *totals)
        if not self.needs[0]:
            return [None, weight_grad, bias_grad]
        dx = self.backend.map(input_grad, grad, *self.operands, offset, slope)
        return [dx, weight_grad, bias_grad]


class ActivatedBatchNorm(BatchNorm):
    """With the activation that follows it, in the same passes."""

    parts = ("activation",)

    def __init__(self, plain: BatchNorm, activation: Activation) -> None:
        super().__init__(plain.mean, plain.variance, plain.eps, plain.from_batch)
        self.activation = activation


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
    if training:
        op = BatchNorm(*_batch_statistics(x, running, float(momentum)), float(eps), True)
    else:
        op = BatchNorm(running[0].array, running[1].array, float(eps), False)
    return fusion.start(op, x.shape, x, weight, bias, fuse=ActivatedBatchNorm)


def _batch_statistics(x: Tensor, running: list[Tensor], momentum: float) -> tuple[Array, Array]:
    count = x.size // x.shape[-1]
    if count < 2:
        raise ShapeError(f"batch statistics need several values per channel, got shape {x.shape}")
    mean, variance = x.backend.moments(x.array)
    if running:
        averages = [average.own_storage() for average in running]
        latest = mean, variance, count / (count - 1), momentum
        x.backend.map_all(_moved, *averages, *latest, into=averages)
        for average, array in zip(running, averages):
            average.replace(array)
    return mean, variance
