"""Keep an array of samples on the GPU, where a batch is gathered far faster than it can be sent."""

import weakref

import numpy as np

from minidl.core.tensor import Tensor
from minidl.data.pixels import Array
from minidl.runtime.devices import backend_for

MAX_MEMORY_FRACTION = 1 / 8  # of the free memory. Training needs the rest
CHUNK_BYTES = 64 << 20  # bytes sent at once, which bounds the pinned memory that they pass through

_copies: dict[tuple[int, str], Tensor] = {}


def on_device(samples: Array, device: str) -> Tensor | None:
    """A copy of a read-only array, which lasts as long as the array. None if there is no room."""
    if (base := samples.base) is not None and np.asarray(base).flags.writeable:
        return None  # it could change behind the copy's back
    key, backend = (id(samples), device), backend_for(device)
    if key not in _copies and 0 < samples.nbytes <= MAX_MEMORY_FRACTION * backend.free_bytes():
        copy = backend.empty(samples.shape, samples.dtype)
        step = max(1, CHUNK_BYTES // samples[0].nbytes)
        for start in range(0, len(samples), step):
            backend.overwrite(copy[start : start + step], samples[start : start + step])
        _copies[key] = Tensor.wrap(copy, device)
        weakref.finalize(samples, _copies.pop, key, None)
    return _copies.get(key)
