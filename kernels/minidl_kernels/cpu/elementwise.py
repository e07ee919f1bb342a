"""Run a formula over whole arrays in one pass.

Activations, batch normalisation, optimizer updates and large tensor arithmetic all come here. The
operands are seen as one matrix, in which each is whole, a repeated row or column, or one number.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels import buffers
from minidl_kernels.cpu.formulas import evaluate
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.layout import contiguous
from minidl_kernels.cpu.llvm import Value, Vectors
from minidl_kernels.cpu.simd import INT, emitter, lanes, lanes_in
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import trace

WHOLE, ROW, COLUMN, NUMBER = "whole", "row", "column", "number"
ROWS_PER_SUM = 128  # short runs keep float32 sums accurate


class Layout(NamedTuple):
    shape: Shape
    kinds: tuple[str, ...]
    width: int


@lru_cache(maxsize=1024)
def layout_of(shapes: tuple[Shape, ...]) -> Layout | None:
    """How operands of these shapes form a matrix, if they do."""
    shape = np.broadcast_shapes(*shapes)
    padded = [(1,) * (len(shape) - len(own)) + own for own in shapes]
    for cut in reversed(range(len(shape))):
        known = {
            (1,) * len(shape): NUMBER,
            shape[:cut] + (1,) * (len(shape) - cut): COLUMN,
            (1,) * cut + shape[cut:]: ROW,
            shape: WHOLE,
        }
        known[(1,) * len(shape)] = NUMBER
        if all(own in known for own in padded):
            return Layout(shape, tuple(known[own] for own in padded), math.prod(shape[cut:]))
    return None


def run(
    formula: Formula,
    operands: Sequence[Array | float],
    layout: Layout,
    dtype: np.dtype[Any],
    outputs: Sequence[Array],
) -> list[Array]:
    """Write the first results into `outputs`, and give the column sums of any others."""
    program, size = trace(formula, len(operands)), math.prod(layout.shape)
    sums = len(program.results) - len(outputs)
    width, pairs = _row_width(layout, sums, lanes_in(dtype)), list(zip(layout.kinds, operands))
    numbers = np.array(
        [x if type(x) is float else np.asarray(x).item() for kind, x in pairs if kind == NUMBER],
        dtype,
    )
    arrays = [_array(x, kind, width // layout.width) for kind, x in pairs if kind != NUMBER]
    rows = -(-size // width)
    team = team_for(size * len(program.steps) / 16)
    block = min(ROWS_PER_SUM, -(-rows // team)) if sums else 1
    partial = buffers.empty((sums, -(-rows // block), width), dtype)
    partial.fill(0)
    recipe = Static((program, layout.kinds, len(outputs)))
    _sweep(team, recipe, (*arrays, *outputs, *partial), numbers, size, width, block)
    if not sums:
        return []
    return list(partial.reshape(sums, -1, layout.width).sum(1, np.float64).astype(dtype))


def _row_width(layout: Layout, sums: int, lanes: int) -> int:
    """Rows that end in the middle of a vector are slow, so join several where that is allowed."""
    if COLUMN in layout.kinds:
        return layout.width
    if ROW not in layout.kinds and not sums:
        return 1024
    return layout.width if layout.width > 256 else math.lcm(layout.width, lanes)


def _array(x: Any, kind: str, repeats: int) -> Array:
    if kind == ROW and repeats > 1:
        return x.reshape(1, -1).repeat(repeats, 0)  # type: ignore[no-any-return]
    return contiguous(x)


@kernel
def _sweep(
    me: int,
    team: int,
    recipe: Any,
    arrays: Pointer,
    numbers: Pointer,
    size: int,
    width: int,
    block: int,
) -> None:
    pointers, rows, n = arrays[0], (size + width - 1) // width, lanes(numbers)
    first, last = share(me, team, (rows + block - 1) // block)
    for piece in range(first, last):
        for row in range(piece * block, min(piece * block + block, rows)):
            count = min(width, size - row * width)
            for column in range(0, count, n):
                _step(recipe, pointers, numbers, row, column, width, piece, count - column)


@intrinsic
def _step(
    _: Any,
    recipe: Any,
    pointers: Any,
    numbers: Any,
    row: Any,
    column: Any,
    width: Any,
    piece: Any,
    count: Any,
) -> Any:
    """Compute one vector of results."""
    program, kinds, stored = recipe.value

    def body(v: Vectors, _: Value, pointers: Value, numbers: Value, *position: Value) -> None:
        builder, (row, column, width, piece, count) = v.builder, position
        element, total = (builder.add(builder.mul(i, width), column) for i in (row, piece))

        def emit(mask: Value) -> None:
            arrays, inputs = iter(cgutils.unpack_tuple(builder, pointers)), []
            for i, kind in enumerate(kinds):
                if kind == NUMBER:
                    inputs.append(
                        v.splat(builder.load(v.address(numbers, kinds[:i].count(NUMBER))))
                    )
                elif kind == COLUMN:
                    inputs.append(v.splat(builder.load(v.address(next(arrays), row))))
                else:
                    place = v.address(next(arrays), column if kind == ROW else element)
                    inputs.append(v.load(place, mask))
            for i, result in enumerate(evaluate(v, program, inputs)):
                place = v.address(next(arrays), element if i < stored else total)
                v.store(
                    place, result if i < stored else builder.fadd(v.load(place, mask), result), mask
                )

        v.whole_or_masked(count, emit)

    return types.void(recipe, pointers, numbers, *[INT] * 5), emitter(numbers.dtype, body)
