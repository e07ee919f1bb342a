"""The log-softmax of many short rows, such as the scores of each pixel.

A row would leave most of a vector's lanes idle. So a block of rows is transposed, and each lane
works on a row of its own.
"""

import numpy as np

from minidl_kernels import buffers
from minidl_kernels.cpu.elementwise.fused_loop import MIN_ELEMENTS
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import Pointer, kernel, share, team_for
from minidl_kernels.cpu.jit.formulas import vectorize
from minidl_kernels.cpu.jit.simd import at, lanes, load_vector, splat, store_vector
from minidl_kernels.interface import Array

MAX_LENGTH = 32  # longer rows fill their vectors
BLOCK = 64  # rows. A multiple of every vector's lanes

_maximum = vectorize(np.maximum)
_add_exp = vectorize(lambda total, x, largest: total + np.exp(x - largest))
_log = vectorize(np.log)


def suits(x: Array) -> bool:
    length: int = x.shape[-1]
    return 0 < length <= MAX_LENGTH and x.size >= MIN_ELEMENTS * length


def log_softmax(x: Array) -> Array:
    length, num_threads = x.shape[-1], team_for(4 * x.size)
    out = buffers.empty(x.shape, x.dtype)
    scratch = buffers.empty((num_threads, length + 2, BLOCK), x.dtype)
    _log_softmax(num_threads, contiguous(x), out, scratch, x.size // length, length)
    return out


@kernel
def _log_softmax(
    thread_id: int,
    num_threads: int,
    x: Pointer,
    out: Pointer,
    scratch: Pointer,
    rows: int,
    length: int,
) -> None:
    n, block = lanes(x), at(scratch, thread_id * (length + 2) * BLOCK)
    maxima, logs = at(block, length * BLOCK), at(block, (length + 1) * BLOCK)
    first, last = share(thread_id, num_threads, rows)
    for top in range(first, last, BLOCK):
        count, source, target = min(BLOCK, last - top), at(x, top * length), at(out, top * length)
        for j in range(length):
            for i in range(count):
                block[j * BLOCK + i] = source[i * length + j]
        for i in range(0, count, n):
            largest, total = load_vector(x, block, i, n), splat(x, 0)
            for j in range(1, length):
                largest = _maximum(largest, load_vector(x, block, j * BLOCK + i, n))
            for j in range(length):
                total = _add_exp(total, load_vector(x, block, j * BLOCK + i, n), largest)
            store_vector(maxima, i, largest, n)
            store_vector(logs, i, _log(total), n)
        for j in range(length):
            for i in range(count):
                target[i * length + j] = block[j * BLOCK + i] - maxima[i] - logs[i]
