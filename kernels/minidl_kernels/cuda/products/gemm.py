"""Launch the matrix product of `gemm.cu`."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cuda.elementwise import reductions
from minidl_kernels.cuda.products import operands, tiling
from minidl_kernels.cuda.products.operands import Factor
from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, macros, width_for
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import IDENTITY, Activation, Array, Shape


class Product(NamedTuple):
    """`left @ right` for each group. The results lie side by side."""

    left: Factor
    right: Factor
    groups: int = 1


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    job: Struct
    splits: int


def run(
    gpu: Gpu,
    product: Product,
    shape: Shape,
    arrays: tuple[Array, Array],
    bias: Array | None = None,
    activation: Activation = IDENTITY,
) -> Array:
    """`activation(product + bias)` in an array of this shape."""
    dtype, structs = arrays[0].dtype, (product.left.struct, product.right.struct)
    out = gpu.empty(shape, dtype)
    if not out.size:
        return out
    kernel, blocks, threads, job, splits = _plan(gpu, product, dtype, activation)
    arrays = gpu.contiguous(arrays[0]), gpu.contiguous(arrays[1])  # they have packs of their own
    if splits == 1:
        gpu.launch(kernel, dtype, blocks, threads, out, *arrays, bias, *structs, job)
        return out
    parts, units = gpu.empty((splits, out.size), dtype), shape[-1]
    gpu.launch(kernel, dtype, blocks, threads, parts, *arrays, None, *structs, job)
    kernel = _joining(width_for(units), activation)
    blocks, threads, _, spread = reductions.spread(splits, out.size, kernel.width, sliced=False)
    gpu.launch(kernel, dtype, blocks, threads, out, parts, bias, divisor(units), spread)
    return out


def matmul(gpu: Gpu, a: Array, b: Array, bias: Array | None) -> Array:
    """A transposed view is read where it lies."""
    flips = not a.flags.c_contiguous, not b.flags.c_contiguous
    arrays = a.T if flips[0] else a, b.T if flips[1] else b
    return run(gpu, _of_matrices(a.shape, b.shape, *flips), (len(a), b.shape[1]), arrays, bias)


@lru_cache(maxsize=1024)
def _of_matrices(a: Shape, b: Shape, flip_a: bool, flip_b: bool) -> Product:
    return Product(
        operands.pixels(a[1], a[0], 1).T if flip_a else operands.pixels(a[0], a[1], 1),
        operands.matrix(b[1], b[0], 1).T if flip_b else operands.matrix(b[0], b[1], 1),
    )


@lru_cache(maxsize=1024)
def _plan(gpu: Gpu, product: Product, dtype: np.dtype[Any], activation: Activation) -> Plan:
    left, right, groups = product
    tensor_cores = gpu.tf32 and dtype.char == "f"
    problem = tiling.Problem(*product, dtype.itemsize, tensor_cores, gpu.card)
    tile, splits = tiling.choose(problem)
    each = max(-(-problem.slabs // splits), 1)
    splits = max(-(-problem.slabs // each), 1)  # none of them empty
    down, across = problem.tiles(tile)
    job = Struct(
        rows=left.rows,
        columns=right.columns,
        terms=left.columns,
        slabs=each,
        tiles_across=divisor(across),
        tiles_down=divisor(down),
        groups=divisor(groups),
    )
    finish = activation if splits == 1 else IDENTITY
    definitions = codegen.function("activate", finish.forward, 1) + macros(
        **{name.upper(): value for name, value in tile._asdict().items()},
        DEPTH=tiling.DEPTH,
        RESIDENT=problem.resident(tile),
        TENSOR_CORES=int(tensor_cores),
        LEFT_TRANSPOSED=int(left.transposed),
        RIGHT_TRANSPOSED=int(right.transposed),
        LEFT_PACK=left.pack,
        RIGHT_PACK=right.pack,
    )
    kernel = Kernel("gemm", "product", width_for(right.columns), definitions, problem.shared(tile))
    return Plan(kernel, splits * groups * down * across, 32 * tile.warps, job, splits)


@lru_cache(maxsize=1024)
def _joining(width: int, activation: Activation) -> Kernel:
    activate = codegen.function("activate", activation.forward, 1)
    return reductions.summing(Kernel("split_k", "join_splits", width, activate))
