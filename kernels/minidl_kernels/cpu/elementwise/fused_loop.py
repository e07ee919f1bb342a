"""Run a formula over whole arrays in one pass.

Activations, batch normalisation, optimizer updates and large tensor arithmetic all come here. The
operands are seen as one matrix, in which each is whole, a repeated row or column, or one number.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import Launch, Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import cycles, evaluate
from minidl_kernels.cpu.jit.llvm import Value, Vectors
from minidl_kernels.cpu.jit.simd import INT, emitter, lanes, lanes_in
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import Program, is_traceable, trace

WHOLE, ROW, COLUMN, NUMBER = "whole", "row", "column", "number"
SMALL = 8192  # elements that NumPy handles before a kernel has started
ROWS_PER_SUM = 256  # short runs keep float32 sums accurate


class Sweep:
    """A formula prepared for operands of certain shapes.

    Its first `stored` results go into arrays, and any others are summed down the columns.
    """

    def __init__(
        self,
        program: Program,
        kinds: Sequence[str],
        shape: Shape,
        width: int,
        dtype: np.dtype[Any],
        stored: int,
    ) -> None:
        self.shape, self.width, self.dtype = shape, width, dtype
        size, sums = math.prod(shape), len(program.results) - stored
        self.numbers = [i for i, kind in enumerate(kinds) if kind == NUMBER]
        self.arrays = [i for i, kind in enumerate(kinds) if kind != NUMBER]
        joined = _joined_width(kinds, width, sums, lanes_in(dtype))
        self.repeats = joined // width
        self.repeated = [i for i, kind in enumerate(kinds) if kind == ROW and self.repeats > 1]
        rows, streams = -(-size // joined), kinds.count(WHOLE) + stored
        team = team_for(size * (cycles(program) + 2 * streams) / lanes_in(dtype))
        block = min(ROWS_PER_SUM, -(-rows // team)) if sums else 1
        self.partial = (sums, -(-rows // block), joined) if sums else None
        recipe, pointers = Static((program, tuple(kinds), stored)), len(self.arrays) + stored + sums
        self.launch = Launch(_sweep, team, recipe, size, joined, block, dtype, [dtype] * pointers)

    def __call__(self, operands: list[Any], outputs: Sequence[Array]) -> list[Array]:
        numbers = [
            operands[i] if type(operands[i]) is float else operands[i].item() for i in self.numbers
        ]
        for i in self.repeated:
            operands[i] = operands[i].reshape(1, -1).repeat(self.repeats, 0)
        arrays = [np.array(numbers, self.dtype), *[contiguous(operands[i]) for i in self.arrays]]
        if not self.partial:
            self.launch(*arrays, *outputs)
            return []
        partial = buffers.empty(self.partial, self.dtype)
        partial.fill(0)
        self.launch(*arrays, *outputs, *partial)
        totals = np.add.reduce(partial.reshape(len(partial), -1, self.width), 1, np.float64)
        return list(totals.astype(self.dtype))


def _joined_width(kinds: Sequence[str], width: int, sums: int, lanes: int) -> int:
    """Short rows, and rows that end in the middle of a vector, are slow: join several."""
    if COLUMN in kinds or width > 256:
        return width
    whole_vectors = math.lcm(width, lanes)
    return whole_vectors * max((32 if ROW in kinds else 256) // whole_vectors, 1)


def sweep_for(
    formula: Formula, operands: Sequence[Any], stored: int
) -> tuple[Sweep | None, list[Any]]:
    """The compiled form of a call and its operands, if it is large enough to gain from one."""
    for x in operands:
        if type(x) is not float and x.size >= SMALL:
            break
    else:
        return None, []
    compact = [x if type(x) is float or x.flags.c_contiguous else _unbroadcast(x) for x in operands]
    shapes = tuple([() if type(x) is float else x.shape for x in compact])
    whole = tuple([(x.shape, x.dtype) for x in operands if type(x) is not float])
    return _if_compilable(formula, shapes, whole, stored, threads.count()), compact


def _unbroadcast(x: Array) -> Array:
    return x[(*(slice(None) if step else slice(1) for step in x.strides), ...)]


@lru_cache(maxsize=4096)
def _if_compilable(
    formula: Formula, shapes: tuple[Shape, ...], whole: Any, stored: int, threads: int
) -> Sweep | None:
    shape, (dtype, *others) = np.broadcast_shapes(*(s for s, _ in whole)), {d for _, d in whole}
    if others or dtype.kind != "f" or 0 in shape or not is_traceable(formula, len(shapes)):
        return None
    return prepare(formula, shapes, shape, dtype, stored, threads)


@lru_cache(maxsize=4096)
def prepare(
    formula: Formula,
    shapes: tuple[Shape, ...],
    shape: Shape,
    dtype: np.dtype[Any],
    stored: int,
    threads: int,
) -> Sweep | None:
    """The sweep for operands that broadcast to `shape`, or None if they do not form a matrix.

    It holds a team of a fixed size, so the thread count is part of what it is cached under.
    """
    program = trace(formula, len(shapes))
    padded, summed = (
        [(1,) * (len(shape) - len(own)) + own for own in shapes],
        stored < len(program.results),
    )
    for cut in reversed(range(len(shape))[-1:] if summed else range(len(shape))):
        known = {
            shape[:cut] + (1,) * (len(shape) - cut): COLUMN,
            (1,) * cut + shape[cut:]: ROW,
            (1,) * len(shape): NUMBER,
        }
        kinds = [
            WHOLE if own == shape and given else known.get(own, "")
            for own, given in zip(padded, shapes)
        ]
        if all(kinds):
            flat = not summed and set(kinds) <= {WHOLE, NUMBER}
            return Sweep(
                program, kinds, shape, 1024 if flat else math.prod(shape[cut:]), dtype, stored
            )
    return None


@kernel
def _sweep(
    me: int,
    team: int,
    recipe: Any,
    size: int,
    width: int,
    block: int,
    numbers: Pointer,
    arrays: Pointer,
) -> None:
    pointers, rows, n = arrays[0], (size + width - 1) // width, lanes(numbers)
    first, last = share(me, team, (rows + block - 1) // block)
    for piece in range(first, last):
        for row in range(piece * block, min(piece * block + block, rows)):
            count = min(width, size - row * width)
            whole = count // n * n
            for column in range(0, whole, n):
                _step(recipe, pointers, numbers, row, column, width, piece, n)
            if whole < count:
                _step(recipe, pointers, numbers, row, whole, width, piece, count - whole)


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
