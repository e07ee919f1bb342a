"""Winograd's transforms, derived from interpolation points and compiled into vector code.

Multiplying two polynomials convolves their coefficients. Instead, evaluate both at a few points,
multiply the values, and interpolate. Transposed, that is a correlation:

    y = A.T @ ((G @ w @ G.T) * (B.T @ x @ B)) @ A

which gives 4x4 outputs of a 3x3 kernel for 36 multiplications per channel instead of 144.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from minidl_kernels.cpu.jit import Pointer, Static
from minidl_kernels.cpu.jit.formulas import emit_program
from minidl_kernels.cpu.jit.launch import compiled
from minidl_kernels.cpu.jit.llvm import Value, VectorBuilder
from minidl_kernels.cpu.jit.simd import vector_codegen
from minidl_kernels.tracing import trace

KERNEL_SIZES = range(2, 8)
POINTS = [0, 1, -1, 2, -2, 0.5, -0.5]  # and infinity; small powers of two round least

Matrix = list[list[float]]


def tile_sizes(kernel_size: int) -> range:
    """The possible sides of an output tile. More than eight points would round too badly."""
    return range(2, len(POINTS) + 3 - kernel_size)


@cache
def matrices(kernel_size: int, tile_size: int) -> dict[str, Matrix]:
    points = POINTS[: tile_size + kernel_size - 2]

    def evaluation(terms: int) -> Any:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    others = [[q for q in points if q != p] for p in points]
    scales = [math.prod(p - q for q in rest) for p, rest in zip(points, others)]
    b = [[*np.poly(rest)[::-1], 0] for rest in others] + [np.poly(points)[::-1]]
    a, g = evaluation(tile_size), evaluation(kernel_size) / np.array([*scales, 1])[:, None]
    named = {"B.T": np.array(b), "G": g, "G.T": g.T, "A": a, "A.T": a.T}
    return {name: matrix.tolist() for name, matrix in named.items()}


def _dot(terms: list[tuple[float, Any]]) -> Any:
    """A weighted sum. It starts from a weight of 1 where there is one, which saves a multiply."""
    (weight, value), *rest = sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1)
    total = value if weight == 1 else weight * value
    for weight, value in rest:
        total = (
            total + value
            if weight == 1
            else total - value
            if weight == -1
            else total + weight * value
        )
    return total


def _matvec(matrix: Matrix, values: list[Any]) -> list[Any]:
    """matrix @ values. The points come in pairs, p and -p, whose rows or columns share work."""
    size, rows, values = len(values), [list(row) for row in matrix], list(values)
    for j in range(1, size - 1):
        if all(abs(row[j]) == abs(row[j + 1]) for row in rows):
            values[j : j + 2] = values[j] + values[j + 1], values[j] - values[j + 1]
            for row in rows:
                row[j : j + 2] = (row[j], 0) if row[j] == row[j + 1] else (0, row[j])
    results: list[Any] = []
    while rows:
        row = rows.pop(0)
        if rows and list(map(abs, row)) == list(map(abs, rows[0])):
            terms = list(zip(row, rows.pop(0), values))
            same = _dot([(a, value) for a, b, value in terms if a == b])
            opposite = _dot([(a, value) for a, b, value in terms if a != b])
            results += [same + opposite, same - opposite]
        else:
            results.append(_dot(list(zip(row, values))))
    return results


@cache
def transform_for(name: str, kernel_size: int, tile_size: int, dtype: np.dtype[Any]) -> int:
    """The address of a routine that a kernel can `call`, as `_transform` without its last argument.

    So only these small routines are compiled for each size of kernel and tile.
    """
    pair = dtype, np.dtype(np.int64)
    return compiled(_transform, *pair, *pair, Static((name, kernel_size, tile_size)))


def _transform(
    source: Pointer, source_offsets: Pointer, out: Pointer, out_offsets: Pointer, variant: Any
) -> None:
    """matrix @ tile @ matrix.T, for a square tile of vectors at the offsets in a table."""
    _emit_transform(variant, source, source_offsets, out, out_offsets)


@intrinsic
def _emit_transform(_: Any, variant: Any, source: Any, table: Any, out: Any, __: Any) -> Any:
    name, *sizes = variant.value
    matrix = matrices(*sizes)[name]
    m, n = len(matrix), len(matrix[0])
    program = trace(lambda *values: _matvec(matrix, list(values)), n)

    def body(
        v: VectorBuilder, _: Value, source: Value, offsets: Value, out: Value, out_offsets: Value
    ) -> None:
        def address(start: Value, table: Value, i: int) -> Value:
            return v.address(start, v.builder.load(v.address(table, i)))

        def column(j: int) -> list[Value]:
            return [v.load(address(source, offsets, i * n + j)) for i in range(n)]

        columns = [emit_program(v, program, column(j)) for j in range(n)]
        for i, row in enumerate(zip(*columns)):
            for j, value in enumerate(emit_program(v, program, row)):
                v.store(address(out, out_offsets, i * m + j), value)

    return types.void(variant, source, table, out, table), vector_codegen(source.dtype, body)
