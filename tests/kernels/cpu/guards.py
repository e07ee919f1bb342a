"""Memory that gives a kernel's mistakes away."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from unittest import mock

import numpy as np

from minidl_kernels import buffers

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded(shape, dtype, side):
    """An array of NaN (or, in integers, all ones) whose `side` touches a page that faults."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = mmap.mmap(-1, room + 2 * page)
    memory.write(b"\xff" * len(memory))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    assert _protect(address, page, 0) == _protect(address + page + room, page, 0) == 0
    return np.ndarray(shape, dtype, memory, page if side == "start" else page + room - size)


@contextmanager
def guarding(side, seed=0, dtype="float32"):
    """Guard every output and scratch array, and give a function that draws guarded inputs."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        array = guarded(shape, dtype, side)
        array[...] = rng.standard_normal(shape)
        return array

    with mock.patch.object(buffers, "empty", lambda shape, dtype: guarded(shape, dtype, side)):
        yield draw
