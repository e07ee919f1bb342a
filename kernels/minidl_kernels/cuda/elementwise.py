"""Run a formula over broadcast operands in one launch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels.cuda import formulas
from minidl_kernels.cuda.launch import Gpu, Kernel
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import is_traceable, trace

SUMMING_THREADS = 1 << 17  # about as many as a large GPU runs at once
TERMS = 16  # a summing thread adds at least this many

Operands = Sequence[Array | float]

# For each way to pass operand number {0}: its parameters, and its value at element i.
ACCESS = {
    "number": ("Real a{0}", "a{0}"),
    "whole": ("const Real* a{0}", "a{0}[i]"),
    "repeated": ("const Real* a{0}, Index run{0}, Index size{0}", "a{0}[i / run{0} % size{0}]"),
}


def compiles(formula: Formula, operands: Operands) -> bool:
    types = {array.dtype.char for array in _arrays(operands)}
    return types in ({"f"}, {"d"}) and is_traceable(formula, len(operands))


def apply(gpu: Gpu, formula: Formula, operands: Operands, outputs: Sequence[Array] = ()) -> Array:
    """Write the results to `outputs`, by default a new array, and return the first."""
    shape, dtype = _result(operands)
    outputs = outputs or [gpu.empty(shape, dtype)]
    kinds, arguments = _bind(gpu, operands, shape)
    kernel = Kernel("map", "map", _definitions(formula, kinds))
    gpu.launch(kernel, dtype, math.prod(shape), *outputs, *arguments)
    return outputs[0]


def channel_sums(gpu: Gpu, formula: Formula, operands: Operands) -> list[Array]:
    shape, dtype = _result(operands)
    rows, channels = math.prod(shape[:-1]), shape[-1]
    slices = max(1, min(rows // TERMS, SUMMING_THREADS // max(channels, 1)))
    results = len(trace(formula, len(operands)).results)
    partial = gpu.empty((results, slices, channels), np.float64)
    kinds, arguments = _bind(gpu, operands, shape)
    kernel = Kernel("sums", "channel_sums", _definitions(formula, kinds))
    gpu.launch(kernel, dtype, slices * channels, partial, rows * channels, *arguments)
    return list(partial.sum(1).astype(dtype))


def _arrays(operands: Operands) -> list[Any]:
    return [x for x in operands if not isinstance(x, int | float | np.generic)]


def _result(operands: Operands) -> tuple[Shape, np.dtype[Any]]:
    arrays = _arrays(operands)
    shapes = {array.shape for array in arrays}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes), arrays[0].dtype


def _bind(gpu: Gpu, operands: Operands, shape: Shape) -> tuple[tuple[str, ...], list[Any]]:
    """How each operand is passed, and the arguments that pass them."""
    kinds: list[str] = []
    arguments: list[Any] = []
    for x in operands:
        if isinstance(x, int | float | np.generic):
            kinds.append("number")
            arguments.append(float(x))
        elif x.shape != shape and (run := _run_length(x.shape, shape)):
            kinds.append("repeated")
            arguments += [x, run, x.size]
        else:
            kinds.append("whole")
            arguments.append(x if x.shape == shape else gpu.cupy.broadcast_to(x, shape))
    return tuple(kinds), arguments


@lru_cache(maxsize=1024)
def _run_length(own: Shape, shape: Shape) -> int | None:
    """How many elements in a row share each value. None if it is also repeated in its middle."""
    own = (1,) * (len(shape) - len(own)) + own
    varying = [axis for axis, length in enumerate(own) if length != 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (len(own), len(own))
    return math.prod(shape[end:]) if own[first:end] == shape[first:end] else None


@lru_cache(maxsize=1024)
def _definitions(formula: Formula, kinds: tuple[str, ...]) -> str:
    results = range(len(trace(formula, len(kinds)).results))
    macros = {
        "RESULTS": [str(len(results))],
        "OPERANDS": [ACCESS[kind][0].format(i) for i, kind in enumerate(kinds)],
        "READ(i)": [ACCESS[kind][1].format(i) for i, kind in enumerate(kinds)],
        "OUTPUTS": [f"Real* out{i}" for i in results],
        "TARGETS": [f"out{i}" for i in results],
    }
    lines = [f"#define {name} {', '.join(parts)}" for name, parts in macros.items()]
    return "\n".join([formulas.function("formula", formula, len(kinds)), *lines])
