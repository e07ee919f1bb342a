"""Arrays in, arrays out: the kernels behind minidl, one back end per way of computing them."""

from functools import cache

from minidl_kernels.graph import Graph
from minidl_kernels.interface import (
    IDENTITY,
    Activation,
    Array,
    Backend,
    ConvBlock,
    Formula,
    Shape,
    Update,
)
from minidl_kernels.sparse import SparseMatrix
from minidl_kernels.window import Pair, Window

__all__ = [
    "IDENTITY",
    "Activation",
    "Array",
    "Backend",
    "ConvBlock",
    "Formula",
    "Graph",
    "Pair",
    "Shape",
    "SparseMatrix",
    "Update",
    "Window",
    "get_backend",
]


@cache
def get_backend(name: str) -> Backend:
    """Each back end is imported on first use, so that nobody pays for Numba or CuPy unasked."""
    if name == "reference":
        from minidl_kernels.reference import ReferenceBackend

        return ReferenceBackend()
    if name in ("cpu", "im2col"):
        from minidl_kernels.cpu.backend import CpuBackend, Im2colBackend

        return CpuBackend() if name == "cpu" else Im2colBackend()
    if name == "cuda":
        from minidl_kernels.cuda import connect

        return connect()
    raise ValueError(f"unknown back end {name!r}: choose reference, im2col, cpu or cuda")
