"""The decorator that every Numba kernel goes through.

A kernel is a serial function, `kernel(thread_id, num_threads, *arguments)`, that does one thread's
share of the work, as a CUDA kernel does. One parallel loop, compiled once, runs any kernel on every
thread. That compiles several times faster than a parallel loop in each kernel, and a forked
process, which must not touch its parent's threads, can do the same shares one after another.

Inside a kernel, an array is a bare pointer to its first element, a named tuple of integers keeps
its fields, and a `Static` value is known to the compiler. Nothing is bounds-checked.
"""

import ctypes
from array import array
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core import types
from numba.extending import models, register_model

from minidl_kernels import threads
from minidl_kernels.cpu.jit import thread_pool
from minidl_kernels.cpu.jit.caching import compile_cached

Pointer = Any
MIN_PARALLEL_CYCLES = 20_000  # waking the threads takes a few microseconds

_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For functions that kernels call. Neither leaves a call in the machine code. A `helper` is compiled
# once and inlined by LLVM. An `inline` function is pasted into each caller before types are
# inferred, so its constant arguments stay constants, but each use is compiled anew.
helper: Any = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)
inline: Any = numba.njit(inline="always")


class Static(NamedTuple):
    """An argument that is compiled in. Each distinct value is a kernel of its own."""

    value: Any


class StaticType(types.Dummy):
    """A Numba type that carries a `Static` value, so that an intrinsic can read it."""

    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static({value!r})")

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return "Static", (hash(self.name) % 2**63,)  # keeps symbol names short


register_model(StaticType)(models.OpaqueModel)


def team_for(cycles: float) -> int:
    """The thread count (in OpenMP's words, the team size) for about this much work."""
    return threads.count() if cycles > MIN_PARALLEL_CYCLES else 1


@helper
def share(thread_id: int, num_threads: int, count: int) -> tuple[int, int]:
    """Where one thread's part of `count` items starts and stops."""
    return count * thread_id // num_threads, count * (thread_id + 1) // num_threads


class kernel:
    """Call the result as `f(num_threads, *arguments)`. It compiles once for each set of types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, num_threads: int, *arguments: Any) -> None:
        arrays = [x for x in arguments if type(x) is np.ndarray]
        _cached_launch(
            self, num_threads, *[x.dtype if type(x) is np.ndarray else x for x in arguments]
        )(*arrays)

    def compile(self, arg_types: tuple[Any, ...]) -> int:
        signature = types.void(types.int64, types.int64, *arg_types)
        with thread_pool.compile_lock:
            if arg_types not in self.compiled:
                compiler = partial(numba.cfunc, signature, **_OPTIONS)
                self.compiled[arg_types] = compile_cached(compiler, self.function, str(signature))
        return int(self.compiled[arg_types].address)


class Launch:
    """A kernel with all its arguments but the arrays, whose dtypes stand in for them.

    Each argument is packed into a 64-bit slot once, so a call only fills in the arrays' addresses.
    A list of dtypes, as the last argument, becomes a pointer to a tuple of arrays.
    """

    def __init__(self, function: kernel, num_threads: int, *arguments: Any) -> None:
        self.num_threads = num_threads
        self.address = function.compile(tuple(map(_numba_type, arguments)))
        self.slots, self.structs = array("q", [0] * thread_pool.MAX_ARGUMENTS), []
        self.array_slots = [i for i, x in enumerate(arguments) if isinstance(x, np.dtype)]
        self.table_slot = len(arguments) - 1 if isinstance(arguments[-1], list) else None
        for i, x in enumerate(arguments):
            if isinstance(x, int):
                self.slots[i] = x
            elif isinstance(x, tuple) and not isinstance(x, Static):
                self.structs.append(array("q", x))
                self.slots[i] = self.structs[-1].buffer_info()[0]

    def __call__(self, *arrays: Any) -> None:
        slots = self.slots[:]
        try:
            addresses = [ctypes.addressof(_as_ctypes(x)) for x in arrays]  # faster than x.ctypes
        except TypeError:
            addresses = [_read_only_address(x) for x in arrays]
        for slot, address in zip(self.array_slots, addresses):
            slots[slot] = address
        if self.table_slot is not None:
            table = array("q", addresses[len(self.array_slots) :])
            slots[self.table_slot] = table.buffer_info()[0]
        thread_pool.run(self.address, self.num_threads, slots.buffer_info()[0])


_cached_launch = lru_cache(maxsize=4096, typed=True)(Launch)
_as_ctypes = (ctypes.c_char * 0).from_buffer


def _read_only_address(x: Any) -> int:
    if not x.flags.c_contiguous:
        raise TypeError("a kernel was handed an array that is not C-contiguous")
    return int(x.ctypes.data)


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, int):
        return types.int64
    if isinstance(argument, np.dtype):
        return types.CPointer(numba.from_dtype(argument))
    if isinstance(argument, Static):
        value = argument.value
        return types.literal(value) if type(value) is int else StaticType(value)
    if isinstance(argument, list):
        return types.CPointer(types.Tuple([_numba_type(dtype) for dtype in argument]))
    return _record_type(argument._fields)


@cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return numba.from_dtype(np.dtype([(name, np.int64) for name in fields]))
