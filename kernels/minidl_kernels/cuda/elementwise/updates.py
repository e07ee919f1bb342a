"""An optimizer's step for many weights in one launch."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from minidl_kernels.cuda.elementwise import fused_loop
from minidl_kernels.cuda.products import gemm
from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import BLOCK_SIZE, PACK, Gpu, Kernel, macros
from minidl_kernels.cuda.runtime.structs import Struct
from minidl_kernels.formulas import flush_subnormals, from_factors
from minidl_kernels.interface import Array, Formula, Update

# A gradient of at most this rank and at least this size is never stored: the update computes each
# element from the gradient's two factors.
MAX_RANK, MIN_SIZE = 8, 1 << 20
TABLE_BYTES = 4000  # a kernel's arguments must fit in 4 KiB


class Table(Struct):
    """The struct of this name in `update.cu`."""

    def __init__(self, rows: Sequence[int], arrays: Sequence[Sequence[Any]], capacity: int) -> None:
        self.rows, self.arrays, self.capacity = rows, arrays, capacity
        self.sizes = [weight.size for weight, *_ in arrays]
        self.starts = [0, *accumulate(-(-size // (BLOCK_SIZE * PACK)) for size in self.sizes)]
        self.max_index, self.arguments = max(self.sizes), {}

    def record(self, index: str) -> Array:
        count, per_weight = len(self.rows), len(self.arrays[0])
        numbers = {"first_block": self.starts[:-1], "size": self.sizes, "row": self.rows}
        layout: list[Any] = [(name, index, self.capacity) for name in numbers]
        record = np.zeros(1, [*layout, ("arrays", np.uintp, (self.capacity, per_weight))])
        addresses = [[array.data.ptr for array in group] for group in self.arrays]
        for name, values in (*numbers.items(), ("arrays", addresses)):
            record[name][0, :count] = np.array(values)
        return record


def update(gpu: Gpu, rule: Formula, changes: Sequence[Update], settings: Array) -> None:
    """Update the weights in place. The rule must be traceable."""
    dtype, per_weight = changes[0].weight.dtype, len(changes[0].state) + 2
    tiny, arrays = float(np.finfo(dtype).tiny), {}
    for row, (weight, grad, state) in enumerate(changes):
        if isinstance(grad, tuple) and 0 < len(grad[0]) <= MAX_RANK and weight.size >= MIN_SIZE:
            terms = *grad[0][:, :, None], *grad[1]
            operands = weight, *terms, *state, *settings[row].astype(dtype), tiny
            plan = fused_loop.plan(from_factors(flush_subnormals(rule), len(grad[0])), operands)
            assert plan
            fused_loop.apply(gpu, plan, operands, [weight, *state])
        else:
            arrays[row] = weight, *state, gpu.contiguous(materialized(gpu, grad))
    capacity = TABLE_BYTES // (16 * (per_weight + 3)) * 2  # even, so that the struct has no padding
    kernel, rows = _kernel(rule, per_weight, settings.shape[1], capacity), list(arrays)
    for group in (rows[start : start + capacity] for start in range(0, len(rows), capacity)):
        table = Table(group, [arrays[row] for row in group], capacity)
        gpu.launch(kernel, dtype, table.starts[-1], BLOCK_SIZE, table, len(group), settings, tiny)


def materialized(gpu: Gpu, grad: Array | tuple[Array, Array]) -> Array:
    return gemm.matmul(gpu, grad[0].T, grad[1], None) if isinstance(grad, tuple) else grad


@lru_cache(maxsize=1024)
def _kernel(rule: Formula, arrays: int, settings: int, capacity: int) -> Kernel:
    order = [0, arrays - 1, *range(1, arrays - 1)]  # a rule takes the gradient second
    arguments = [*(f"ARRAY({n})" for n in order), *(f"SETTING({n})" for n in range(settings))]
    definitions = codegen.function("formula", flush_subnormals(rule), len(arguments) + 1) + macros(
        RESULTS=arrays - 1, SETTINGS=settings, CAPACITY=capacity, ARGUMENTS=", ".join(arguments)
    )
    return Kernel("update", "update", PACK, definitions)
