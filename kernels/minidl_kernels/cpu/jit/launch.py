"""The decorator that every Numba kernel goes through.

A kernel is a serial function, `kernel(thread_id, num_threads, *arguments)`, that does one thread's
share of the work, as a CUDA kernel does. A launch is its address and a row of integers, which the
thread pool can run at once, or a graph can keep.

Inside a kernel, an array is a bare pointer to its first element, a named tuple of integers keeps
its fields, and a `Static` value is known to the compiler. Nothing is bounds-checked.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
from numba.core import types

from minidl_kernels.cpu.jit import thread_pool
from minidl_kernels.cpu.jit.decorators import Static, StaticType, compile_function
from minidl_kernels.cpu.jit.thread_pool import LENGTH, MAX_ARGUMENTS, SLOTS
from minidl_kernels.graph import recorder, recorders

TABLE = SLOTS + MAX_ARGUMENTS  # where in a job its table of further arrays starts


class kernel:
    """Call the result as `f(num_threads, *arguments)`. It compiles once for each set of types."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, num_threads: int, *arguments: Any, table: Sequence[Any] = ()) -> None:
        arrays = [x for x in arguments if type(x) is np.ndarray]
        types = [x.dtype if type(x) is np.ndarray else x for x in arguments]
        types += [Table([table[0].dtype])] if table else []
        launch_for(self, num_threads, *types)(*arrays, *table)


class Table(tuple[np.dtype[Any]]):
    """As a kernel's last argument: pointers to any number of further arrays, of this one type."""


class Launch:
    """A kernel with all its arguments but the arrays, whose dtypes stand in for them.

    Each argument is packed into a 64-bit slot once, so a call only fills in the arrays' addresses.
    """

    def __init__(self, function: kernel, num_threads: int, *arguments: Any) -> None:
        self.num_threads, self.structs = num_threads, []
        address = compiled(function.function, 0, 0, *arguments)
        self.job = array("q", [TABLE, address, num_threads] + [0] * MAX_ARGUMENTS)
        slots = list(enumerate(arguments, SLOTS))
        self.array_slots = [slot for slot, x in slots if isinstance(x, np.dtype)]
        self.table_slot = slots[-1][0] if isinstance(arguments[-1], Table) else None
        for slot, x in slots:
            if isinstance(x, int):
                self.job[slot] = x
            elif isinstance(x, tuple) and not isinstance(x, Static | Table):
                self.structs.append(array("q", x))
                self.job[slot] = self.structs[-1].buffer_info()[0]

    def __call__(self, *arrays: Any) -> None:
        job, addresses = self.job[:], [*map(address_of, arrays)]
        for slot, address in zip(self.array_slots, addresses):
            job[slot] = address
        if self.table_slot:
            job.extend(addresses[len(self.array_slots) :])
            job[LENGTH], job[self.table_slot] = len(job), job.buffer_info()[0] + 8 * TABLE
        if recorders and (graph := recorder()):
            graph.add_job(self, job, arrays)
        thread_pool.run(job.buffer_info()[0], 1, self.num_threads)


launch_for = lru_cache(maxsize=4096, typed=True)(Launch)
_word_at, _DATA = ctypes.c_int64.from_address, object.__basicsize__


def address_of(x: Any) -> int:
    """In NumPy's C API, an array's first field. Reading it is far quicker than `x.ctypes.data`."""
    if not (isinstance(x, np.ndarray) and x.flags.c_contiguous):
        raise TypeError("a kernel was handed something that is not a C-contiguous array")
    return _word_at(id(x) + _DATA).value


def compiled(function: Callable[..., None], *arguments: Any) -> int:
    """The address of its machine code for arguments like these, which a kernel can `call`."""
    return compile_function(function, *map(_numba_type, arguments))


def _numba_type(argument: Any) -> Any:
    if isinstance(argument, int):
        return types.int64
    if isinstance(argument, np.dtype):
        return types.CPointer(numba.from_dtype(argument))
    if isinstance(argument, Static):
        value = argument.value
        return types.literal(value) if type(value) is int else StaticType(value)
    if isinstance(argument, Table):
        return types.CPointer(_numba_type(argument[0]))
    return _record_type(argument._fields)


@cache
def _record_type(fields: tuple[str, ...]) -> Any:
    return numba.from_dtype(np.dtype([(name, np.int64) for name in fields]))
