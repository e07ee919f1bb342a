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

from minidl_kernels.cpu.jit.formulas import emit_program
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


def _transform(name: str) -> Any:
    @intrinsic
    def transform(
        _: Any, variant: Any, source: Any, source_offsets: Any, out: Any, out_offsets: Any
    ) -> Any:
        """matrix @ tile @ matrix.T, for a square tile of vectors at the offsets in a table.

        `variant` is the static pair (kernel size, output tile size).
        """
        matrix = matrices(*variant.value)[name]
        m, n = len(matrix), len(matrix[0])
        program = trace(lambda *values: _matvec(matrix, list(values)), n)

        def body(
            v: VectorBuilder,
            _: Value,
            source: Value,
            source_offsets: Value,
            out: Value,
            out_offsets: Value,
        ) -> None:
            def address(start: Value, table: Value, i: int) -> Value:
                return v.address(start, v.builder.load(v.address(table, i)))

            columns = [
                emit_program(
                    v,
                    program,
                    [v.load(address(source, source_offsets, i * n + j)) for i in range(n)],
                )
                for j in range(n)
            ]
            for i, row in enumerate(zip(*columns)):
                for j, value in enumerate(emit_program(v, program, row)):
                    v.store(address(out, out_offsets, i * m + j), value)

        return types.void(variant, source, source_offsets, out, out_offsets), vector_codegen(
            source.dtype, body
        )

    return transform


input_transform = _transform("B.T")
weight_transform = _transform("G")
output_transform = _transform("A.T")
# The weight gradient uses the transposes of the last two.
output_grad_transform = _transform("A")
weight_grad_transform = _transform("G.T")
