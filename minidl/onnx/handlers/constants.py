"""Ops whose results are known without the input's values, and changes of type."""

import math
from typing import Any

import numpy as np

from minidl.onnx import limits
from minidl.onnx.program import UnsupportedError
from minidl.onnx.step import Step, handles
from minidl.onnx.values import Value, integers

# By ONNX's numbers for them. Floats of every width are computed as float32.
TYPES = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
TYPES |= dict.fromkeys((1, 10, 11, 16), "float32")


@handles("Constant")
def constant(
    _: Step,
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    given = value, value_float, value_floats, value_int, value_ints
    (array,) = (np.asarray(numbers) for numbers in given if numbers is not None)
    return Value.of(array.astype(np.float32) if array.dtype == np.float64 else array)


@handles("ConstantOfShape")
def constant_of_shape(_: Step, shape: Value, *, value: Any = None) -> Value:
    limits.check_size(integers(shape))
    fill = np.float32(0) if value is None else value.reshape(())
    return Value.of(np.broadcast_to(fill, integers(shape)))


@handles("Range")
def arange(_: Step, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, end, step = (x.array.item() for x in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    limits.check_size([count], limits.FOLDED)
    return Value.of((first + np.arange(count) * step).astype(start.array.dtype))


@handles("ScatterND")
def scatter(_: Step, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    """An assignment to a slice, as in making an attention mask."""
    if reduction != "none" or not (x.is_constant and updates.is_constant):
        raise UnsupportedError("a reduction, or values that depend on the input")
    result = x.array.copy()
    result[*np.moveaxis(indices.array, -1, 0)] = updates.array
    return Value.of(result)


@handles("Shape")
def shape(_: Step, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return Value.of(np.array(x.shape[start:end], np.int64))


@handles("Size")
def size(_: Step, x: Value) -> Value:
    return Value.of(np.int64(x.size))


@handles("Cast", "CastLike")
def cast(
    _: Step, x: Value, like: Any = None, *, to: int = 0, saturate: int = 1, round_mode: str = ""
) -> Value:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    if not like and to not in TYPES:
        raise UnsupportedError(f"ONNX's type {to}")
    dtype = like.data.dtype if like else np.dtype(TYPES[to])
    if x.data.dtype == dtype:
        return x
    if x.is_constant:
        return x.holding(x.data.astype(dtype))
    if dtype.kind == "b":
        return x.holding(x.data != 0)
    return x.holding(x.data.to(dtype=dtype.name))
