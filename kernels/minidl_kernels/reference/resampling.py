"""Upsampling and mirrored padding: each new row is a weighted sum of rows, and so each column."""

import numpy as np

from minidl_kernels.interface import Array
from minidl_kernels.sparse import SparseMatrix


def resample(x: Array, rows: SparseMatrix, columns: SparseMatrix) -> Array:
    """`rows @ channel @ columns.T`, for each channel of each image."""
    return _mix_rows(_mix_rows(x, rows).swapaxes(1, 2), columns).swapaxes(1, 2)


@np.errstate(all="ignore")
def _mix_rows(x: Array, matrix: SparseMatrix) -> Array:
    y = np.zeros((len(x), matrix.shape[0], *x.shape[2:]), x.dtype)
    terms = x[:, matrix.columns] * matrix.values.astype(x.dtype)[:, None, None]
    np.add.at(y.swapaxes(0, 1), matrix.rows, terms.swapaxes(0, 1))
    return y
