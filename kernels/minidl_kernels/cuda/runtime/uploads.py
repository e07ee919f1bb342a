"""Copy arrays to the GPU without waiting for it."""

import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minidl_kernels.cuda.runtime.launch import Gpu
from minidl_kernels.interface import Array

INLINE_BYTES = 1 << 16  # up to this, the driver buffers the values and returns at once
OWN_STREAM_BYTES = 1 << 20  # from this size, a copy is worth a stream of its own
MAX_IN_FLIGHT_BYTES = 512 << 20  # unless that is less than two copies


class Transfer(NamedTuple):
    """Memory that must not be reused until the GPU has passed an event."""

    event: Any
    pinned: Array
    staging: Array


class Uploader:
    """The host runs ahead of the GPU, so a batch travels while the step before it computes."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.stream = gpu, gpu.cupy.cuda.Stream(non_blocking=True)
        self.transfers: deque[Transfer] = deque()
        self.lock = threading.Lock()

    def upload(self, values: Array, dtype: DTypeLike) -> Array:
        cupy, size = self.gpu.cupy, values.size * np.dtype(dtype).itemsize
        if size <= INLINE_BYTES:
            out = self.gpu.empty(values.shape, dtype)
            self.overwrite(out, values)
            return out
        if size < OWN_STREAM_BYTES:  # CuPy pins a copy, and queues it among the kernels
            return cupy.array(values, dtype, order="C")  # type: ignore[no-any-return]
        with self.lock:
            self._retire(size)
            # CuPy reuses a stream's memory as soon as it is freed, trusting to that stream's
            # order. So each stream has its own array: one for staging, and one to compute with.
            with self.stream:
                staging = self.gpu.empty(values.shape, dtype)
            out = self.gpu.empty(values.shape, dtype)
            pinned = np.ndarray(values.shape, dtype, cupy.cuda.alloc_pinned_memory(size))
            pinned[...] = values
            staging.set(pinned, self.stream)  # type: ignore[attr-defined]
            compute_stream = cupy.cuda.get_current_stream()
            compute_stream.wait_event(self.stream.record())
            out[...] = staging
            self.transfers.append(Transfer(compute_stream.record(), pinned, staging))
        return out

    def overwrite(self, array: Any, values: Array) -> None:
        if array.nbytes > INLINE_BYTES:
            array[...] = self.upload(values, array.dtype)
        elif array.size:
            array.set(
                np.asarray(values, array.dtype, order="C"), self.gpu.cupy.cuda.get_current_stream()
            )

    def _retire(self, wanted: int) -> None:
        """Forget finished transfers. If the host is too far ahead, wait for the oldest."""
        transfers = self.transfers
        while transfers:
            if not transfers[0].event.done:
                if (
                    len(transfers) < 2
                    or wanted + sum(t.pinned.nbytes for t in transfers) <= MAX_IN_FLIGHT_BYTES
                ):
                    return
                transfers[0].event.synchronize()
            transfers.popleft()
