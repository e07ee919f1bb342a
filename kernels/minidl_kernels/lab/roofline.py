"""The two limits on any kernel, arithmetic and memory."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import Array, Backend, buffers
from minidl_kernels.lab.measure import times_of

STREAM_FLOATS = 1 << 25  # 128 MB, more than a cache holds


class Limits(NamedTuple):
    gflops: float
    gigabytes_per_second: float  # read plus written


def _doubled(x: Any) -> Any:
    return x + x


def _arithmetic(backend: Backend) -> tuple[Callable[[], object], int]:
    if backend.device == "cpu":
        from minidl_kernels.lab import peak

        return peak.workload()
    square = backend.full((4096, 4096), 1, np.float32)  # cuBLAS keeps a GPU full with this
    return lambda: square @ square, 2 * len(square) ** 3


def measure_limits(backend: Backend, seconds: float) -> Limits:
    def best_rate(call: Callable[[], object], amount: int) -> float:
        call()  # compiles it
        return amount / min(times_of(call, backend, seconds)) / 1e9

    def bandwidth(large: Array) -> float:
        return best_rate(lambda: backend.map(_doubled, large), 2 * large.nbytes)

    gflops = best_rate(*_arithmetic(backend))
    limits = Limits(gflops, bandwidth(backend.full((STREAM_FLOATS,), 1, np.float32)))
    buffers.release()
    return limits
