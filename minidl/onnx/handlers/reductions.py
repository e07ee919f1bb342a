"""Sums, means and extremes along axes, global pooling, and softmax."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import nn
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value, from_data, integers
from minidl.ops.softmax import log_softmax, softmax


def _log_sum_exp(x: Any, axis: Any) -> Any:
    largest = x.max(axis, keepdims=True)
    return np.log(np.exp(x - largest).sum(axis)) + largest.squeeze(axis)


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "ReduceSum": lambda x, axis: x.sum(axis),
    "ReduceMean": lambda x, axis: x.mean(axis),
    "ReduceMax": lambda x, axis: x.max(axis),
    "ReduceMin": lambda x, axis: x.min(axis),
    "ReduceProd": lambda x, axis: x.prod(axis),
    "ReduceL1": lambda x, axis: abs(x).sum(axis),
    "ReduceL2": lambda x, axis: np.sqrt((x**2).sum(axis)),
    "ReduceSumSquare": lambda x, axis: (x**2).sum(axis),
    "ReduceLogSum": lambda x, axis: np.log(x.sum(axis)),
    "ReduceLogSumExp": _log_sum_exp,
}
POOLS = {"ReduceMean": nn.GlobalAvgPool2D, "GlobalAveragePool": nn.GlobalAvgPool2D}
POOLS |= {"GlobalMaxPool": nn.GlobalMaxPool2D}  # type: ignore[dict-item]


@handles(*REDUCTIONS)
def reduce(
    step: Step, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    chosen = [x.axis(axis) for axis in integers(axes)]
    chosen = chosen if chosen or noop_with_empty_axes else list(range(x.ndim))
    if step.op == "ReduceProd" and not x.is_constant:
        raise UnsupportedError("this on values that depend on the input")
    if not x.size and step.op in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        raise UnsupportedError("this on no values")
    y = _reduce(step, x, chosen, REDUCTIONS[step.op])
    return y if keepdims else y.reshape([n for i, n in enumerate(y.shape) if i not in chosen])


@handles("GlobalAveragePool", "GlobalMaxPool")
def global_pool(step: Step, x: Value) -> Value:
    reduction = REDUCTIONS["ReduceMax" if step.op == "GlobalMaxPool" else "ReduceMean"]
    return _reduce(step, x, list(range(2, x.ndim)), reduction)


def _reduce(step: Step, x: Value, axes: list[int], reduction: Callable[..., Any]) -> Value:
    order = x.order_with(*axes)
    data, places = x.laid_out(order), tuple(sorted(1 + order.index(axis) for axis in axes))
    if step.op in POOLS and data.ndim == 4 and places == (1, 2) and not x.is_constant:
        data = step.layer(POOLS[step.op]())(data)
    else:
        data = reduction(data, places)
    data = data.astype(x.data.dtype) if x.is_constant else data
    return from_data(data, [axis for axis in order if axis not in axes], x.ndim)


@handles("ArgMax", "ArgMin")
def argmax(
    step: Step, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Value:
    if select_last_index:
        raise UnsupportedError("select_last_index")
    axis, x = x.axis(axis), x if step.op == "ArgMax" else x.holding(-x.data)
    order = x.order_with(axis)
    data = x.laid_out(order).argmax(1 + order.index(axis))
    y = from_data(data, [other for other in order if other != axis], x.ndim)
    return y if keepdims else y.reshape(y.shape[:axis] + y.shape[axis + 1 :])


@handles("Softmax", "LogSoftmax")
def normalised(step: Step, x: Value, *, axis: int = -1) -> Value:
    order = x.order_with(axis := x.axis(axis))
    data = x.laid_out(order)
    if step.op == "Softmax" and order[-1] == axis:
        return Value(step.layer(nn.Softmax())(data), x.shape, order)
    function = softmax if step.op == "Softmax" else log_softmax
    return Value(function(data, 1 + order.index(axis)), x.shape, order)
