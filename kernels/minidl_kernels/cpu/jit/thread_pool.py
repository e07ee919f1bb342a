"""Run a list of compiled kernels on several threads, with a barrier after each.

The caller posts a job in each worker's mailbox, does the first share itself, and then takes back
any share that nobody has started. So it never waits for a worker that is asleep or has no core.
Whoever waits spins for a moment, and then sleeps on a lock, which frees the core for others.

The workers are threads of the operating system that never enter Python. Numba's own threads are
not used: where it has no OpenMP, as on a Mac, starting them takes longer than most kernels do.
"""

import ctypes
import os
import threading
from array import array
from typing import Any

from numba.core import types

from minidl_kernels.cpu.jit import caching
from minidl_kernels.cpu.jit.decorators import compile_function, helper
from minidl_kernels.cpu.jit.native import (
    atomic_load,
    call,
    compare_and_swap,
    exchange,
    kernel_caller,
    pause,
    words_at,
)
from minidl_kernels.cpu.jit.simd import at

# A job is a row of 64-bit words: these three, a slot for each argument, and any that it points to.
LENGTH, KERNEL, NUM_THREADS, SLOTS = range(4)
MAX_ARGUMENTS = 24  # of a kernel, after its thread index and thread count

# A mailbox is a row of words too. Its first holds a state, or else the address of a job.
STATE, THREAD_ID, WORKER_LOCK, CALLER_LOCK, ACQUIRE, RELEASE = range(6)
IDLE, BUSY = 0, 2
ASLEEP = 1  # added to a state by a thread that sleeps until it changes
MAILBOX_BYTES = 256  # no two share a cache line

SPINS = 8000  # a few tenths of a millisecond, which outlasts the Python between two kernels

_call_kernel = kernel_caller(MAX_ARGUMENTS)


@helper
def _wait_while(mailbox: Any, state: int, lock: int) -> None:
    for _ in range(SPINS):
        if atomic_load(mailbox) != state:
            return
        pause()
    if compare_and_swap(mailbox, state, state + ASLEEP):
        call(mailbox[ACQUIRE], lock, 1)


@helper
def _post(mailbox: Any, state: int, lock: int) -> None:
    if exchange(mailbox, state) & ASLEEP:
        call(mailbox[RELEASE], lock)


@helper
def _do_share(job: Any, thread_id: int) -> None:
    _call_kernel(job[KERNEL], thread_id, job[NUM_THREADS], at(job, SLOTS))


def _work(mailbox: Any) -> None:
    while True:
        _wait_while(mailbox, IDLE, mailbox[WORKER_LOCK])
        job = atomic_load(mailbox)
        if job != IDLE and compare_and_swap(mailbox, job, BUSY):
            _do_share(words_at(job), mailbox[THREAD_ID])
            _post(mailbox, IDLE, mailbox[CALLER_LOCK])


def _run_jobs(address: int, count: int, mailboxes: Any) -> None:
    for _ in range(count):
        job = words_at(address)
        for i in range(job[NUM_THREADS] - 1):
            _post(words_at(mailboxes[i]), address, words_at(mailboxes[i])[WORKER_LOCK])
        for i in range(job[NUM_THREADS]):
            if i == 0 or compare_and_swap(words_at(mailboxes[i - 1]), address, IDLE):
                _do_share(job, i)
        for i in range(job[NUM_THREADS] - 1):
            _wait_while(words_at(mailboxes[i]), BUSY, words_at(mailboxes[i])[CALLER_LOCK])
        address += 8 * job[LENGTH]


def _python_api(name: str, *argument_types: Any) -> Any:
    """Python's C interface has threads and locks that work alike on every system."""
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, *argument_types)((name, ctypes.pythonapi))


class _Pool:
    """It serves one thread at a time. A signal's handler may call it while the lock is held."""

    def __init__(self) -> None:
        self.lock, self.mailboxes, self.run_jobs = threading.RLock(), array("q"), None

    def grow(self, num_threads: int) -> None:
        pointer = types.CPointer(types.int64)
        runner = compile_function(_run_jobs, types.int64, types.int64, pointer)
        self.run_jobs = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(runner)  # type: ignore[assignment]
        while len(self.mailboxes) < num_threads - 1:
            work, mailbox = compile_function(_work, pointer), _new_mailbox(len(self.mailboxes) + 1)
            # If no thread can be started, the caller takes its shares back.
            _python_api("PyThread_start_new_thread", *[ctypes.c_void_p] * 2)(work, mailbox)
            self.mailboxes.append(mailbox)


def _new_mailbox(thread_id: int) -> int:
    """It is never freed, since its worker never ends."""
    address: int = _python_api("PyMem_RawMalloc", ctypes.c_size_t)(MAILBOX_BYTES)
    locks = [_python_api("PyThread_allocate_lock")() for _ in range(2)]
    acquire = _python_api("PyThread_acquire_lock", ctypes.c_void_p, ctypes.c_int)
    for lock in locks:
        acquire(lock, 1)
    functions = acquire, _python_api("PyThread_release_lock")
    words: list[Any] = [IDLE, thread_id, *locks]
    words += [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    (ctypes.c_int64 * len(words)).from_address(address)[:] = words
    return address


_pool = _Pool()


def run(address: int, count: int, num_threads: int) -> None:
    """Do the `count` jobs that lie at this address, none of which has more than `num_threads`."""
    pool = _pool
    with pool.lock:
        if pool.run_jobs is None or len(pool.mailboxes) < num_threads - 1:
            pool.grow(num_threads)
        pool.run_jobs(address, count, pool.mailboxes.buffer_info()[0])  # type: ignore[misc]


def _after_fork() -> None:
    """The parent's workers do not exist here."""
    global _pool
    _pool, caching.lock = _Pool(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(  # a child must not inherit a compiler that is half-way through a kernel
        before=lambda: caching.lock.acquire(),
        after_in_parent=lambda: caching.lock.release(),
        after_in_child=_after_fork,
    )
