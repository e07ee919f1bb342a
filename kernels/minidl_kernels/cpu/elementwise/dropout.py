"""Dropout in one pass, with no stored mask."""

import numpy as np

from minidl_kernels import buffers, noise
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.graph import constant
from minidl_kernels.cpu.jit import Pointer, helper, kernel, share, team_for
from minidl_kernels.interface import Array

_is_kept = helper(noise.is_kept)


def dropout(x: Array, rate: float, key: Array) -> Array:
    out, scales = buffers.empty(x.shape, x.dtype), constant(np.array([0, 1 / (1 - rate)], x.dtype))
    _dropout(team_for(4 * x.size), contiguous(x), out, x.size, scales, key, noise.threshold(rate))
    return out


@kernel
def _dropout(
    thread_id: int,
    num_threads: int,
    x: Pointer,
    out: Pointer,
    size: int,
    scales: Pointer,
    keys: Pointer,
    threshold: int,
) -> None:
    first, last = share(thread_id, num_threads, size)
    dropped, kept, key = scales[0], scales[1], keys[0]
    for i in range(first, last):
        out[i] = x[i] * (kept if _is_kept(np.uint64(i), key, np.uint64(threshold)) else dropped)
