"""The decorator that every Numba kernel goes through.

A kernel is a serial function, `kernel(me, team, *arguments)`, that does member `me`'s share of
the work. One parallel loop, compiled once, runs any kernel on every member of the team. That
compiles several times faster than a parallel loop in each kernel, and a forked process, which
must not touch its parent's threads, can do the same shares one after another.

Inside a kernel, an array is a bare pointer to its first element, a tuple of arrays is a pointer
to a tuple of pointers, a named tuple of integers keeps its fields, and a `Static` value is known
to the compiler. Nothing is bounds-checked.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, register_model

from minidl_kernels import threads
from minidl_kernels.cpu import target
from minidl_kernels.cpu.caching import compile_cached

Pointer = Any
SLOTS = 24  # the most arguments that a kernel can take
WORTH_SHARING = 40_000  # cycles: waking the team takes a few microseconds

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
        kinds: list[Any] = []
        slots, tables = [0] * SLOTS, []
        for i, value in enumerate(arguments):
            kind: Any = type(value)
            if kind is int or kind is bool:
                kind, slots[i] = int, value
            elif kind is np.ndarray:
                kind, slots[i] = value.dtype, _address(value)
            elif kind is Static:
                kind = value
            elif kind is tuple:
                tables.append(np.array([_address(array) for array in value], np.int64))
                kind, slots[i] = [array.dtype for array in value], _address(tables[-1])
                kind = tuple(kind)
            else:
                tables.append(_fields(value))
                slots[i] = _address(tables[-1])
            kinds.append(kind)
        key = tuple(kinds)
        compiled = self.compiled.get(key) or self.compile(key)
        _pool.run(compiled.address, team, np.array(slots, np.int64))

    def compile(self, kinds: tuple[Any, ...]) -> Any:
        signature = types.void(types.int64, types.int64, *map(_numba_type, kinds))
        with _pool.compiling:
            if kinds not in self.compiled:
                compiler = partial(numba.cfunc, signature, **_OPTIONS)
                self.compiled[kinds] = compile_cached(compiler, self.function, str(signature))
        return self.compiled[kinds]


def _address(array: Any, view: Any = ctypes.c_char * 0) -> int:
    try:
        return ctypes.addressof(view.from_buffer(array))  # three times as fast as array.ctypes
    except TypeError:
        if not array.flags.c_contiguous:
            raise TypeError("a kernel was handed an array that is not C-contiguous") from None
        return int(array.ctypes.data)  # read-only


@lru_cache(maxsize=4096)
def _fields(record: tuple[int, ...]) -> Any:
    return np.array(record, np.int64)


def _numba_type(kind: Any) -> Any:
    if kind is int:
        return types.int64
    if isinstance(kind, np.dtype):
        return types.CPointer(numba.from_dtype(kind))
    if isinstance(kind, Static):
        return types.literal(kind.value) if type(kind.value) is int else StaticType(kind.value)
    if isinstance(kind, tuple):
        return types.CPointer(types.Tuple([_numba_type(dtype) for dtype in kind]))
    return numba.from_dtype(np.dtype([(name, np.int64) for name in kind._fields]))


@intrinsic
def _call(_: Any, address: Any, me: Any, team: Any, slots: Any) -> Any:
    """Call a kernel with all the slots: C's calling conventions ignore surplus arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(64)
        data = context.make_array(slots)(context, builder, args[3]).data
        values = [builder.load(builder.gep(data, [word(i)])) for i in range(SLOTS)]
        pointer = ir.FunctionType(ir.VoidType(), [word] * (2 + SLOTS)).as_pointer()
        saved = _flush_subnormals(builder) if target.X86 else None
        builder.call(builder.inttoptr(args[0], pointer), [args[1], args[2], *values])
        if saved:
            _control_register(builder, "ldmxcsr", saved)

    return types.void(types.int64, types.int64, types.int64, slots), emit


def _flush_subnormals(builder: Any) -> Any:
    """Treat floats under 1e-38 as zero, which x86 computes up to a hundred times faster."""
    saved, changed = (cgutils.alloca_once(builder, ir.IntType(32)) for _ in range(2))
    _control_register(builder, "stmxcsr", saved)
    builder.store(builder.or_(builder.load(saved), ir.IntType(32)(0x8040)), changed)
    _control_register(builder, "ldmxcsr", changed)
    return saved


def _control_register(builder: Any, instruction: str, slot: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [slot.type])
    name = f"llvm.x86.sse.{instruction}"
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [slot])


def _in_turn(address: int, team: int, slots: Any) -> None:
    for me in range(team):
        _call(address, me, team, slots)


def _together(address: int, team: int, slots: Any) -> None:
    for me in numba.prange(team):
        _call(address, me, team, slots)


class _Pool:
    """Numba's threads. They start on first use, and serve one caller at a time."""

    def __init__(self) -> None:
        self.running, self.compiling, self.forked = threading.Lock(), threading.RLock(), False
        self.loops: dict[bool, Any] = {}

    def run(self, address: int, team: int, slots: Any) -> None:
        parallel = team > 1 and not self.forked
        loop = self.loops.get(parallel) or self.compile(parallel)
        if not parallel:
            loop(address, team, slots)
            return
        with self.running:
            if team >= numba.config.NUMBA_NUM_THREADS:
                loop(address, team, slots)
                return
            usual = numba.get_num_threads()
            numba.set_num_threads(team)  # or the rest would wake, and spin
            try:
                loop(address, team, slots)
            finally:
                numba.set_num_threads(usual)

    def compile(self, parallel: bool) -> Any:
        signature = types.void(types.int64, types.int64, types.int64[::1])
        compiler = partial(numba.njit, signature, nogil=True, parallel=parallel)
        with self.compiling:
            self.loops[parallel] = compile_cached(compiler, _together if parallel else _in_turn, ())
        return self.loops[parallel]

    def after_fork(self) -> None:
        self.compiling, self.forked = threading.RLock(), True


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(  # a child must not inherit a compiler that is half-way through a kernel
        before=lambda: _pool.compiling.acquire(),
        after_in_parent=lambda: _pool.compiling.release(),
        after_in_child=_pool.after_fork,
    )
