"""What a step of a Graph may call, and for each op, the call that repeats it.

These are the public functions, which check their arguments, so a graph from a file can do nothing
that a program could not. Their names and options are part of the file format.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core import arithmetic, constant, movement, reductions, selection
from minidl.core.graph import Op
from minidl.core.tensor import Tensor
from minidl.nn.activations import ACTIVATIONS
from minidl.ops import (
    batch_norm,
    convolution,
    dense,
    dropout,
    im2col,
    layer_norm,
    pooling,
    shaping,
    softmax,
)
from minidl.ops.activations import Activate
from minidl.ops.conv_transpose import ConvTranspose2d, conv_transpose2d
from minidl.ops.modern_activations import erf
from minidl.ops.resampling import PadWithPixels, Upsample2d, upsample2d
from minidl.ops.selection import maximum, minimum, where
from minidl.ops.windows import SameWindow
from minidl_kernels import Window

Options = dict[str, Any]

FUNCTIONS: dict[str, Callable[..., Any]] = {name: f for name, f in ACTIVATIONS.items() if name}
FUNCTIONS |= {
    "erf": erf,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "invert": operator.invert,
}
_CALLS: dict[type[Op], tuple[str, Callable[[Any], Options]]] = {}


def call_for(op: Op, shape: tuple[int, ...]) -> tuple[str, Options] | None:
    """The function and the options that repeat an op whose result had this shape, if any do."""
    if type(op) is constant.Logical:
        return op.function.__name__, {}
    if (
        type(op) is Activate
        and op.name in FUNCTIONS
        and op.activation.__module__.startswith("minidl.")
    ):
        return op.name, dict(op.activation.settings)
    if type(op) is movement.Reshape:
        return "reshape", {"shape": shape}  # without any -1, which is kept for the batch
    name, options_of = _CALLS.get(type(op), ("", None))
    return options_of and (name, options_of(op))


def _row(op: type[Op], name: str, function: Any, options: Any = lambda op: {}) -> None:
    """`options` reads them from an op; or it is the names of the op's attributes that they are."""
    FUNCTIONS[name] = function
    by_name = lambda op: {key: getattr(op, key) for key in options.split()}  # noqa: E731
    _CALLS[op] = name, by_name if isinstance(options, str) else options


def _steps(window: Window) -> Options:
    padding = "same" if isinstance(window, SameWindow) else tuple(zip(window.before, window.after))
    return {"stride": window.stride, "padding": padding}


def _pool(op: Any) -> Options:
    return {"size": op.window.size, **_steps(op.window)}


def _convolution(op: Any) -> Options:
    window = op.window or op.back_window
    return {**_steps(window), "dilation": window.dilation, "groups": op.groups}


def _reduction(op: Any) -> Options:
    return {"axis": op.axes, "keepdims": not op.dropped}


def _encode(part: Any) -> Any:
    """One part of an index, in terms that JSON has."""
    if isinstance(part, slice):
        return "slice", *(
            n if n is None else operator.index(n) for n in (part.start, part.stop, part.step)
        )
    if isinstance(part, np.ndarray | bool | np.bool_):
        return "mask" if np.result_type(part).kind == "b" else "positions", np.asarray(
            part
        ).tolist()
    return "..." if part is ... else part if part is None else operator.index(part)


def decode(part: Any) -> Any:
    match part:
        case ["slice", start, stop, step]:
            return slice(start, stop, step)
        case ["mask" | "positions" as kind, values]:
            return np.array(values, bool if kind == "mask" else np.intp)
    return ... if part == "..." else part


_row(arithmetic.Add, "add", operator.add)
_row(arithmetic.Subtract, "subtract", operator.sub)
_row(arithmetic.Multiply, "multiply", operator.mul)
_row(arithmetic.Divide, "divide", operator.truediv)
_row(arithmetic.Power, "power", operator.pow)
_row(arithmetic.MatMul, "matmul", operator.matmul)
_row(arithmetic.Square, "square", lambda x: x**2)
_row(arithmetic.Sqrt, "sqrt", Tensor.sqrt)
_row(arithmetic.Exp, "exp", Tensor.exp)
_row(arithmetic.Log, "log", Tensor.log)
_row(arithmetic.Abs, "abs", Tensor.abs)
_row(selection.Where, "where", where)
_row(selection.Maximum, "maximum", maximum)
_row(selection.Minimum, "minimum", minimum)
_row(selection.Clip, "clip", Tensor.clip)
_row(reductions.Sum, "sum", Tensor.sum, _reduction)
_row(reductions.Mean, "mean", Tensor.mean, _reduction)
_row(reductions.Max, "max", Tensor.max, _reduction)
_row(reductions.Min, "min", Tensor.min, _reduction)
_row(reductions.Var, "var", Tensor.var, lambda op: _reduction(op) | {"ddof": op.ddof})
_row(reductions.Std, "std", Tensor.std, lambda op: _reduction(op) | {"ddof": op.ddof})
_row(constant.Detach, "detach", Tensor.detach)
_row(constant.ArgMax, "argmax", Tensor.argmax, "axis")
_row(movement.Reshape, "reshape", lambda x, shape: x.reshape(shape))
_row(movement.Transpose, "transpose", lambda x, axes: x.transpose(axes), "axes")
_row(
    movement.Index,
    "index",
    lambda x, index: x[*map(decode, index)],
    lambda op: {"index": [*map(_encode, op.index)]},
)
_row(movement.Move, "to", lambda x, dtype: x.to(dtype=dtype), lambda op: {"dtype": op.dtype.name})
_row(
    shaping.Concatenate,
    "concatenate",
    lambda *parts, axis: shaping.concatenate(parts, axis),
    "axis",
)
_row(shaping.Split, "split", shaping.split, "indices_or_sections axis")
_row(shaping.Pad, "pad", shaping.pad, "widths value")
_row(PadWithPixels, "pad", shaping.pad, "widths mode")
_row(Upsample2d, "upsample2d", upsample2d, "scale size mode")
_row(convolution.Conv2d, "conv2d", convolution.conv2d, _convolution)
_row(
    ConvTranspose2d,
    "conv_transpose2d",
    conv_transpose2d,
    lambda op: _convolution(op) | {"output_padding": op.output_padding},
)
_row(
    im2col.Im2col,
    "im2col",
    im2col.im2col,
    lambda op: {"size": op.patch.size, "dilation": op.patch.dilation, **_steps(op.patch)},
)
_row(pooling.MaxPool2d, "max_pool2d", pooling.max_pool2d, _pool)
_row(pooling.AvgPool2d, "avg_pool2d", pooling.avg_pool2d, _pool)
_row(dense.Dense, "dense", dense.dense)
_row(dropout.Dropout, "dropout", lambda x, rate: dropout.dropout(x, rate, training=True), "rate")
_row(
    batch_norm.BatchNorm,
    "batch_norm",
    batch_norm.batch_norm,
    lambda op: {"training": bool(op.reads_along), "momentum": op.momentum, "eps": op.eps},
)
_row(layer_norm.LayerNorm, "layer_norm", layer_norm.layer_norm, "eps")
_row(layer_norm.GroupNorm, "group_norm", layer_norm.group_norm, "groups eps")
_row(softmax.Softmax, "softmax", softmax.softmax, "axis")
_row(softmax.LogSoftmax, "log_softmax", softmax.log_softmax, "axis")
