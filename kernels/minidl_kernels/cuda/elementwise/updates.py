"""An optimizer's step for many weights in one launch."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from minidl_kernels.cuda.elementwise import fused_loop
from minidl_kernels.cuda.products import gemm
from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import BLOCK, PACK, Gpu, Kernel, macros
from minidl_kernels.cuda.runtime.structs import Struct
from minidl_kernels.interface import Array, Formula, Update, flushing, from_factors

FEW, LARGE = 8, 1 << 20  # a gradient of this low a rank and this many values is never stored
TABLE_BYTES = 4000  # a kernel's arguments must fit in 4 KiB


class Table(Struct):
    """The struct of this name in `update.cu`."""

    def __init__(self, rows: Sequence[int], arrays: Sequence[Sequence[Any]], holds: int) -> None:
        self.rows, self.arrays, self.holds = rows, arrays, holds
        self.sizes = [weight.size for weight, *_ in arrays]
        self.starts = [0, *accumulate(-(-size // (BLOCK * PACK)) for size in self.sizes)]
        self.extent, self.arguments = max(self.sizes), {}

    def record(self, index: str) -> Array:
        count, each = len(self.rows), len(self.arrays[0])
        numbers = {"first_block": self.starts[:-1], "size": self.sizes, "row": self.rows}
        layout: list[Any] = [(name, index, self.holds) for name in numbers]
        record = np.zeros(1, [*layout, ("arrays", np.uintp, (self.holds, each))])
        addresses = [[array.data.ptr for array in some] for some in self.arrays]
        for name, values in (*numbers.items(), ("arrays", addresses)):
            record[name][0, :count] = np.array(values)
        return record


def update(gpu: Gpu, rule: Formula, changes: Sequence[Update], settings: Array) -> None:
    """For a rule that can be traced."""
    dtype, each = changes[0].weight.dtype, len(changes[0].state) + 2
    tiny, arrays = float(np.finfo(dtype).tiny), {}
    for row, (weight, grad, state) in enumerate(changes):
        if isinstance(grad, tuple) and 0 < len(grad[0]) <= FEW and weight.size >= LARGE:
            terms = *grad[0][:, :, None], *grad[1]
            operands = weight, *terms, *state, *settings[row].astype(dtype), tiny
            plan = fused_loop.plan(from_factors(flushing(rule), len(grad[0])), operands)
            assert plan
            fused_loop.apply(gpu, plan, operands, [weight, *state])
        else:
            arrays[row] = weight, *state, gpu.contiguous(multiplied(gpu, grad))
    holds = TABLE_BYTES // (16 * (each + 3)) * 2  # even, so that the struct has no padding
    kernel, rows = _kernel(rule, each, settings.shape[1], holds), list(arrays)
    for some in (rows[start : start + holds] for start in range(0, len(rows), holds)):
        table = Table(some, [arrays[row] for row in some], holds)
        gpu.launch(kernel, dtype, table.starts[-1], BLOCK, table, len(some), settings, tiny)


def multiplied(gpu: Gpu, grad: Array | tuple[Array, Array]) -> Array:
    return gemm.matmul(gpu, grad[0].T, grad[1], None) if isinstance(grad, tuple) else grad


@lru_cache(maxsize=1024)
def _kernel(rule: Formula, arrays: int, settings: int, holds: int) -> Kernel:
    order = [0, arrays - 1, *range(1, arrays - 1)]  # a rule takes the gradient second
    arguments = [*(f"ARRAY({n})" for n in order), *(f"SETTING({n})" for n in range(settings))]
    definitions = codegen.function("formula", flushing(rule), len(arguments) + 1) + macros(
        RESULTS=arrays - 1, SETTINGS=settings, HOLDS=holds, ARGUMENTS=", ".join(arguments)
    )
    return Kernel("update", "update", PACK, definitions)
