"""Check a rung against the reference, then time it."""

import ctypes
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl_kernels import Array, Backend, buffers
from minidl_kernels.cuda.launch import uses_tf32
from minidl_kernels.lab.ladder import Rung, of_backend, on_host
from minidl_kernels.lab.problem import Arrays, Problem

TOLERANCE, TF32_TOLERANCE = 1e-4, 1e-3  # relative to the reference in float64
LEAST_RUNS = 3
SETTLE = 0.2  # seconds. BLAS's threads, which checking a result wakes, spin before they sleep


@dataclass(frozen=True)
class Result:
    """One pass on one rung. It has times only if its status is "ok"."""

    rung: str
    status: str  # "ok", "wrong", "failed" or "unsupported"
    note: str = ""
    error: float | None = None
    compile_seconds: float | None = None  # how much longer the first call took
    median_seconds: float | None = None
    spread: float | None = None  # the interquartile range, as a share of the median
    runs: int = 0
    gflops: float | None = None
    scratch_bytes: int | None = None


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks as our buffer pool does, so that no rung pays page faults."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def scratch_bytes(call: Callable[[], Any]) -> int | None:
    """The most memory that a call holds beyond its result, if it allocates where Python can see."""
    buffers.release()
    tracemalloc.start()
    try:
        result = call()
        buffers.release()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak - kept if isinstance(result, np.ndarray) and kept >= result.nbytes else None


def times_of(call: Callable[[], Any], backend: Backend, seconds: float) -> list[float]:
    time.sleep(SETTLE if seconds else 0)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < LEAST_RUNS or time.perf_counter() < deadline:
        times.append(backend.seconds(call))
    return times


def measure(
    rung: str,
    call: Callable[[], Any],
    expected: Array,
    flops: int,
    backend: Backend,
    seconds: float,
) -> Result:
    outputs = []
    first = backend.seconds(lambda: outputs.append(call()))
    found = on_host(outputs.pop())
    if found.shape != expected.shape:
        return Result(rung, "wrong", f"gave shape {found.shape}, not {expected.shape}")
    error = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
    allowed = TF32_TOLERANCE if backend.device != "cpu" and uses_tf32() else TOLERANCE
    if not error <= allowed:
        return Result(rung, "wrong", f"relative error {error:.1e}, above {allowed:.0e}")
    scratch = scratch_bytes(call)
    times = times_of(call, backend, seconds)
    low, median, high = map(float, np.percentile(times, [25, 50, 75]))
    timing = max(first - median, 0), median, (high - low) / median, len(times)
    return Result(rung, "ok", "", error, *timing, flops / median / 1e9, scratch)


def climb(
    problem: Problem, which: str, rungs: dict[str, Rung], backend: Backend, seconds: float
) -> Iterator[Result]:
    """Each rung's result for the pass `which`."""
    drawn = problem.draw()
    exact = Arrays(*(array.astype(np.float64) for array in drawn))
    expected = of_backend("reference", problem, exact)[which]()
    for name, rung in rungs.items():
        # Each rung gets copies, so that one which writes to its inputs spoils nothing for the next.
        arrays = Arrays(*(backend.upload(array, np.float32) for array in drawn))
        try:
            if call := rung(problem, arrays).get(which):
                yield measure(name, call, expected, problem.flops, backend, seconds)
        except NotImplementedError as error:
            yield Result(name, "unsupported", str(error))
        except Exception as error:  # a user's kernel can raise anything
            yield Result(name, "failed", f"{type(error).__name__}: {error}".splitlines()[0])
