"""How a compiled formula reaches its operands, in a loop of its own or after a product.

The values are seen as a stack of matrices. Each operand fills the stack, or is broadcast over it.
A kernel gets a table of pointers: to the numbers, to each other operand, and to each result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.graph import constant
from minidl_kernels.cpu.jit.formulas import emit_program
from minidl_kernels.cpu.jit.llvm import I64, Value, VectorBuilder
from minidl_kernels.cpu.jit.simd import INT, vector_codegen
from minidl_kernels.interface import Array

# The kinds of operand. A ROW serves every matrix, a SCALAR is an array, and a NUMBER a float.
FULL, ROW, ROW_EACH, COLUMN, SCALAR, NUMBER = (
    "full",
    "row",
    "row each",
    "column",
    "scalar",
    "number",
)
PREFETCH_AHEAD = 512  # elements past the rectangle below this one


def table_for(operands: Sequence[Any], dtype: Any, numbers: Array | None = None) -> list[Array]:
    """The numbers are the floats among the operands, unless they are given as an array."""
    if numbers is None:
        numbers = constant(np.array([x for x in operands if type(x) is float], dtype))
    return [numbers, *[contiguous(x) for x in operands if type(x) is not float]]


@intrinsic
def compute_vectors(
    _: Any, spec: Any, table: Any, starts: Any, columns: Any, rows: Any, stride: Any
) -> Any:
    """The results for a rectangle, whose rows lie `stride` apart.

    `spec` is the static (program, kinds, number of results that are stored rather than summed).
    The rectangle `starts` so far into a FULL, a ROW, a ROW_EACH, a sum and a COLUMN.
    """
    program, kinds, num_outputs = spec.value
    arrays = [kind for kind in kinds if kind != NUMBER]

    def body(v: VectorBuilder, _: Value, table: Value, starts: Value, *sizes: Value) -> None:
        builder, (columns, rows, stride) = v.builder, sizes
        start_of = dict(
            zip((FULL, ROW, ROW_EACH, "sum", COLUMN), cgutils.unpack_tuple(builder, starts))
        )
        num_sums = len(program.results) - num_outputs
        numbers, *pointers = [
            v.address(builder.load(v.address(table, i)), start_of.get(kind, 0))
            for i, kind in enumerate([NUMBER, *arrays, *[FULL] * num_outputs, *["sum"] * num_sums])
        ]
        others, counter = iter(pointers), iter(range(len(kinds)))
        sources = [
            v.address(numbers, next(counter)) if k == NUMBER else next(others) for k in kinds
        ]
        results = list(others)
        outputs, sums = results[:num_outputs], results[num_outputs:]

        ahead = builder.add(builder.mul(rows, stride), I64(PREFETCH_AHEAD))

        def down_the_rows(column: Value, mask: Value) -> None:
            """What all the rows share is loaded once, and their sums stay in registers."""
            shared = {
                i: v.load(v.address(source, column), mask)
                if kind in (ROW, ROW_EACH)
                else v.splat(builder.load(source))
                for i, (kind, source) in enumerate(zip(kinds, sources))
                if kind not in (FULL, COLUMN)
            }
            totals = [
                cgutils.alloca_once_value(builder, v.load(v.address(s, column), mask)) for s in sums
            ]
            with v.loop(rows) as row:
                element = builder.add(builder.mul(row, stride), column)
                inputs = [
                    shared[i]
                    if i in shared
                    else v.load(v.address(source, element), mask)
                    if kinds[i] == FULL
                    else v.splat(builder.load(v.address(source, row)))
                    for i, source in enumerate(sources)
                ]
                for source, kind in zip(sources, kinds):
                    if kind == FULL:
                        v.prefetch(v.address(source, builder.add(element, ahead)))
                values = emit_program(v, program, inputs)
                for output, value in zip(outputs, values):
                    v.store(v.address(output, element), value, mask)
                for total, value in zip(totals, values[num_outputs:]):
                    builder.store(builder.fadd(builder.load(total), value), total)
            for pointer, total in zip(sums, totals):
                v.store(v.address(pointer, column), builder.load(total), mask)

        v.for_each_vector(columns, down_the_rows)

    dtype = table.dtype.dtype
    return types.void(spec, table, starts, INT, INT, INT), vector_codegen(dtype, body)
