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

MAX_ARGUMENTS = 24  # of a kernel, after its thread index and thread count

# An idle OpenMP thread spins for about 6 ms before it sleeps. If another program then takes one
# core, every kernel waits that long for its turn. This shorter spin still outlasts the Python
# code between two kernels.
SPIN_COUNT = "15000"

compile_lock = threading.RLock()
_launch_lock = threading.Lock()
_forked = False
_loops: dict[bool, Any] = {}


def run(address: int, num_threads: int, slots: int) -> None:
    """Call `kernel(thread_id, num_threads, *slots)` for every `thread_id`."""
    parallel = num_threads > 1 and not _forked
    loop = _loops.get(parallel) or _compile(parallel)
    if not parallel:
        loop(address, num_threads, slots)
    elif num_threads >= numba.config.NUMBA_NUM_THREADS:
        with _launch_lock:
            loop(address, num_threads, slots)
    else:
        with _launch_lock:
            previous = numba.get_num_threads()
            numba.set_num_threads(num_threads)  # or the rest would wake too
            try:
                loop(address, num_threads, slots)
            finally:
                numba.set_num_threads(previous)


def _serial_loop(address: int, num_threads: int, slots: int) -> None:
    for thread_id in range(num_threads):
        _call(address, thread_id, num_threads, slots)


def _parallel_loop(address: int, num_threads: int, slots: int) -> None:
    for thread_id in numba.prange(num_threads):
        _call(address, thread_id, num_threads, slots)


def _compile(parallel: bool) -> Any:
    compiler = partial(numba.njit, "void(int64, int64, int64)", nogil=True, parallel=parallel)
    with compile_lock:
        if parallel and not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys():
            os.environ["GOMP_SPINCOUNT"] = SPIN_COUNT  # read once, as the threads start
            try:
                numba.get_num_threads()
            finally:
                del os.environ["GOMP_SPINCOUNT"]
        _loops[parallel] = compile_cached(
            compiler, _parallel_loop if parallel else _serial_loop, ()
        )
    return _loops[parallel]


@intrinsic
def _call(_: Any, address: Any, thread_id: Any, num_threads: Any, slots: Any) -> Any:
    """Call a kernel with all the slots: C's calling conventions ignore surplus arguments."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = builder.inttoptr(args[3], I64.as_pointer())
        values = [builder.load(builder.gep(data, [I64(i)])) for i in range(MAX_ARGUMENTS)]
        pointer = ir.FunctionType(ir.VoidType(), [I64] * (2 + MAX_ARGUMENTS)).as_pointer()
        saved = _flush_subnormals(builder) if target.X86 else None
        builder.call(builder.inttoptr(args[0], pointer), [args[1], args[2], *values])
        if saved:
            _mxcsr_instruction(builder, "ldmxcsr", saved)

    return types.void(*[types.int64] * 4), emit


def _flush_subnormals(builder: Any) -> Any:
    """Treat floats under 1e-38 as zero: x86 computes with them up to a hundred times slower."""
    saved, changed = (cgutils.alloca_once(builder, I32) for _ in range(2))
    _mxcsr_instruction(builder, "stmxcsr", saved)
    builder.store(builder.or_(builder.load(saved), I32(0x8040)), changed)  # the FTZ and DAZ bits
    _mxcsr_instruction(builder, "ldmxcsr", changed)
    return saved


def _mxcsr_instruction(builder: Any, instruction: str, slot: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [slot.type])
    name = f"llvm.x86.sse.{instruction}"
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [slot])


def _after_fork() -> None:
    """The parent's threads do not exist here, and OpenMP would kill a child that used them."""
    global compile_lock, _forked
    compile_lock, _forked = threading.RLock(), True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(  # a child must not inherit a compiler that is half-way through a kernel
        before=lambda: compile_lock.acquire(),
        after_in_parent=lambda: compile_lock.release(),
        after_in_child=_after_fork,
    )
