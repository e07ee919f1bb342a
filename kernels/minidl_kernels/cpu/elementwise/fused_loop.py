"""Run a formula over whole arrays in one pass.

Activations, batch normalisation, optimizer updates and large tensor arithmetic all come here.
`operands.py` says how an operand may be broadcast.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels import buffers, threads
from minidl_kernels.cpu.elementwise.layout import fill_zeros
from minidl_kernels.cpu.elementwise.operands import (
    COLUMN,
    FULL,
    NUMBER,
    ROW,
    ROW_EACH,
    SCALAR,
    compute_vectors,
    table_for,
)
from minidl_kernels.cpu.elementwise.reductions import add_partials
from minidl_kernels.cpu.graph import on_host
from minidl_kernels.cpu.jit import Launch, Pointer, Static, Table, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import estimate_cycles
from minidl_kernels.cpu.jit.simd import at, lanes_in
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import Program, canonical, is_traceable, trace

MIN_ELEMENTS = 8192  # below this, NumPy is done before a kernel has started
ROWS_PER_SUM = 256  # summing in blocks keeps float32 accurate


class FusedLoop:
    """A formula prepared for operands of certain shapes.

    Its first `num_outputs` results go into arrays, and any others are summed down the columns
    of each matrix.
    """

    def __init__(
        self,
        program: Program,
        kinds: Sequence[str],
        shape: Shape,
        matrices: int,
        width: int,
        dtype: np.dtype[Any],
        num_outputs: int,
    ) -> None:
        self.shape, self.matrices, self.width, self.dtype = shape, matrices, width, dtype
        self.num_outputs = num_outputs
        size, num_sums = math.prod(shape), len(program.results) - num_outputs
        coalesced = _coalesced_width(kinds, width, lanes_in(dtype))
        self.repeats = coalesced // width
        self.repeated = [
            i for i, k in enumerate(kinds) if k in (ROW, ROW_EACH) and self.repeats > 1
        ]
        rows, num_arrays = -(-size // matrices // coalesced), kinds.count(FULL) + num_outputs
        num_threads = team_for(size * (estimate_cycles(program) + 2 * num_arrays) / lanes_in(dtype))
        blocks = num_threads * -(-rows // (num_threads * ROWS_PER_SUM))  # in each matrix
        block = -(-rows // blocks) if matrices % num_threads else min(rows, ROWS_PER_SUM)
        partial_rows = -(-rows // block) * self.repeats
        self.partial_shape = (num_sums, matrices, partial_rows, width) if num_sums else None
        spec = Static((program, tuple(kinds), num_outputs))
        sizes = matrices, size // matrices, coalesced, block, num_sums
        self.launch = Launch(_loop, num_threads, spec, *sizes, dtype, Table([dtype]))

    def __call__(
        self, operands: list[Any], outputs: Sequence[Array] = (), numbers: Array | None = None
    ) -> list[Array]:
        """Its outputs, which are made unless given, and then its sums. See `table_for`."""
        for i in self.repeated:
            operands[i] = _repeat(operands[i], self.width, self.repeats)
        outputs = outputs or [
            buffers.empty(self.shape, self.dtype) for _ in range(self.num_outputs)
        ]
        table = table_for(operands, self.dtype, numbers)
        if not self.partial_shape:
            self.launch(table[0], *table, *outputs)
            return [*outputs]
        partials = buffers.empty(self.partial_shape, self.dtype)
        self.launch(partials, *table, *outputs, *partials)
        return [*outputs, *add_partials(partials, 2).reshape(len(partials), -1)]


@on_host
def _repeat(rows: Array, width: int, times: int) -> Array:
    return rows.reshape(-1, width).repeat(times, 0)


def _coalesced_width(kinds: Sequence[str], width: int, lanes: int) -> int:
    """Short rows, and rows that end in the middle of a vector, are slow: treat several as one."""
    has_rows = ROW in kinds or ROW_EACH in kinds
    if COLUMN in kinds or width > 256:
        return width
    aligned = math.lcm(width, lanes)
    return aligned * max((64 if has_rows else 256) // aligned, 1)


def loop_for(
    formula: Formula,
    operands: Sequence[Any],
    num_outputs: int | None,
    per_image: bool = False,
    least: int = MIN_ELEMENTS,
) -> tuple[FusedLoop | None, list[Any]]:
    """The compiled form of a call and its operands, if one of them has the `least` size.

    If `num_outputs` is None, every result is an output.
    """
    for x in operands:
        if type(x) is not float and x.size >= least:
            break
    else:
        return None, []
    unbroadcast = [
        x if type(x) is float or x.flags.c_contiguous else _unbroadcast(x) for x in operands
    ]
    shapes = tuple([None if type(x) is float else x.shape for x in unbroadcast])
    array_types = tuple([(x.shape, x.dtype) for x in operands if type(x) is not float])
    return _if_compilable(
        canonical(formula), shapes, array_types, num_outputs, threads.count(), per_image
    ), unbroadcast


def _unbroadcast(x: Array) -> Array:
    return x[(*(slice(None) if step else slice(1) for step in x.strides), ...)]


@lru_cache(maxsize=4096)
def _if_compilable(
    formula: Formula,
    shapes: tuple[Shape | None, ...],
    array_types: Any,
    num_outputs: int | None,
    threads: int,
    per_image: bool,
) -> FusedLoop | None:
    shape = np.broadcast_shapes(*(s for s, _ in array_types))
    dtype, *others = {d for _, d in array_types}
    if others or dtype.kind != "f" or 0 in shape or not is_traceable(formula, len(shapes)):
        return None
    return prepare(formula, shapes, shape, dtype, num_outputs, threads, per_image)


@lru_cache(maxsize=4096)
def prepare(
    formula: Formula,
    shapes: tuple[Shape | None, ...],
    shape: Shape,
    dtype: np.dtype[Any],
    num_outputs: int | None,
    threads: int,
    per_image: bool = False,
) -> FusedLoop | None:
    """The loop for operands that broadcast to `shape`, or None if they do not form matrices.

    A number's shape is None. The loop has its thread count built in, so `threads` is part of
    the cache's key.
    """
    program = trace(formula, len(shapes))
    num_outputs = len(program.results) if num_outputs is None else num_outputs
    padded = [None if s is None else (1,) * (len(shape) - len(s)) + s for s in shapes]
    # The axes from `axis` on are a row. Those before `stacked` number the matrices.
    splits = [
        (stacked, axis)
        for stacked in range(len(shape))
        for axis in reversed(range(stacked, len(shape)))
    ]
    if summed := num_outputs < len(program.results):
        splits = [(int(per_image), len(shape) - 1)]
    for stacked, axis in splits:
        kind_of: dict[Shape | None, str] = {
            shape[:stacked] + (1,) * (axis - stacked) + shape[axis:]: ROW_EACH,
            shape[:axis] + (1,) * (len(shape) - axis): COLUMN,
            (1,) * axis + shape[axis:]: ROW,
            (1,) * len(shape): SCALAR,
            shape: FULL,
            None: NUMBER,
        }
        kinds = [kind_of.get(operand_shape, "") for operand_shape in padded]
        if all(kinds):
            flat = not summed and set(kinds) <= {FULL, SCALAR, NUMBER}
            sizes = math.prod(shape[:stacked]), 1024 if flat else math.prod(shape[axis:])
            return FusedLoop(program, kinds, shape, *sizes, dtype, num_outputs)
    return None


@kernel
def _loop(
    thread_id: int,
    num_threads: int,
    spec: Any,
    matrices: int,
    size: int,
    width: int,
    block: int,
    num_sums: int,
    partials: Pointer,
    table: Pointer,
) -> None:
    rows = (size + width - 1) // width
    blocks = (rows + block - 1) // block  # in each matrix
    first, last = share(thread_id, num_threads, matrices * blocks)
    for part in range(first, last):
        matrix, top = part // blocks, part % blocks * block
        for i in range(num_sums):
            fill_zeros(at(partials, (i * matrices * blocks + part) * width), width)
        for row in range(top, min(top + block, rows)):
            starts = (
                matrix * size + row * width,
                0,
                matrix * width,
                part * width,
                matrix * rows + row,
            )
            compute_vectors(spec, table, starts, min(width, size - row * width), 1, 0)
