"""Run a formula over broadcast operands in one launch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, macros, width_for
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import is_traceable, trace

Operands = Sequence[Array | float]

# For each way to pass operand number {0}: its parameters, and its pack at element i.
ACCESS = {
    "number": ("Real a{0}", "same(a{0})"),
    "whole": ("const Real* a{0}", "load(a{0} + i)"),
    "expanded": ("const Real* a{0}", "load(a{0} + i)"),  # copied out to the whole shape first
    "cycled": ("const Real* a{0}, Divisor size{0}", "load(a{0} + i % size{0})"),
    "repeated": (
        "const Real* a{0}, Divisor run{0}, Divisor size{0}",
        "same(a{0}[i / run{0} % size{0}])",
    ),
}


class Passing(NamedTuple):
    """How one operand reaches the kernel."""

    access: str
    lengths: tuple[Struct, ...] = ()
    run: int = 0  # no pack may straddle runs of this length


class Plan(NamedTuple):
    """All that follows from a formula and the shapes of its operands."""

    shape: Shape
    dtype: np.dtype[Any]
    results: int
    passings: list[Passing]
    kernel: Kernel

    def arguments(self, gpu: Gpu, operands: Operands) -> list[Any]:
        found: list[Any] = []
        for x, (access, lengths, _) in zip(operands, self.passings):
            if access == "expanded":
                x = gpu.cupy.broadcast_to(x, self.shape)
            found += (float(x) if access == "number" else x, *lengths)
        return found


def plan(formula: Formula, operands: Operands, summed: bool = False) -> Plan | None:
    """None if the formula cannot be compiled for these operands."""
    numbers = (int, float, np.generic)
    kinds = tuple([None if isinstance(x, numbers) else (x.shape, x.dtype) for x in operands])
    return _plan(formula, kinds, summed)


def apply(gpu: Gpu, plan: Plan, operands: Operands, outputs: Sequence[Array] = ()) -> list[Array]:
    """Write the results to `outputs`, by default new arrays."""
    outputs = list(outputs) or [gpu.empty(plan.shape, plan.dtype) for _ in range(plan.results)]
    gpu.each(plan.kernel, plan.dtype, outputs[0].size, *outputs, *plan.arguments(gpu, operands))
    return outputs


@lru_cache(maxsize=4096)
def _plan(
    formula: Formula, kinds: tuple[tuple[Shape, np.dtype[Any]] | None, ...], summed: bool
) -> Plan | None:
    arrays = [kind for kind in kinds if kind]
    types = {dtype.char for _, dtype in arrays}
    if types not in ({"f"}, {"d"}) or not is_traceable(formula, len(kinds)):
        return None
    shape = np.broadcast_shapes(*(own for own, _ in arrays))
    passings = [_passing(kind[0], shape) if kind else Passing("number") for kind in kinds]
    row = shape[-1] if summed else math.prod(shape)
    width = width_for(math.gcd(row, *(passing.run for passing in passings)))
    results = len(trace(formula, len(kinds)).results)
    definitions = _definitions(formula, [passing.access for passing in passings], results)
    kernel = Kernel(
        *("channel_sums", "channel_sums") if summed else ("map", "map"), width, definitions
    )
    return Plan(shape, arrays[0][1], results, passings, kernel)


def _passing(own: Shape, shape: Shape) -> Passing:
    if own == shape:
        return Passing("whole")
    own = (1,) * (len(shape) - len(own)) + own
    varying = [axis for axis, length in enumerate(own) if length != 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if own[first:end] != shape[first:end]:  # it is also repeated in its middle
        return Passing("expanded")
    size, run = math.prod(own), math.prod(shape[end:])  # so many in a row share each value
    if run == 1:
        return Passing("cycled", (divisor(size),), size)
    return Passing("repeated", (divisor(run), divisor(size)), run)


def _definitions(formula: Formula, accesses: list[str], results: int) -> str:
    lists = {
        "RESULTS": [str(results)],
        "OPERANDS": [ACCESS[access][0].format(i) for i, access in enumerate(accesses)],
        "READ(i)": [ACCESS[access][1].format(i) for i, access in enumerate(accesses)],
        "OUTPUTS": [f"Real* out{i}" for i in range(results)],
        "TARGETS": [f"out{i}" for i in range(results)],
    }
    defined = macros(**{name: ", ".join(parts) for name, parts in lists.items()})
    return codegen.function("formula", formula, len(accesses)) + defined
