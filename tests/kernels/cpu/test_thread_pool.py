"""Each share of a job is done exactly once, and before the next job starts."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from minidl_kernels.cpu.graph import CpuGraph
from minidl_kernels.cpu.jit import kernel, thread_pool

pytestmark = pytest.mark.parametrize("threads", [3, 8, 16])


@kernel
def pass_on(thread_id, num_threads, source, target, counts):
    """Each thread reads what its neighbour wrote in the job before."""
    target[thread_id] = source[(thread_id + 1) % num_threads] + 1
    counts[thread_id] += 1


def relay(threads, laps, between=lambda: None):
    a, b, counts = np.zeros((3, threads), np.int64)
    for _ in range(laps):
        pass_on(threads, a, b, counts)
        pass_on(threads, b, a, counts)
        between()
    assert a.tolist() == counts.tolist() == [2 * laps] * threads


def test_workers_that_are_spinning(threads):
    relay(threads, 1000)


def test_workers_that_have_gone_to_sleep(threads):
    relay(threads, 20, lambda: time.sleep(0.003))


def test_callers_with_different_thread_counts_take_turns(threads):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(relay, [threads, 2, threads - 1], [300] * 3))


def test_the_jobs_of_a_graph(threads):
    graph, (a, b, counts) = CpuGraph(), np.zeros((3, threads), np.int64)
    graph.add_fixed(a)
    with graph.recording():
        for _ in range(100):
            pass_on(threads, a, b, counts)
            pass_on(threads, b, a, counts)
    for _ in range(19):
        graph.launch()
    assert not graph.problem and a.tolist() == counts.tolist() == [4000] * threads


def test_a_signals_handler_may_launch_while_the_pool_is_held(threads):
    with thread_pool._pool.lock:
        assert thread_pool._pool.lock.acquire(timeout=1)
        thread_pool._pool.lock.release()
        relay(threads, 1)
