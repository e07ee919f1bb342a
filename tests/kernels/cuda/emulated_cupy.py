"""A stand-in for the `cupy` module, so that the back end's own Python runs with no GPU."""

import math
import time
import weakref
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np

from tests.kernels.cuda.device_array import Streams, delegate, ndarray, streams, waits
from tests.kernels.cuda.host_kernels import SHARED, RawModule

MEMORY = 1 << 30  # bytes in the largest array
CARD = {
    "name": b"emulated",
    "major": 8,
    "totalGlobalMem": MEMORY,
    "multiProcessorCount": 2,
    "sharedMemPerBlockOptin": SHARED,
    "sharedMemPerMultiprocessor": SHARED + 1024,
}
allocations = weakref.WeakSet()  # those that have not been freed
pools = []


class Allocation:
    """Only a record: NumPy provides the memory."""

    ptr, device_id = 512, 0

    def __init__(self, size):
        self.size = size
        allocations.add(self)


class MemoryPool:
    """Like CuPy's, it keeps what its allocator gave, and is never collected."""

    def __init__(self, allocator):
        self.allocator, self.chunks = allocator, []
        pools.append(self)

    def malloc(self, size):
        self.chunks.append(self.allocator(size))


# Told the size of each new array, so that it can refuse.
allocator = ContextVar("allocator", default=Allocation)


def __getattr__(name):
    """Any other function is NumPy's, if CuPy has it too."""
    if name.startswith("__"):
        raise AttributeError(name)
    return partial(delegate, getattr(cupy, name), getattr(np, name))


def empty(shape, dtype):
    """Filled with ones in every bit, so that a float which nothing wrote is NaN."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > MEMORY:
        raise cupy.cuda.memory.OutOfMemoryError(size, 0)
    allocator.get()(size)
    return ndarray(np.full(size, 255, np.uint8).view(dtype).reshape(shape))


def array(obj, dtype=None, order="K"):
    if isinstance(obj, ndarray):
        return obj.astype(dtype or obj.dtype, order)
    assert streams.current.captured is None or np.ndim(obj) == 0, "no copy from the host in a graph"
    return ndarray(np.array(obj, dtype, order=order))


def asarray(a, dtype=None):
    return a.astype(dtype or a.dtype, copy=False) if isinstance(a, ndarray) else array(a, dtype)


def asnumpy(a):
    return a.get()


@contextmanager
def using_allocator(function):
    token = allocator.set(function)
    try:
        yield
    finally:
        allocator.reset(token)


def get_default_memory_pool():
    used = sum(allocation.size for allocation in allocations)
    return SimpleNamespace(free_bytes=lambda: 0, used_bytes=lambda: used)


def from_dlpack(array):
    return array.__dlpack__(stream=1, max_version=(1, 0))


class Stream:
    """Its copies happen as late as they may: when somebody waits for them."""

    def __init__(self, non_blocking=False):
        self.queue, self.captured = [], None

    def __enter__(self):
        streams.stack.append(self)
        return self

    def __exit__(self, *error):
        streams.stack.pop()

    def begin_capture(self):
        self.captured = []

    def end_capture(self):
        graph, self.captured = Graph(self.captured), None
        return graph

    def record(self):
        event = Event()
        event.queue, self.queue = self.queue, []
        return event

    def wait_event(self, event):
        for copy in event.queue:
            copy()


class Graph:
    def __init__(self, captured):
        self._captured = captured

    def launch(self):
        for work, arrays in self._captured:
            assert all(array() is not None for array in arrays), "a graph uses freed memory"
            work()


class Event:
    """The GPU is as far behind as it may be: it has passed only the events from before a wait."""

    def __init__(self):
        self.record()

    def record(self):
        self.time, self.waits = time.perf_counter(), len(waits)

    def synchronize(self):
        waits.append("event")
        self.waits = -1

    @property
    def done(self):
        return self.waits < 0 or any(why != "event" for why in waits[self.waits :])


Streams.null = Stream()
cuda = SimpleNamespace(
    Stream=Stream,
    Event=Event,
    get_current_stream=lambda: streams.current,
    get_allocator=allocator.get,
    using_allocator=using_allocator,
    MemoryPool=MemoryPool,
    MemoryPointer=cupy.cuda.MemoryPointer,
    UnownedMemory=cupy.cuda.UnownedMemory,
    get_elapsed_time=lambda start, end: (end.time - start.time) * 1000,
    alloc_pinned_memory=bytearray,
    runtime=SimpleNamespace(
        deviceSynchronize=lambda: waits.append("device"),
        getDevice=lambda: 0,
        getDeviceProperties=lambda device: CARD,
        memGetInfo=lambda: (MEMORY, MEMORY),
    ),
)
__version__ = cupy.__version__
__all__ = ["RawModule", "ndarray"]
