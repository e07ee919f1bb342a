"""A sparse matrix, which says how each row of an image (or each column) is made from others."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray


class SparseMatrix:
    """In compressed rows (CSR): those of row i are the entries from starts[i] to starts[i + 1]."""

    def __init__(self, shape: tuple[int, int], rows: Any, columns: Any, values: Any) -> None:
        rows, columns, values = (a.ravel() for a in np.broadcast_arrays(rows, columns, values))
        order = np.argsort(rows, kind="stable")
        order = order[values[order] != 0]  # or 0 * inf would spread NaN
        self.shape = shape
        self.rows: NDArray[np.int64] = rows[order].astype(np.int64)
        self.columns: NDArray[np.int64] = columns[order].astype(np.int64)
        self.values: NDArray[np.float64] = values[order].astype(np.float64)
        self.starts = np.searchsorted(self.rows, np.arange(shape[0] + 1)).astype(np.int64)

    @cached_property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self.shape[::-1], self.columns, self.rows, self.values)
