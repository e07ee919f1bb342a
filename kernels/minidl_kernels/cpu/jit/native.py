"""What threads need and Numba lacks: atomic operations, and calls by address.

Every atomic operation is sequentially consistent, so whatever a thread wrote before one is seen by
a thread that has seen its effect, also on a CPU that orders memory weakly.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels.cpu.jit import target
from minidl_kernels.cpu.jit.llvm import I32, I64

INT = types.int64


@intrinsic
def atomic_load(_: Any, word: Any) -> Any:
    return INT(word), lambda _, builder, __, args: builder.load_atomic(args[0], "seq_cst", 8)


@intrinsic
def exchange(_: Any, word: Any, new: Any) -> Any:
    """Store `new`, and give what was there."""
    return INT(word, INT), lambda _, builder, __, args: builder.atomic_rmw("xchg", *args, "seq_cst")


@intrinsic
def compare_and_swap(_: Any, word: Any, old: Any, new: Any) -> Any:
    """Store `new` if `old` is there, and say whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*args, "seq_cst"), 1)

    return types.boolean(word, INT, INT), emit


@intrinsic
def pause(_: Any) -> Any:
    """Idle for some tens of cycles, in a loop that waits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if target.X86:
            _instruction(builder, "llvm.x86.sse2.pause")
        elif "+neon" in target.FEATURES:
            _instruction(builder, "llvm.aarch64.isb", I32(15))

    return types.void(), emit


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    """An address, as a pointer to integers."""
    pointer = I64.as_pointer()
    return types.CPointer(INT)(INT), lambda _, builder, __, args: builder.inttoptr(args[0], pointer)


@intrinsic
def call(_: Any, address: Any, *arguments: Any) -> Any:
    """Call the function at this address, which takes pointers and 64-bit integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call(builder, args[0], cgutils.unpack_tuple(builder, args[1]))

    return types.void(INT, types.StarArgTuple(tuple(map(types.unliteral, arguments)))), emit


def kernel_caller(slot_count: int) -> Any:
    @intrinsic
    def call_kernel(_: Any, address: Any, thread_id: Any, num_threads: Any, slots: Any) -> Any:
        """With all the slots: C's calling conventions ignore surplus arguments."""

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            values = [builder.load(builder.gep(args[3], [I64(i)])) for i in range(slot_count)]
            saved = _flush_subnormals(builder) if target.X86 else None
            _call(builder, args[0], [args[1], args[2], *values])
            if saved:
                _instruction(builder, "llvm.x86.sse.ldmxcsr", saved)

        return types.void(INT, INT, INT, slots), emit

    return call_kernel


def _call(builder: Any, address: Any, values: Any) -> None:
    pointer = ir.FunctionType(ir.VoidType(), [value.type for value in values]).as_pointer()
    builder.call(builder.inttoptr(address, pointer), values)


def _flush_subnormals(builder: Any) -> Any:
    """Treat floats under 1e-38 as zero: x86 computes with them up to a hundred times slower."""
    saved, changed = (cgutils.alloca_once(builder, I32) for _ in range(2))
    _instruction(builder, "llvm.x86.sse.stmxcsr", saved)
    builder.store(builder.or_(builder.load(saved), I32(0x8040)), changed)  # the FTZ and DAZ bits
    _instruction(builder, "llvm.x86.sse.ldmxcsr", changed)
    return saved


def _instruction(builder: Any, name: str, *operands: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)
