"""Run a compiled kernel on Numba's threads, which serve one caller at a time."""

import os
import threading
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels.cpu.jit import target
from minidl_kernels.cpu.jit.caching import compile_cached
from minidl_kernels.cpu.jit.llvm import I32, I64

SLOTS = 24  # the most arguments that a kernel can take

# An idle OpenMP thread spins for about 6 ms before it sleeps. If another program then takes one
# core, every kernel waits that long for its turn. This still spans the Python between two kernels.
SPINS = "15000"

compiling = threading.RLock()
_running = threading.Lock()
_forked = False
_loops: dict[bool, Any] = {}


def run(address: int, team: int, slots: int) -> None:
    """Call `kernel(me, team, *slots)` for every `me`."""
    parallel = team > 1 and not _forked
    loop = _loops.get(parallel) or _compile(parallel)
    if not parallel:
        loop(address, team, slots)
    elif team >= numba.config.NUMBA_NUM_THREADS:
        with _running:
            loop(address, team, slots)
    else:
        with _running:
            usual = numba.get_num_threads()
            numba.set_num_threads(team)  # or the rest would wake too
            try:
                loop(address, team, slots)
            finally:
                numba.set_num_threads(usual)


def _in_turn(address: int, team: int, slots: int) -> None:
    for me in range(team):
        _call(address, me, team, slots)


def _together(address: int, team: int, slots: int) -> None:
    for me in numba.prange(team):
        _call(address, me, team, slots)


def _compile(parallel: bool) -> Any:
    compiler = partial(numba.njit, "void(int64, int64, int64)", nogil=True, parallel=parallel)
    with compiling:
        if parallel and not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
            os.environ["GOMP_SPINCOUNT"] = SPINS  # read once, as the threads start
            try:
                numba.get_num_threads()
            finally:
                del os.environ["GOMP_SPINCOUNT"]
        _loops[parallel] = compile_cached(compiler, _together if parallel else _in_turn, ())
    return _loops[parallel]


@intrinsic
def _call(_: Any, address: Any, me: Any, team: Any, slots: Any) -> Any:
    """Call a kernel with all the slots: C's calling conventions ignore surplus arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = builder.inttoptr(args[3], I64.as_pointer())
        values = [builder.load(builder.gep(data, [I64(i)])) for i in range(SLOTS)]
        pointer = ir.FunctionType(ir.VoidType(), [I64] * (2 + SLOTS)).as_pointer()
        saved = _flush_subnormals(builder) if target.X86 else None
        builder.call(builder.inttoptr(args[0], pointer), [args[1], args[2], *values])
        if saved:
            _control_register(builder, "ldmxcsr", saved)

    return types.void(*[types.int64] * 4), emit


def _flush_subnormals(builder: Any) -> Any:
    """Treat floats under 1e-38 as zero, which x86 computes up to a hundred times faster."""
    saved, changed = (cgutils.alloca_once(builder, I32) for _ in range(2))
    _control_register(builder, "stmxcsr", saved)
    builder.store(builder.or_(builder.load(saved), I32(0x8040)), changed)
    _control_register(builder, "ldmxcsr", changed)
    return saved


def _control_register(builder: Any, instruction: str, slot: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [slot.type])
    name = f"llvm.x86.sse.{instruction}"
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [slot])


def _after_fork() -> None:
    """The parent's threads do not exist here, and OpenMP would kill a child that used them."""
    global compiling, _forked
    compiling, _forked = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(  # a child must not inherit a compiler that is half-way through a kernel
        before=lambda: compiling.acquire(),
        after_in_parent=lambda: compiling.release(),
        after_in_child=_after_fork,
    )
