"""Run a formula over whole arrays in one pass.

Activations, batch normalisation, optimizer updates and large tensor arithmetic all come here. The
operands are seen as a stack of matrices, most often of one. Each operand fills the stack, or is
broadcast over it: as one row for all matrices, a row for each, a column or a scalar.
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
from minidl_kernels.cpu.jit.formulas import emit_program, estimate_cycles
from minidl_kernels.cpu.jit.llvm import Value, VectorBuilder
from minidl_kernels.cpu.jit.simd import INT, lanes, lanes_in, vector_codegen
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import Program, canonical, is_traceable, trace

FULL, ROW, ROW_EACH, COLUMN, SCALAR = "full", "row", "row each", "column", "scalar"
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
        size, num_sums = math.prod(shape), len(program.results) - num_outputs
        self.scalars = [i for i, kind in enumerate(kinds) if kind == SCALAR]
        self.arrays = [i for i, kind in enumerate(kinds) if kind != SCALAR]
        coalesced = _coalesced_width(kinds, width, num_sums, lanes_in(dtype))
        self.repeats = coalesced // width
        self.repeated = [
            i for i, k in enumerate(kinds) if k in (ROW, ROW_EACH) and self.repeats > 1
        ]
        rows, num_arrays = -(-size // matrices // coalesced), kinds.count(FULL) + num_outputs
        num_threads = team_for(size * (estimate_cycles(program) + 2 * num_arrays) / lanes_in(dtype))
        block = min(ROWS_PER_SUM, -(-rows * matrices // num_threads)) if num_sums else 1
        self.partial_shape = (
            (num_sums, matrices * -(-rows // block), coalesced) if num_sums else None
        )
        spec = Static((program, tuple(kinds), num_outputs))
        pointers = len(self.arrays) + num_outputs + num_sums
        sizes = matrices, size // matrices, coalesced, block
        self.launch = Launch(_loop, num_threads, spec, *sizes, dtype, [dtype] * pointers)

    def __call__(self, operands: list[Any], outputs: Sequence[Array]) -> list[Array]:
        scalars = [
            operands[i] if type(operands[i]) is float else operands[i].item() for i in self.scalars
        ]
        for i in self.repeated:
            operands[i] = operands[i].reshape(-1, self.width).repeat(self.repeats, 0)
        arrays = [np.array(scalars, self.dtype), *[contiguous(operands[i]) for i in self.arrays]]
        if not self.partial_shape:
            self.launch(*arrays, *outputs)
            return []
        partial = buffers.empty(self.partial_shape, self.dtype)
        partial.fill(0)
        self.launch(*arrays, *outputs, *partial)
        parts = partial.reshape(len(partial), self.matrices, -1, self.width)
        return list(np.add.reduce(parts, 2, np.float64).astype(self.dtype).reshape(len(parts), -1))


def _coalesced_width(kinds: Sequence[str], width: int, num_sums: int, lanes: int) -> int:
    """Short rows, and rows that end in the middle of a vector, are slow: treat several as one."""
    if COLUMN in kinds or width > 256:
        return width
    aligned = math.lcm(width, lanes)
    return aligned * max((32 if ROW in kinds or ROW_EACH in kinds else 256) // aligned, 1)


def loop_for(
    formula: Formula, operands: Sequence[Any], num_outputs: int, per_image: bool = False
) -> tuple[FusedLoop | None, list[Any]]:
    """The compiled form of a call and its operands, if it is large enough to gain from one."""
    for x in operands:
        if type(x) is not float and x.size >= MIN_ELEMENTS:
            break
    else:
        return None, []
    unbroadcast = [
        x if type(x) is float or x.flags.c_contiguous else _unbroadcast(x) for x in operands
    ]
    shapes = tuple([() if type(x) is float else x.shape for x in unbroadcast])
    array_types = tuple([(x.shape, x.dtype) for x in operands if type(x) is not float])
    return _if_compilable(
        canonical(formula), shapes, array_types, num_outputs, threads.count(), per_image
    ), unbroadcast


def _unbroadcast(x: Array) -> Array:
    return x[(*(slice(None) if step else slice(1) for step in x.strides), ...)]


@lru_cache(maxsize=4096)
def _if_compilable(
    formula: Formula,
    shapes: tuple[Shape, ...],
    array_types: Any,
    num_outputs: int,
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
    shapes: tuple[Shape, ...],
    shape: Shape,
    dtype: np.dtype[Any],
    num_outputs: int,
    threads: int,
    per_image: bool = False,
) -> FusedLoop | None:
    """The loop for operands that broadcast to `shape`, or None if they do not form matrices.

    The loop has its thread count built in, so `threads` is part of the cache's key.
    """
    program = trace(formula, len(shapes))
    padded = [(1,) * (len(shape) - len(operand_shape)) + operand_shape for operand_shape in shapes]
    # The axes from `axis` on are a row. Those before `stacked` number the matrices.
    splits = [
        (stacked, axis)
        for stacked in range(len(shape))
        for axis in reversed(range(stacked, len(shape)))
    ]
    if summed := num_outputs < len(program.results):
        splits = [(int(per_image), len(shape) - 1)]
    for stacked, axis in splits:
        kind_of = {
            shape[:stacked] + (1,) * (axis - stacked) + shape[axis:]: ROW_EACH,
            shape[:axis] + (1,) * (len(shape) - axis): COLUMN,
            (1,) * axis + shape[axis:]: ROW,
            (1,) * len(shape): SCALAR,
        }
        kinds = [
            FULL if operand_shape == shape and original else kind_of.get(operand_shape, "")
            for operand_shape, original in zip(padded, shapes)
        ]
        if all(kinds):
            flat = not summed and set(kinds) <= {FULL, SCALAR}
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
    scalars: Pointer,
    arrays: Pointer,
) -> None:
    pointers, rows, n = arrays[0], (size + width - 1) // width, lanes(scalars)
    blocks = (rows + block - 1) // block  # in each matrix
    first, last = share(thread_id, num_threads, matrices * blocks)
    for matrix in range(first // blocks, (last + blocks - 1) // blocks):
        for part in range(max(first, matrix * blocks), min(last, matrix * blocks + blocks)):
            top = (part - matrix * blocks) * block
            for row in range(top, min(top + block, rows)):
                starts = (
                    matrix * size + row * width,
                    matrix * width,
                    part * width,
                    matrix * rows + row,
                )
                count = min(width, size - row * width)
                tail_start = count // n * n
                for column in range(0, tail_start, n):
                    _compute_vector(spec, pointers, scalars, starts, column, n)
                if tail_start < count:
                    _compute_vector(spec, pointers, scalars, starts, tail_start, count - tail_start)


@intrinsic
def _compute_vector(
    _: Any, spec: Any, pointers: Any, scalars: Any, starts: Any, column: Any, count: Any
) -> Any:
    """One vector of results. Its row `starts` so far into a FULL, ROW_EACH, sum and COLUMN."""
    program, kinds, num_outputs = spec.value

    def body(v: VectorBuilder, _: Value, pointers: Value, scalars: Value, *position: Value) -> None:
        builder, (starts, column, count) = v.builder, position
        *row_starts, row = cgutils.unpack_tuple(builder, starts)
        element, in_own_row, total = (builder.add(start, column) for start in row_starts)
        offsets = {FULL: element, ROW: column, ROW_EACH: in_own_row}

        def emit(mask: Value) -> None:
            arrays, inputs = iter(cgutils.unpack_tuple(builder, pointers)), []
            for i, kind in enumerate(kinds):
                if kind == SCALAR:
                    address = v.address(scalars, kinds[:i].count(SCALAR))
                    inputs.append(v.splat(builder.load(address)))
                elif kind == COLUMN:
                    inputs.append(v.splat(builder.load(v.address(next(arrays), row))))
                else:
                    inputs.append(v.load(v.address(next(arrays), offsets[kind]), mask))
            for i, result in enumerate(emit_program(v, program, inputs)):
                address = v.address(next(arrays), element if i < num_outputs else total)
                if i >= num_outputs:
                    result = builder.fadd(v.load(address, mask), result)
                v.store(address, result, mask)

        v.full_or_masked(count, emit)

    return types.void(spec, pointers, scalars, starts, INT, INT), vector_codegen(
        scalars.dtype, body
    )
