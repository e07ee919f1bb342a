"""Which back end computes for which device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from numpy.typing import DTypeLike

from minidl_kernels import Array, Backend, get_backend, threads

DEVICES = ("cpu", "cuda")
CPU_BACKENDS = ("cpu", "im2col", "reference")


class _Choice(threading.local):
    name = "cpu"


_choice = _Choice()


def backend_for(device: str) -> Backend:
    if device == "cpu":
        return get_backend(_choice.name)
    if device not in DEVICES:
        raise ValueError(f"unknown device {device!r}: choose from {DEVICES}")
    return get_backend(device)


def transfer(x: Array, source: Backend, target: Backend, dtype: DTypeLike) -> Array:
    """A copy, by way of the host only if the devices differ."""
    return target.upload(x if source.device == target.device else source.download(x), dtype)


def set_backend(name: str) -> None:
    """Compute CPU tensors with "reference" (NumPy), "im2col" (plain Numba) or "cpu" (fastest)."""
    if name not in CPU_BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose from {CPU_BACKENDS}")
    _choice.name = name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """`set_backend`, for the length of a `with` block. Both hold for the calling thread only."""
    previous = _choice.name
    set_backend(name)
    try:
        yield
    finally:
        _choice.name = previous


def set_threads(count: int) -> None:
    """Set how many threads the CPU kernels use. The default is every core available."""
    threads.set_count(count)
