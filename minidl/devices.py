"""Which back end computes for which device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from minidl_kernels import Backend, get_backend, threads

DEVICES = ("cpu", "cuda")
CPU_BACKENDS = ("cpu", "im2col", "reference")


class _Choice(threading.local):
    name = "cpu"


_choice = _Choice()


def backend_for(device: str) -> Backend:
    if device not in DEVICES:
        raise ValueError(f"unknown device {device!r}: choose from {DEVICES}")
    return get_backend(_choice.name if device == "cpu" else device)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Compute CPU tensors with "reference" (NumPy), "im2col" (plain Numba) or "cpu" (fastest)."""
    if name not in CPU_BACKENDS:
        raise ValueError(f"unknown back end {name!r}: choose from {CPU_BACKENDS}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def set_threads(count: int) -> None:
    """Set how many threads the CPU kernels use. The default is every core available."""
    threads.set_count(count)
