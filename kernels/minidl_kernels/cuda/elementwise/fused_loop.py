"""Run a formula over broadcast operands in one launch."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, macros, pack_width
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import Array, Formula, Shape
from minidl_kernels.tracing import canonical, is_traceable, trace

Operands = Sequence[Array | float]

# For each way to pass operand number {0}: its parameters, and its pack at element i.
ACCESS_CODE = {
    "scalar": ("Real a{0}", "splat(a{0})"),
    "full": ("const Real* a{0}", "load(a{0} + i)"),
    "expanded": ("const Real* a{0}", "load(a{0} + i)"),  # copied out to the full shape first
    "tiled": ("const Real* a{0}, Divisor size{0}", "load(a{0} + i % size{0})"),  # as by np.tile
    "per image": (  # tiled over each image, which has its own
        "const Real* a{0}, Divisor image{0}, Divisor size{0}",
        "load(a{0} + i / image{0} * size{0} + i % size{0})",
    ),
    "repeated": (  # as by np.repeat, and then np.tile
        "const Real* a{0}, Divisor run{0}, Divisor size{0}",
        "splat(a{0}[i / run{0} % size{0}])",
    ),
}


class Access(NamedTuple):
    """How one operand reaches the kernel."""

    kind: str
    lengths: tuple[Struct, ...] = ()
    run: int = 0  # the width of a pack must divide this


class Plan(NamedTuple):
    """All that follows from a formula and the shapes of its operands."""

    shape: Shape
    dtype: np.dtype[Any]
    results: int
    accesses: list[Access]
    kernel: Kernel

    def arguments(self, gpu: Gpu, operands: Operands) -> list[Any]:
        arguments: list[Any] = []
        for x, (kind, lengths, _) in zip(operands, self.accesses):
            if kind == "expanded":
                x = gpu.cupy.broadcast_to(x, self.shape)
            arguments += (float(x) if kind == "scalar" else x, *lengths)
        return arguments


def plan(formula: Formula, operands: Operands, summed: bool = False) -> Plan | None:
    """None if the formula cannot be compiled for these operands."""
    numbers = (int, float, np.generic)
    array_types = tuple([None if isinstance(x, numbers) else (x.shape, x.dtype) for x in operands])
    return _plan(canonical(formula), array_types, summed)


def apply(gpu: Gpu, plan: Plan, operands: Operands, outputs: Sequence[Array] = ()) -> list[Array]:
    """Write the results to `outputs`, by default new arrays."""
    outputs = list(outputs) or [gpu.empty(plan.shape, plan.dtype) for _ in range(plan.results)]
    gpu.launch_elementwise(
        plan.kernel, plan.dtype, outputs[0].size, *outputs, *plan.arguments(gpu, operands)
    )
    return outputs


@lru_cache(maxsize=4096)
def _plan(
    formula: Formula, array_types: tuple[tuple[Shape, np.dtype[Any]] | None, ...], summed: bool
) -> Plan | None:
    arrays = [kind for kind in array_types if kind]
    types = {dtype.char for _, dtype in arrays}
    if types not in ({"f"}, {"d"}) or not is_traceable(formula, len(array_types)):
        return None
    shape = np.broadcast_shapes(*(operand_shape for operand_shape, _ in arrays))
    accesses = [_access(kind[0], shape) if kind else Access("scalar") for kind in array_types]
    row = shape[-1] if summed else math.prod(shape)
    width = pack_width(math.gcd(row, *(access.run for access in accesses)))
    results = len(trace(formula, len(array_types)).results)
    definitions = _definitions(formula, [access.kind for access in accesses], results)
    name = "channel_sums" if summed else "map"
    kernel = Kernel(name, name, width, definitions)
    return Plan(shape, arrays[0][1], results, accesses, kernel)


def _access(operand_shape: Shape, shape: Shape) -> Access:
    if operand_shape == shape:
        return Access("full")
    operand_shape = (1,) * (len(shape) - len(operand_shape)) + operand_shape
    varying = [axis for axis, length in enumerate(operand_shape) if length != 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (0, 0)
    if operand_shape[first:end] != shape[first:end]:  # it is also repeated in its middle
        if len(shape) > 2 and operand_shape == (shape[0], *[1] * (len(shape) - 2), shape[-1]):
            return Access(
                "per image", (divisor(math.prod(shape[1:])), divisor(shape[-1])), shape[-1]
            )
        return Access("expanded")
    size = math.prod(operand_shape)
    run = math.prod(shape[end:])  # so many consecutive elements share each value
    if run == 1:
        return Access("tiled", (divisor(size),), size)
    return Access("repeated", (divisor(run), divisor(size)), run)


def _definitions(formula: Formula, kinds: list[str], results: int) -> str:
    lists = {
        "RESULTS": [str(results)],
        "OPERANDS": [ACCESS_CODE[kind][0].format(i) for i, kind in enumerate(kinds)],
        "READ(i)": [ACCESS_CODE[kind][1].format(i) for i, kind in enumerate(kinds)],
        "OUTPUTS": [f"Real* out{i}" for i in range(results)],
        "TARGETS": [f"out{i}" for i in range(results)],
    }
    defined = macros(**{name: ", ".join(parts) for name, parts in lists.items()})
    return codegen.function("formula", formula, len(kinds)) + defined
