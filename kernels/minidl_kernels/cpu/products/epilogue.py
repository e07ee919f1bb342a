"""An epilogue: any formula, applied to a convolution's results while they are still in the cache.

It is compiled as a small routine of its own, which a kernel calls by address on each piece that it
has finished. So the large kernels are compiled once, and not once for each formula.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from minidl_kernels.cpu.elementwise.operands import FULL, NUMBER, ROW, compute_vectors, table_for
from minidl_kernels.cpu.jit import Pointer, Static, Table, helper
from minidl_kernels.cpu.jit.launch import compiled
from minidl_kernels.cpu.jit.native import call
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import canonical, is_traceable, trace


class Epilogue(NamedTuple):
    routine: int  # its address
    operands: Sequence[Any]  # after the convolution's result


def epilogue_for(
    formula: Formula, operands: Sequence[Any], shape: Shape, dtype: Any
) -> Epilogue | None:
    """Unless an operand is neither a number, nor one for each channel, nor one for each result."""
    kind_of = {shape[-1:]: ROW, (1, 1, 1, shape[-1]): ROW, shape: FULL}
    kinds = [
        NUMBER if type(x) is float else x.dtype == dtype and kind_of.get(x.shape) for x in operands
    ]
    if not all(kinds) or not is_traceable(formula := canonical(formula), 1 + len(kinds)):
        return None
    return Epilogue(_routine(formula, (FULL, *kinds), dtype), operands)


def bind(epilogue: Epilogue | None, y: Array) -> tuple[int, list[Array]]:
    """What a kernel needs to run it on `y`: the routine, which is 0 for none, and its table."""
    if epilogue is None:
        return 0, [y]
    return epilogue.routine, [*table_for([y, *epilogue.operands], y.dtype), y]


@helper
def run_epilogue(
    routine: int, table: Pointer, corner: Any, rows: int, columns: int, stride: int
) -> None:
    """On a rectangle of the output, whose `corner` is (its first row's offset, first column)."""
    call(routine, table, corner[0] + corner[1], corner[1], rows, columns, stride)


@lru_cache(maxsize=1024)
def _routine(formula: Formula, kinds: tuple[str, ...], dtype: Any) -> int:
    spec = Static((trace(formula, len(kinds)), kinds, 1))
    return compiled(_apply, Table([dtype]), *[0] * 5, spec)


def _apply(
    table: Pointer, start: int, column: int, rows: int, columns: int, stride: int, spec: Any
) -> None:
    """`spec` is compiled in, so no caller has to pass it."""
    compute_vectors(spec, table, (start, column, 0, 0, 0), columns, rows, stride)
