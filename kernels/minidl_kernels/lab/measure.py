"""Check a rung against the reference, then time it."""

import ctypes
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import Array, Backend, buffers, threads
from minidl_kernels.cuda.runtime.launch import uses_tf32
from minidl_kernels.lab import failures
from minidl_kernels.lab.problem import Arrays, Problem
from minidl_kernels.lab.rung import Rung, of_backend, on_host

TOLERANCE, TF32_TOLERANCE = 1e-4, 1e-3  # relative to the reference in float64
MIN_RUNS = 3
SETTLE_SECONDS = 0.2  # checking a result wakes BLAS's threads, which spin before they sleep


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


@contextmanager
def bound_threads() -> Iterator[None]:
    """Hold Numba, and every BLAS and OpenMP library that is loaded by now, to minidl's count."""
    import numba
    from threadpoolctl import threadpool_limits

    previous = numba.get_num_threads()
    numba.set_num_threads(min(threads.count(), numba.config.NUMBA_NUM_THREADS))
    try:
        with threadpool_limits(threads.count()):
            yield
    finally:
        numba.set_num_threads(previous)


def times_of(call: Callable[[], Any], backend: Backend, seconds: float) -> list[float]:
    time.sleep(SETTLE_SECONDS if seconds else 0)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < MIN_RUNS or time.perf_counter() < deadline:
        times.append(backend.seconds(call))
    return times


class Trial(NamedTuple):
    """Inputs, and the reference's result for them."""

    arrays: Arrays
    expected: Array


class WrongAnswer(Exception):
    pass


def random_trial(problem: Problem, pass_name: str, seed: int) -> Trial:
    arrays = problem.random_arrays(seed)
    exact = Arrays(*(array.astype(np.float64) for array in arrays))
    return Trial(arrays, of_backend("reference", problem, exact)[pass_name]())


def checked_error(result: Any, expected: Array, backend: Backend, when: str = "") -> float:
    """The relative error, if it is within the tolerance."""
    found = on_host(result)
    if found.shape != expected.shape:
        raise WrongAnswer(f"gave shape {found.shape}, not {expected.shape}{when}")
    error = float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1))
    allowed = TF32_TOLERANCE if backend.device != "cpu" and uses_tf32() else TOLERANCE
    if not error <= allowed:
        raise WrongAnswer(f"relative error {error:.1e}, above {allowed:.0e}{when}")
    return error


def measure(
    name: str,
    rung: Rung,
    problem: Problem,
    pass_name: str,
    trials: list[Trial],
    backend: Backend,
    seconds: float,
) -> Result | None:
    """None if the rung lacks this pass."""
    # Each rung gets copies, so that one which writes to its inputs spoils nothing for the next.
    arrays = Arrays(*(backend.upload(array, np.float32) for array in trials[0].arrays))
    if (call := rung(problem, arrays).get(pass_name)) is None:
        return None
    outputs = []
    with bound_threads():
        first = backend.seconds(lambda: outputs.append(call()))
    error = checked_error(outputs.pop(), trials[0].expected, backend)
    with bound_threads():  # anew, since the first call may have loaded a library
        scratch, times = scratch_bytes(call), times_of(call, backend, seconds)
    # New values in the same arrays expose a kernel that keeps an answer, or its packed weights.
    for array, values in zip(arrays, trials[1].arrays):
        backend.overwrite(array, values)
    with bound_threads():
        again = rung(problem, arrays)[pass_name]()
    checked_error(again, trials[1].expected, backend, ", once its inputs changed")
    low, median, high = map(float, np.percentile(times, [25, 50, 75]))
    timing = max(first - median, 0), median, (high - low) / median, len(times)
    return Result(name, "ok", "", error, *timing, problem.flops / median / 1e9, scratch)


def measure_rungs(
    problem: Problem, pass_name: str, rungs: dict[str, Rung], backend: Backend, seconds: float
) -> Iterator[Result]:
    """Each rung's result for one pass."""
    pass_name = problem.kernel_for(pass_name)
    trials = [random_trial(problem, pass_name, seed) for seed in (0, 1)]
    for name, rung in rungs.items():
        try:
            if result := measure(name, rung, problem, pass_name, trials, backend, seconds):
                yield result
        except WrongAnswer as error:
            yield Result(name, "wrong", str(error))
        except Exception as error:  # a user's kernel can raise anything
            if failures.is_refusal(error):
                yield Result(name, "unsupported", str(error))
            else:
                yield Result(name, "failed", failures.in_full(error))
