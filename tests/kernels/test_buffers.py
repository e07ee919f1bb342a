import numpy as np
import pytest

from minidl_kernels import buffers


@pytest.fixture(autouse=True)
def empty_pool():
    buffers.release()


def test_memory_is_aligned_and_reused():
    address = buffers.empty((100, 100), "float32").ctypes.data
    assert address % 64 == 0
    assert buffers.empty((99, 101), "float32").ctypes.data == address


@pytest.mark.parametrize("view", [lambda a: a[1:].T[::2], memoryview, lambda a: np.from_dlpack(a)])
def test_memory_that_anybody_can_see_is_not_reused(view):
    array = buffers.empty((100, 100), "float32")
    array.fill(1)
    kept = view(array)
    del array
    buffers.empty((100, 100), "float32").fill(2)
    assert (np.asarray(kept) == 1).all()


def test_idle_memory_is_bounded():
    in_use = sum(len(block) for _, block in buffers._lent.values())
    for megabytes in range(1, 40):
        buffers.empty((megabytes << 20,), "uint8")
    assert buffers.idle_bytes() <= buffers.SPARE + in_use // 2 + (60 << 20)
