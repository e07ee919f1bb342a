"""The decorator that every Numba kernel goes through.

A kernel is a serial function, `kernel(me, team, *arguments)`, that does member `me`'s share of
the work. One parallel loop, compiled once, runs any kernel on every member of the team. That
compiles several times faster than a parallel loop in each kernel, and a forked process, which
must not touch its parent's threads, can do the same shares one after another.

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
WORTH_SHARING = 20_000  # cycles: waking the team takes a few microseconds

_OPTIONS = {"error_model": "numpy", "_nrt": False}

# For functions that kernels call: compiled on their own, or pasted into the one place that calls.
helper: Any = numba.njit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **_OPTIONS
)
inline: Any = numba.njit(inline="always")


class Static(NamedTuple):
    """An argument that is compiled in. Each distinct value is a kernel of its own."""

    value: Any


class StaticType(types.Dummy):
    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Static({value!r})")

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return "Static", (hash(self.name) % 2**63,)  # keeps symbol names short


register_model(StaticType)(models.OpaqueModel)


def team_for(cycles: float) -> int:
    """How many threads should share about this much work."""
    return threads.count() if cycles > WORTH_SHARING else 1


@helper
def share(me: int, team: int, count: int) -> tuple[int, int]:
    """Where one member's part of `count` items starts and stops."""
    return count * me // team, count * (me + 1) // team


class kernel:
    """Call the result as `f(team, *arguments)`. It compiles on first use with each set of types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, team: int, *arguments: Any) -> None:
        arrays = [x for x in arguments if type(x) is np.ndarray]
        _bind(self, team, *[x.dtype if type(x) is np.ndarray else x for x in arguments])(*arrays)

    def compile(self, kinds: tuple[Any, ...]) -> int:
        signature = types.void(types.int64, types.int64, *kinds)
        with thread_pool.compiling:
            if kinds not in self.compiled:
                compiler = partial(numba.cfunc, signature, **_OPTIONS)
                self.compiled[kinds] = compile_cached(compiler, self.function, str(signature))
        return int(self.compiled[kinds].address)


class Launch:
    """A kernel with all its arguments but the arrays, whose dtypes stand in for them.

    Several dtypes in a list, as the last argument, become a pointer to a tuple of arrays.
    """

    def __init__(self, function: kernel, team: int, *arguments: Any) -> None:
        self.team, self.address = team, function.compile(tuple(map(_numba_type, arguments)))
        self.slots, self.records = array("q", [0] * thread_pool.SLOTS), []
        self.holes = [i for i, x in enumerate(arguments) if isinstance(x, np.dtype)]
        self.table = len(arguments) - 1 if isinstance(arguments[-1], list) else None
        for i, x in enumerate(arguments):
            if isinstance(x, int):
                self.slots[i] = x
            elif isinstance(x, tuple) and not isinstance(x, Static):
                self.records.append(array("q", x))
                self.slots[i] = self.records[-1].buffer_info()[0]

    def __call__(self, *arrays: Any) -> None:
        slots = self.slots[:]
        try:
            addresses = [ctypes.addressof(_view(x)) for x in arrays]  # faster than x.ctypes
        except TypeError:
            addresses = [_read_only_address(x) for x in arrays]
        for hole, address in zip(self.holes, addresses):
            slots[hole] = address
        if self.table is not None:
            table = array("q", addresses[len(self.holes) :])
            slots[self.table] = table.buffer_info()[0]
        thread_pool.run(self.address, self.team, slots.buffer_info()[0])


_bind = lru_cache(maxsize=4096, typed=True)(Launch)
_view = (ctypes.c_char * 0).from_buffer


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
