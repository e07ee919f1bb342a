"""An optimizer's step for many weights in one launch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from minidl_kernels.cuda import formulas
from minidl_kernels.cuda.launch import BLOCK, PACK, Gpu, Kernel, macros
from minidl_kernels.cuda.structs import Struct
from minidl_kernels.interface import Array, Formula, flushing

TABLE_BYTES = 4000  # a kernel's arguments must fit in 4 KiB


class Table(Struct):
    """The struct of this name in `update.cu`. Each row is a weight, its state and its gradient."""

    def __init__(self, rows: Sequence[Sequence[Any]], holds: int) -> None:
        self.rows, self.holds = rows, holds
        self.sizes = [row[0].size for row in rows]
        self.starts = np.cumsum([0, *(-(-size // (BLOCK * PACK)) for size in self.sizes)])
        self.extent = max(self.sizes)

    def record(self, index: str) -> Array:
        count, shape = len(self.rows), (self.holds, len(self.rows[0]))
        layout = [("first_block", index, self.holds), ("size", index, self.holds)]
        record = np.zeros(1, [*layout, ("arrays", np.uintp, shape)])
        record["first_block"][0, :count], record["size"][0, :count] = self.starts[:-1], self.sizes
        record["arrays"][0, :count] = [[array.data.ptr for array in row] for row in self.rows]
        return record


def update(gpu: Gpu, rule: Formula, rows: Sequence[Sequence[Array]], settings: Array) -> None:
    """In place, for rows of a weight, its state and its gradient."""
    dtype, arrays = rows[0][0].dtype, len(rows[0])
    holds = TABLE_BYTES // (8 * (arrays + 2))
    kernel, tiny = _kernel(rule, arrays, settings.shape[1], holds), float(np.finfo(dtype).tiny)
    for start in range(0, len(rows), holds):
        some = [[*row[:-1], gpu.contiguous(row[-1])] for row in rows[start : start + holds]]
        table = Table(some, holds)
        gpu.launch(
            kernel, dtype, int(table.starts[-1]), BLOCK, table, len(some), settings, start, tiny
        )


@lru_cache(maxsize=1024)
def _kernel(rule: Formula, arrays: int, settings: int, holds: int) -> Kernel:
    order = [0, arrays - 1, *range(1, arrays - 1)]  # a rule takes the gradient second
    arguments = [*(f"ARRAY({n})" for n in order), *(f"SETTING({n})" for n in range(settings))]
    definitions = formulas.function("formula", flushing(rule), len(arguments) + 1) + macros(
        RESULTS=arrays - 1, SETTINGS=settings, HOLDS=holds, ARGUMENTS=", ".join(arguments)
    )
    return Kernel("update", "update", PACK, definitions)
