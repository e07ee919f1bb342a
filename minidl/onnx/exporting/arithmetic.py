"""ONNX nodes for arithmetic, activations and reductions. These work in any layout."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from minidl.onnx.exporting.builder import (
    BOOL,
    FLOAT,
    INT,
    Builder,
    Order,
    Value,
    fixed,
    plain,
    without,
)

Converter = Callable[..., Any]  # (the builder, a step's operands, its options) -> its results


def common_order(operands: Sequence[Value]) -> Order:
    """That of the largest computed operand, so that the smaller ones are rearranged."""
    ndim = max(x.ndim for x in operands)
    full = [x for x in operands if x.array is None and x.ndim == ndim]
    if not full:
        return plain(ndim)
    return max(full, key=lambda x: (math.prod(n or 2 for n in x.shape), x.order)).order


def broadcast(b: Builder, operands: Sequence[Value], *dtypes: Any) -> tuple[list[str], Order]:
    order, names = common_order(operands), []
    for x, dtype in zip(operands, dtypes or [FLOAT] * len(operands)):
        x = _without_repeats(x, operands)
        broadcasts_as_it_is = not x.ndim or (order, x.order) == (plain(len(order)), plain(x.ndim))
        names.append(b.get(x, None if broadcasts_as_it_is else order, dtype))
    return names, order


def _without_repeats(x: Value, operands: Sequence[Value]) -> Value:
    """A constant need not repeat along an axis whose length a computed operand supplies."""
    if x.array is None or x.name:  # a weight keeps its shape, whatever its values are
        return x
    array, computed = x.array, [y.shape for y in operands if y.array is None]
    for axis in range(-x.ndim, 0):
        if any(len(shape) >= -axis and shape[axis] == x.shape[axis] > 1 for shape in computed):
            first = array.take([0], axis)
            array = first if (array == first).all() else array
    return fixed(array)


def elementwise(op: str, b: Builder, *operands: Value, **attributes: Any) -> Value:
    names, order = broadcast(b, operands)
    return b.result(b.node(op, *names, **attributes), order)


def _compare(op: str, b: Builder, x: Value, y: Value) -> Value:
    dtype = FLOAT if FLOAT in (x.dtype, y.dtype) else INT
    names, order = broadcast(b, [x, y], dtype, dtype)
    return b.result(b.node(op, *names), order)


def _not_equal(b: Builder, x: Value, y: Value) -> Value:
    equal = _compare("Equal", b, x, y)
    return replace(equal, name=b.node("Not", equal.name))


def _logical(op: str, b: Builder, *operands: Value) -> Value:
    if b.expected[0].dtype != BOOL:
        raise ValueError("it uses &, | or ~ on integers, and the file has them only for booleans")
    names, order = broadcast(b, operands, BOOL, BOOL)
    return b.result(b.node(op, *names), order)


def _where(b: Builder, *operands: Value) -> Value:
    names, order = broadcast(b, operands, BOOL, FLOAT, FLOAT)
    return b.result(b.node("Where", *names), order)


def _clip(b: Builder, x: Value, low: Value, high: Value) -> Value:
    names, order = broadcast(b, [x, low, high])
    if low.ndim or high.ndim:  # Clip takes only numbers
        return b.result(b.node("Min", b.node("Max", *names[:2]), names[2]), order)
    return b.result(b.node("Clip", *names), order)


def _silu(b: Builder, x: Value) -> Value:
    return b.result(b.node("Mul", b.get(x), b.node("Sigmoid", b.get(x))), x.order)


def _gelu(b: Builder, x: Value) -> Value:
    """As PyTorch spells it, which is what runtimes look for to fuse."""
    root, one, half = (b.constant(number, FLOAT) for number in (math.sqrt(2), 1, 0.5))
    twice_the_chance = b.node("Add", b.node("Erf", b.node("Div", b.get(x), root)), one)
    return b.result(b.node("Mul", b.node("Mul", b.get(x), twice_the_chance), half), x.order)


def _softmax(op: str, b: Builder, x: Value, axis: int) -> Value:
    return elementwise(op, b, x, axis=x.axis(axis))


def _dropout(b: Builder, x: Value, rate: float) -> Value:
    """Only a model that keeps dropout on in evaluation has this step."""
    settings = b.constant(rate, FLOAT), b.constant(True, BOOL)
    return b.result(b.node("Dropout", b.get(x), *settings), x.order)


def _reduce(op: str, b: Builder, x: Value, axis: Sequence[int], keepdims: bool) -> Value:
    name, axes = b.get(x), sorted(map(x.axis, axis))
    if axes and op == "ReduceSum":
        name = b.node(op, name, b.constant(axes), keepdims=int(keepdims))
    elif axes:
        name = b.node(op, name, axes=axes, keepdims=int(keepdims))
    return b.result(name, x.order if keepdims else without(x.order, axis))


def _var(b: Builder, x: Value, axis: Sequence[int], keepdims: bool, ddof: float) -> Value:
    centred = b.node("Sub", b.get(x), _reduce("ReduceMean", b, x, axis, True).name)
    squares = replace(x, name=b.node("Mul", centred, centred), dtype=FLOAT)
    if not ddof:
        return _reduce("ReduceMean", b, squares, axis, keepdims)
    total = _reduce("ReduceSum", b, squares, axis, keepdims)
    return replace(total, name=b.node("Div", total.name, _freedom(b, x, axis, ddof)))


def _freedom(b: Builder, x: Value, axis: Sequence[int], ddof: float) -> str:
    lengths = [x.shape[i] for i in axis]
    if None not in lengths:
        return b.constant(max(math.prod(lengths) - ddof, 0), FLOAT)
    measured = b.node("Gather", b.node("Shape", x.name), b.constant([*map(x.axis, axis)]))
    count = b.node("Cast", b.node("ReduceProd", measured, keepdims=0), to=FLOAT)
    return b.node("Relu", b.node("Sub", count, b.constant(ddof, FLOAT)))


def _std(b: Builder, x: Value, **options: Any) -> Value:
    return elementwise("Sqrt", b, _var(b, x, **options))


def _argmax(b: Builder, x: Value, axis: int | None) -> Value:
    if axis is None:
        line = b.reshape(b.get(x, plain(x.ndim)), (None,))
        return b.result(b.node("ArgMax", line, axis=0, keepdims=0), ())
    name = b.node("ArgMax", b.get(x), axis=x.axis(axis), keepdims=0)
    return b.result(name, without(x.order, [axis % x.ndim]))


def _to(b: Builder, x: Value, dtype: str) -> Value:
    wanted = b.expected[0].dtype
    return x if x.dtype == wanted else b.result(b.get(x, dtype=wanted), x.order)


def _each(converter: Converter, **ops: str) -> dict[str, Converter]:
    return {function: partial(converter, op) for function, op in ops.items()}


CONVERTERS: dict[str, Converter] = {
    **_each(elementwise, add="Add", subtract="Sub", multiply="Mul", divide="Div", power="Pow"),
    **_each(elementwise, sqrt="Sqrt", exp="Exp", log="Log", abs="Abs", erf="Erf"),
    **_each(elementwise, maximum="Max", minimum="Min"),
    **_each(elementwise, relu="Relu", tanh="Tanh", sigmoid="Sigmoid", hard_swish="HardSwish"),
    **_each(_compare, less="Less", less_equal="LessOrEqual", equal="Equal"),
    **_each(_compare, greater="Greater", greater_equal="GreaterOrEqual"),
    **_each(_logical, bitwise_and="And", bitwise_or="Or", invert="Not"),
    **_each(_softmax, softmax="Softmax", log_softmax="LogSoftmax"),
    **_each(_reduce, sum="ReduceSum", mean="ReduceMean", max="ReduceMax", min="ReduceMin"),
    "square": lambda b, x: elementwise("Mul", b, x, x),
    "relu6": lambda b, x: _clip(b, x, fixed(0.0), fixed(6.0)),
    "leaky_relu": lambda b, x, slope: elementwise("LeakyRelu", b, x, alpha=float(slope)),
    "hard_sigmoid": partial(elementwise, "HardSigmoid", alpha=1 / 6, beta=0.5),
    "silu": _silu,
    "gelu": _gelu,
    "not_equal": _not_equal,
    "where": _where,
    "clip": _clip,
    "dropout": _dropout,
    "var": _var,
    "std": _std,
    "argmax": _argmax,
    "to": _to,
    "detach": lambda b, x: x,
}
