"""Vector instructions, as the intrinsics in this package hand them to LLVM."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from minidl_kernels.cpu.jit import target

Value = Any  # of the function being compiled
I32, I64 = ir.IntType(32), ir.IntType(64)


class Vectors:
    """Emits operations on full-width vectors of one float type."""

    def __init__(self, builder: Any, dtype: Any) -> None:
        self.builder, self.bits = builder, dtype.bitwidth
        self.lanes = target.VECTOR_BYTES * 8 // self.bits
        self.type = self.of(ir.FloatType() if self.bits == 32 else ir.DoubleType())

    def of(self, element: Any) -> Any:
        return ir.VectorType(element, self.lanes)

    def constant(self, number: float, kind: Any = None) -> Value:
        kind = kind or self.type
        return kind([kind.element(number)] * self.lanes)

    def splat(self, scalar: Value) -> Value:
        blank = self.of(scalar.type)(None)
        return self.shuffle(
            self.builder.insert_element(blank, scalar, I32(0)), blank, [0] * self.lanes
        )

    def shuffle(self, a: Value, b: Value, order: list[int]) -> Value:
        return self.builder.shuffle_vector(a, b, self.of(I32)([I32(i) for i in order]))

    def fold(self, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all the lanes into one number."""
        for gap in (self.lanes >> shift for shift in range(1, self.lanes.bit_length())):
            partners = self.shuffle(vector, vector, [i ^ gap for i in range(self.lanes)])
            vector = combine(vector, partners)
        return self.builder.extract_element(vector, I32(0))

    def call(self, name: str, *operands: Value) -> Value:
        return self._intrinsic(f"llvm.{name}.{_suffix(self.type)}", self.type, *operands)

    def _intrinsic(self, name: str, result: Any, *operands: Value) -> Value:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, kind, name)
        return self.builder.call(function, operands)

    def lanes_below(self, count: Value) -> Value:
        numbers = self.of(I32)([I32(i) for i in range(self.lanes)])
        return self.builder.icmp_signed("<", numbers, self.splat(self.builder.trunc(count, I32)))

    def address(self, pointer: Value, offset: Value | int) -> Value:
        return self.builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    def load(self, pointer: Value, mask: Value = None) -> Value:
        """A vector of floats, from floats or integers. Lanes outside `mask` are 0, and unread."""
        kind = self.of(pointer.type.pointee)
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        if mask is None:
            value = self.builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{_suffix(kind)}.p0"
            value = self._intrinsic(name, kind, pointer, I32(1), mask, kind(None))
        return value if kind == self.type else self.builder.uitofp(value, self.type)

    def store(self, pointer: Value, value: Value, mask: Value = None) -> None:
        kind = self.of(pointer.type.pointee)
        if kind != self.type:
            value = self.builder.trunc(self.builder.fptosi(value, self.of(I32)), kind)
        pointer = self.builder.bitcast(pointer, kind.as_pointer())
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            name = f"llvm.masked.store.{_suffix(kind)}.p0"
            self._intrinsic(name, ir.VoidType(), value, pointer, I32(1), mask)

    def prefetch(self, pointer: Value) -> None:
        pointer = self.builder.bitcast(pointer, ir.IntType(8).as_pointer())
        self._intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))

    def whole_or_masked(self, count: Value, emit: Callable[[Value], None]) -> None:
        """Masks are slow, so use one only when fewer than all lanes count."""
        whole = self.builder.icmp_signed(">=", count, I64(self.lanes))
        with self.builder.if_else(whole, likely=True) as (then, otherwise):
            with then:
                emit(None)
            with otherwise:
                emit(self.lanes_below(count))


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"
