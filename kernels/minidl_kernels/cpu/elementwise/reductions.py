"""The sum or the maximum of each row of a matrix."""

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import Pointer, Static, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import add, folding, lanewise, store_row_sums
from minidl_kernels.cpu.jit.simd import at, lanes, read, splat
from minidl_kernels.interface import Array

RUN = 4096  # short runs keep float32 sums accurate

_larger, _store_largest = lanewise(np.maximum), folding(np.maximum)


def over_rows(x: Array, shape: tuple[int, ...], largest: bool) -> Array:
    """Reduce the trailing axes of `x` that have length 1 in `shape`."""
    out = buffers.empty(shape, x.dtype)
    _rows(
        team_for(x.size / 2), Static(int(largest)), contiguous(x), out, out.size, x.size // out.size
    )
    return out


@kernel
def _rows(
    me: int, team: int, largest: int, x: Pointer, out: Pointer, rows: int, length: int
) -> None:
    n = lanes(x)
    first, last = share(me, team, rows)
    for i in range(first, last):
        row = at(x, i * length)
        if largest and length < n:
            out[i] = row[0]
            for j in range(length):
                out[i] = np.maximum(out[i], row[j])
        elif largest:
            best = read(x, row, length - n, n)  # the last vector overlaps, which does no harm
            for j in range(0, length - n, n):
                best = _larger(best, read(x, row, j, n))
            _store_largest(at(out, i), best, 0)
        else:
            total = splat(x, 0)
            for start in range(0, length, RUN):
                part = splat(x, 0)
                for j in range(start, min(start + RUN, length), n):
                    part = add(part, read(x, row, j, length - j))
                total = add(total, part)
            store_row_sums(at(out, i), total, 0)
