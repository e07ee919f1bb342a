"""Compile traced formulas into vector instructions."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from minidl_kernels.cpu.jit.llvm import I32, I64, Value, VectorBuilder
from minidl_kernels.cpu.jit.simd import Tile, vector_codegen
from minidl_kernels.interface import Formula
from minidl_kernels.special import erfc_formula, polynomial
from minidl_kernels.tracing import Program, trace

ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
LOGIC = {"bitwise_and": "and_", "bitwise_or": "or_", "invert": "not_"}
LLVM_INTRINSICS = {"absolute": "fabs", "sqrt": "sqrt", "exp": "exp", "log": "log"}


def emit_program(v: VectorBuilder, program: Program, inputs: Sequence[Value]) -> list[Value]:
    """Write a traced formula's instructions, and give the vectors that hold its results."""
    values: list[Value] = []
    for name, *operands in program.steps:
        if name == "input":
            values.append(inputs[operands[0]])
        elif name == "constant":
            values.append(v.constant(operands[0]))
        else:
            values.append(_emit_op(v, name, [values[i] for i in operands]))
    return [_as_float(v, values[i]) for i in program.results]


def estimate_cycles(program: Program) -> float:
    """Roughly what one vector of results costs."""
    slow = {"exp": 14, "log": 14, "tanh": 24, "erfc": 24, "divide": 4, "sqrt": 5}
    slow |= {"input": 0, "constant": 0}
    return sum(slow.get(step[0], 0.5) for step in program.steps)


def _emit_op(v: VectorBuilder, name: str, operands: list[Value]) -> Value:
    builder = v.builder
    if name in LOGIC:
        return getattr(builder, LOGIC[name])(*operands)
    floats = [_as_float(v, operand) for operand in operands]
    if name in ARITHMETIC:
        return getattr(builder, ARITHMETIC[name])(*floats, flags=["contract"])
    if name == "rounded_multiply":
        return builder.fmul(*floats)
    if name in COMPARISONS:
        return builder.fcmp_ordered(COMPARISONS[name], *floats)
    if name == "not_equal":
        return builder.fcmp_unordered("!=", *floats)
    if name == "where":
        return builder.select(builder.fcmp_unordered("!=", floats[0], v.constant(0)), *floats[1:])
    if name in ("exp", "log") and v.bits == 32:  # LLVM's own would call C, a lane at a time
        return (_exp if name == "exp" else _log)(v, *floats)
    if name in ("maximum", "minimum") and isinstance(floats[1], ir.Constant):  # one instruction
        beyond = builder.fcmp_ordered("<" if name == "maximum" else ">", *floats)
        return builder.select(beyond, floats[1], floats[0])
    if name in LLVM_INTRINSICS:
        return v.call(LLVM_INTRINSICS[name], *floats)
    formula = erfc_formula(v.bits) if name == "erfc" else DECOMPOSITIONS[name]
    return _emit_formula(v, formula, *floats)


def _as_float(v: VectorBuilder, value: Value) -> Value:
    """A comparison's result counts as 0 or 1."""
    return value if value.type == v.type else v.builder.uitofp(value, v.type)


def _emit_formula(v: VectorBuilder, formula: Formula, *inputs: Value) -> Value:
    return emit_program(v, trace(formula, len(inputs)), inputs)[0]


def _tanh(x: Any) -> Any:
    """Near 0 the quotient would cancel, so use the Taylor series there."""
    series = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
    return np.where(abs(x) < 0.125, x * polynomial(x * x, series), 1 - 2 / (np.exp(x + x) + 1))


DECOMPOSITIONS: dict[str, Formula] = {
    "negative": lambda x: x * -1,
    "maximum": lambda a, b: np.where((a > b) | (a != a), a, b),  # NaN wins
    "minimum": lambda a, b: np.where((a < b) | (a != a), a, b),
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
    "tanh": _tanh,
}

_LN2_HIGH = 355 / 512  # ln 2 in two parts, the first of which multiplies a small integer exactly
_LN2_LOW = math.log(2) - _LN2_HIGH


_EXP_LIMITS = -87.5, 89  # past these the result is 0, or infinite
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, which its last bits then hold
_EXP_SERIES = np.polynomial.Chebyshev.interpolate(
    lambda r: np.expm1(r) / r, 5, (-0.35, 0.35)
).convert(kind=np.polynomial.Polynomial)


def _exp(v: VectorBuilder, x: Value) -> Value:
    """exp(x) = 2**n * exp(x - n ln 2), where the rest is small enough for a short polynomial."""

    def formula(x: Any) -> Any:
        x = np.minimum(np.maximum(x, _EXP_LIMITS[0]), _EXP_LIMITS[1])
        rounded = x * math.log2(math.e) + (_ROUNDER + 126)
        n = rounded - (_ROUNDER + 126)
        rest = x - n * _LN2_HIGH - n * _LN2_LOW
        series = reduce(lambda total, c: total * rest + c, (2 * _EXP_SERIES.coef[::-1]).tolist())
        return rounded, series * rest + 2

    rounded, twice = emit_program(v, trace(formula, 1), [x])
    integers = v.vector_of(I32)  # 2**n alone may not fit, so this is 2**(n - 1)
    power = v.builder.shl(v.builder.bitcast(rounded, integers), v.constant(23, integers))
    return v.builder.fmul(twice, v.builder.bitcast(power, v.type))


def _log(v: VectorBuilder, x: Value) -> Value:
    """log(2**n * m) = n ln 2 + 2 atanh((m - 1) / (m + 1)), with m between sqrt(1/2) and sqrt(2)."""
    builder, integers = v.builder, v.vector_of(I32)
    bits, lowest = builder.bitcast(x, integers), int(np.float32(0.5**0.5).view(np.int32))
    n = builder.ashr(builder.sub(bits, v.constant(lowest, integers)), v.constant(23, integers))
    m = builder.bitcast(builder.sub(bits, builder.shl(n, v.constant(23, integers))), v.type)

    def formula(x: Any, n: Any, m: Any) -> Any:
        s = (m - 1) / (m + 1)
        y = n * math.log(2) + s * polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
        return np.where(x > 0, np.where(x < np.inf, y, x), np.where(x == 0, -np.inf, np.nan))

    return _emit_formula(v, formula, x, builder.sitofp(n, v.type), m)


def vectorize(formula: Formula) -> Any:
    """Make a formula callable on tiles, inside a kernel."""

    @intrinsic
    def compiled(_: Any, *tiles: Tile) -> Any:
        program, tile = trace(formula, len(tiles)), tiles[0]
        is_tuple = len(program.results) > 1
        result_type = types.UniTuple(tile, len(program.results)) if is_tuple else tile

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Value:
            v, values = VectorBuilder(builder, tile.dtype), cgutils.unpack_tuple(builder, args[0])
            operands = zip(*(tile.unpack(builder, value) for value in values))
            results = zip(*(emit_program(v, program, vectors) for vectors in operands))
            packed = [cgutils.pack_array(builder, list(result)) for result in results]
            return cgutils.pack_array(builder, packed) if is_tuple else packed[0]

        return result_type(types.StarArgTuple(tiles)), emit

    return compiled


def row_reduction(formula: Formula) -> Any:
    """Make a function that combines all the elements of each row of a tile, and stores them."""

    @intrinsic
    def compiled(_: Any, pointer: Any, tile: Tile, stride: Any) -> Any:
        def body(v: VectorBuilder, start: Value, value: Value, stride: Value) -> None:
            vectors, combine = tile.unpack(v.builder, value), partial(_emit_formula, v, formula)
            for i in range(tile.rows):
                row = reduce(combine, vectors[i * tile.cols : (i + 1) * tile.cols])
                v.builder.store(
                    v.reduce_lanes(row, combine), v.address(start, v.builder.mul(stride, I64(i)))
                )

        return types.void(pointer, tile, types.int64), vector_codegen(tile.dtype, body)

    return compiled


store_row_sums = row_reduction(np.add)


@vectorize
def add(a: Any, b: Any) -> Any:
    return a + b


@vectorize
def apply_relu(x: Any) -> Any:
    return np.where(x < 0, 0, x)  # NaN passes


@vectorize
def update_argmax(best: Any, winner: Any, value: Any, tap: Any) -> Any:
    """One step of max-pool: the maximum so far and its tap. The first of a tie or of NaNs wins."""
    wins = ~(value <= best) & (best == best)
    return np.where(wins, value, best), np.where(wins, tap, winner)
