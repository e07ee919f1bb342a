"""Indexing with NumPy's rules. NumPy itself works out, on the host, what an index picks.

Left to CuPy, a position out of range would wrap around, a mask would make the host wait, and the
gradient would be summed with atomics, in a different order each time.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl_kernels.cuda.runtime.launch import Gpu, Kernel
from minidl_kernels.interface import Array, Shape

INDEX_ADD = Kernel("indexing", "index_add")

Index = tuple[Any, ...]
Upload = Callable[[Array, str], Array]


def pick(gpu: Gpu, upload: Upload, x: Array, index: Index) -> Array:
    if _is_view(index):
        np.broadcast_to(False, x.shape)[index]  # for its errors
        return x[_clamped(index, x.shape)]
    rows, axes = _rows(x.shape, index)
    shape = rows.shape + x.shape[axes:]
    if 0 in shape:
        return gpu.empty(shape, x.dtype)
    matrix = x.reshape(math.prod(x.shape[:axes]), -1)
    picked: Array = matrix.take(upload(rows.reshape(-1), "int64"), 0)
    return picked.reshape(shape)


def scatter_add(gpu: Gpu, upload: Upload, dx: Array, index: Index, grad: Array) -> None:
    """Put `grad` into the zeros `dx`."""
    if _is_view(index):
        dx[_clamped(index, dx.shape)] = grad
    elif grad.size:
        picked, axes = _rows(dx.shape, index)
        rows, counts = np.unique(picked, return_counts=True)
        tables = rows, np.append(0, counts.cumsum()), picked.argsort(axis=None, kind="stable")
        uploaded = [upload(table, "int64") for table in tables]
        width = math.prod(dx.shape[axes:])
        gpu.launch_elementwise(INDEX_ADD, dx.dtype, len(rows) * width, dx, grad, *uploaded, width)


def _is_view(index: Index) -> bool:
    return not any(isinstance(part, np.ndarray | bool | np.bool_) for part in index)


def _clamped(index: Index, shape: Shape) -> Index:
    """CuPy keeps a slice's numbers in 64 bits."""
    limit = max(shape, default=0) + 1

    def clamp(part: slice) -> slice:
        numbers = part.start, part.stop, part.step
        return slice(*(n if n is None else max(-limit, min(int(n), limit)) for n in numbers))

    return tuple(clamp(part) if isinstance(part, slice) else part for part in index)


def _rows(shape: Shape, index: Index) -> tuple[Array, int]:
    """See the array as a matrix whose columns are the last axes, which the index leaves whole.

    Gives the numbers of the rows that it picks, and how many axes make up the rows.
    """
    axes = min(len(shape), sum(_axes_used(part, len(shape)) for part in index))
    lengths = shape[:axes]
    rows = np.array(np.broadcast_to(np.int64(0), lengths)[index])
    for length, along in zip(lengths, np.indices(lengths, sparse=True)):
        rows = rows * length + np.broadcast_to(along, lengths)[index]
    return np.asarray(rows), axes


def _axes_used(part: Any, ndim: int) -> int:
    if part is None or part is Ellipsis:
        return 0 if part is None else ndim
    return np.ndim(part) if np.asarray(part).dtype == bool else 1
