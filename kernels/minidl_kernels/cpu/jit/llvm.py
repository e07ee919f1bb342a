"""Vector instructions, written as LLVM IR. The intrinsics in `simd.py` are built from these."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from minidl_kernels.cpu.jit import target

Value = Any  # of the function being compiled
I32, I64 = ir.IntType(32), ir.IntType(64)


class VectorBuilder:
    """Emits operations on full-width vectors of one float type."""

    def __init__(self, builder: Any, dtype: Any) -> None:
        self.builder, self.bits = builder, dtype.bitwidth
        self.lanes = target.VECTOR_BYTES * 8 // self.bits
        self.type = self.vector_of(ir.FloatType() if self.bits == 32 else ir.DoubleType())

    def vector_of(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    def constant(self, number: float, ir_type: Any = None) -> Value:
        ir_type = ir_type or self.type
        return ir_type([ir_type.element(number)] * self.lanes)

    def splat(self, scalar: Value) -> Value:
        zero = self.vector_of(scalar.type)(None)
        return self.shuffle(
            self.builder.insert_element(zero, scalar, I32(0)), zero, [0] * self.lanes
        )

    def shuffle(self, a: Value, b: Value, order: list[int]) -> Value:
        return self.builder.shuffle_vector(a, b, self.vector_of(I32)([I32(i) for i in order]))

    def reduce_lanes(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all the lanes into one number."""
        for gap in (self.lanes >> shift for shift in range(1, self.lanes.bit_length())):
            swapped = self.shuffle(vector, vector, [i ^ gap for i in range(self.lanes)])
            vector = combine(vector, swapped)
        return self.builder.extract_element(vector, I32(0))

    def call(self, name: str, *operands: Value) -> Value:
        return self._intrinsic(f"llvm.{name}.{_suffix(self.type)}", self.type, *operands)

    def _intrinsic(self, name: str, result: Any, *operands: Value) -> Value:
        ir_type = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, ir_type, name)
        return self.builder.call(function, operands)

    def prefix_mask(self, count: Value) -> Value:
        """True in the first `count` lanes."""
        indices = self.vector_of(I32)([I32(i) for i in range(self.lanes)])
        return self.builder.icmp_signed("<", indices, self.splat(self.builder.trunc(count, I32)))

    def address(self, pointer: Value, offset: Value | int) -> Value:
        return self.builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def load(self, pointer: Value, mask: Value = None) -> Value:
        """A vector of floats, from floats or integers. Lanes outside `mask` are 0, and unread."""
        ir_type = self.vector_of(pointer.type.pointee)
        pointer = self.builder.bitcast(pointer, ir_type.as_pointer())
        if mask is None:
            value = self.builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{_suffix(ir_type)}.p0"
            value = self._intrinsic(name, ir_type, pointer, I32(1), mask, ir_type(None))
        return value if ir_type == self.type else self.builder.uitofp(value, self.type)

    def store(self, pointer: Value, value: Value, mask: Value = None) -> None:
        ir_type = self.vector_of(pointer.type.pointee)
        if ir_type != self.type:
            value = self.builder.trunc(self.builder.fptosi(value, self.vector_of(I32)), ir_type)
        pointer = self.builder.bitcast(pointer, ir_type.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(ir_type)}.p0"
            self._intrinsic(name, ir.VoidType(), value, pointer, I32(1), mask)

    def prefetch(self, pointer: Value) -> None:
        pointer = self.builder.bitcast(pointer, ir.IntType(8).as_pointer())
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    @contextmanager
    def loop(self, stop: Value, step: int = 1) -> Iterator[Value]:
        """A loop from 0 that LLVM must not unroll: that would take time, and spill registers."""
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        options = ir.MDValue(module, [], name=str(len(module.metadata)))
        options.operands = options, hint
        with cgutils.for_range_slice(self.builder, I64(0), stop, I64(step)) as (index, _):
            yield index
            last = self.builder.block
        last.terminator.set_metadata("llvm.loop", options)

    def for_each_vector(self, count: Value, emit: Callable[[Value, Value], None]) -> None:
        """`emit(offset, None)` for each whole vector in `count`, and with a mask for the rest."""
        builder = self.builder
        whole = builder.and_(count, I64(-self.lanes))
        with self.loop(whole, self.lanes) as offset:
            emit(offset, None)
        with builder.if_then(builder.icmp_signed("<", whole, count)):
            emit(whole, self.prefix_mask(builder.sub(count, whole)))

    def full_or_masked(self, count: Value, emit: Callable[[Value], None]) -> None:
        """Emit both `emit(None)` and, for a `count` short of a vector, the slower `emit(mask)`."""
        is_full = self.builder.icmp_signed(">=", count, I64(self.lanes))
        with self.builder.if_else(is_full, likely=True) as (then, otherwise):
            with then:
                emit(None)
            with otherwise:
                emit(self.prefix_mask(count))


def _suffix(ir_type: Any) -> str:
    return f"v{ir_type.count}{ir_type.element.intrinsic_name}"
