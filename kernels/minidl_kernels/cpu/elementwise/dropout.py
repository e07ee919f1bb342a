"""Dropout in one pass, with no stored mask."""

import numpy as np

from minidl_kernels import buffers, noise
from minidl_kernels.cpu.elementwise.layout import contiguous
from minidl_kernels.cpu.jit import Pointer, helper, kernel, share, team_for
from minidl_kernels.interface import Array

_is_kept = helper(noise.is_kept)


def dropout(x: Array, rate: float, key: int) -> Array:
    out, scales = buffers.empty(x.shape, x.dtype), np.array([0, 1 / (1 - rate)], x.dtype)
    rng = np.array([key, noise.threshold(rate)], np.uint64)
    _dropout(team_for(4 * x.size), contiguous(x), out, x.size, scales, rng)
    return out


@kernel
def _dropout(
    thread_id: int,
    num_threads: int,
    x: Pointer,
    out: Pointer,
    size: int,
    scales: Pointer,
    rng: Pointer,
) -> None:
    first, last = share(thread_id, num_threads, size)
    dropped, kept, key, threshold = scales[0], scales[1], rng[0], rng[1]
    for i in range(first, last):
        out[i] = x[i] * (kept if _is_kept(np.uint64(i), key, threshold) else dropped)
