"""Matrix products, norms and dropout, as minidl's layers wherever the weights are constants."""

import math
from typing import Any

import numpy as np

from minidl import nn
from minidl.onnx.handlers.elementwise import combine
from minidl.onnx.handlers.windows import channels_last
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value, from_data


def _along(layer: nn.Module, x: Value, axis: int) -> Value:
    """Run a layer that works along the last axis of its input."""
    order = (*(other for other in x.order if other != axis), axis)
    return from_data(layer(x.laid_out(order)), order, x.ndim)


@handles("Dense")  # which is not ONNX's: see patterns.py
def dense(step: Step, x: Value, w: Value, bias: Value | None = None) -> Value:
    layer = nn.Dense(w.shape[1], use_bias=bias is not None)
    tensors = {"weight": w.array, "bias": bias.array.ravel() if bias else None}
    return _along(step.layer(layer, w.source, **tensors), x, x.ndim - 1)


@handles("FlattenNHWC")  # which is not ONNX's: see patterns.py
def flatten_nhwc(step: Step, x: Value) -> Value:
    return from_data(step.layer(nn.Flatten())(x.laid_out((2, 3, 1))), [1], 2)


@handles("MatMul")
def matmul(step: Step, a: Value, b: Value) -> Value:
    if b.source and b.ndim == 2 and not a.is_constant:
        return dense(step, a, b)
    # A vector is a row on the left, and a column on the right.
    left, right = a, b.reshape([*b.shape, 1]) if b.ndim == 1 else b
    ndim = max(left.ndim, right.ndim, 2)
    left, right = left.with_ndim(ndim), right.with_ndim(ndim)
    order = [i for i in range(ndim - 2) if left.shape[i] != 1 or right.shape[i] != 1]
    order += [ndim - 2, ndim - 1]
    if a.is_constant and b.is_constant:
        product = left.laid_out(order) @ right.laid_out(order)
    else:
        product = step.operand(left, order, -1) @ step.operand(right, order, -2)
    y = from_data(product, order, ndim)
    *stack, rows, columns = y.shape
    return y.reshape([*stack, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)])


@handles("Gemm")
def gemm(
    step: Step,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = _transposed(a) if transA else a, _transposed(b) if transB else b
    is_bias = c is None or (c.is_constant and c.shape in [b.shape[1:], (1, b.shape[1])])
    if b.is_constant and b.ndim == 2 and not a.is_constant and is_bias and alpha == beta == 1:
        return dense(step, a, b, c)
    y = matmul(step, a, b)
    y = y if alpha == 1 else y.holding(y.data * alpha)
    return combine(step, lambda y, c: y + c * beta, y, c) if c else y


def _transposed(x: Value) -> Value:
    return x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@handles("BatchNormalization")
def batch_norm(
    step: Step,
    x: Value,
    *state: Value,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise UnsupportedError("training_mode: export the model in evaluation mode")
    names = "weight", "bias", "running_mean", "running_var"
    tensors = {name: given.array for name, given in zip(names, state, strict=True)}
    layer = nn.BatchNorm(momentum=round(1 - momentum, 6), eps=epsilon)
    return _along(step.layer(layer, state[0].source, **tensors), x, 1)


@handles("GroupNormalization", "InstanceNormalization")
def group_norm(
    step: Step,
    x: Value,
    weight: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int = 0,
    stash_type: int = 1,
) -> Value:
    groups = num_groups or x.shape[1]
    each = x.shape[1] // groups if weight.size == groups else 1  # opset 18 has one for each group
    tensors = {"weight": weight.array.repeat(each), "bias": bias.array.repeat(each)}
    layer = step.layer(nn.GroupNorm(groups, eps=epsilon), weight.source, **tensors)
    return channels_last(layer, x)


@handles("AxisNormalization")  # which is not ONNX's: see patterns.py
def axis_norm(
    step: Step, x: Value, weight: Value, bias: Value, *, axis: int, epsilon: float
) -> Value:
    tensors = {"weight": weight.array, "bias": bias.array}
    return _along(step.layer(nn.LayerNorm(eps=epsilon), weight.source, **tensors), x, axis)


@handles("LayerNormalization")
def layer_norm(
    step: Step,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axis = x.axis(axis)
    rows = x.reshape([*x.shape[:axis], math.prod(x.shape[axis:])])
    scale, shift = (
        Value.of(np.broadcast_to(a, (1,) * axis + x.shape[axis:]).ravel(), weight.source)
        for a in (weight.array, bias.array if bias else np.float32(0))
    )
    results = [axis_norm(step, rows, scale, shift, axis=axis, epsilon=epsilon).reshape(x.shape)]
    if any(step.node.outputs[1:]):  # its mean, and one over its deviation
        data, shape = rows.laid_out(range(axis + 1)), x.shape[:axis] + (1,) * (x.ndim - axis)
        statistics = data.mean(-1), 1 / np.sqrt(data.var(-1) + epsilon)
        results += [Value(each, shape, tuple(range(axis))) for each in statistics]
    return results


@handles("Dropout")
def dropout(
    step: Step, x: Value, rate: Any = None, training: Any = None, *, seed: int = 0
) -> Value:
    """It follows the model's mode, so that it works again in fine-tuning."""
    share = round(rate.array.item(), 6) if rate else 0.5
    if share and training and training.array.item():
        raise UnsupportedError("training_mode: export the model in evaluation mode")
    return x.holding(step.layer(nn.Dropout(share))(x.data))
