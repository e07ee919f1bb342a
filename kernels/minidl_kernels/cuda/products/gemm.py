"""Launch the matrix product of `gemm.cu`."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels.cuda.elementwise import reductions
from minidl_kernels.cuda.products import operands, tiling
from minidl_kernels.cuda.products.operands import Operand
from minidl_kernels.cuda.runtime import codegen
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel, macros, pack_width
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import IDENTITY, Activation, Array, Shape


class Gemm(NamedTuple):
    """`left @ right` for each group. The results lie side by side."""

    left: Operand
    right: Operand
    groups: int = 1


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    params: Struct
    splits: int


def run(
    gpu: Gpu,
    gemm: Gemm,
    shape: Shape,
    arrays: tuple[Array, Array],
    bias: Array | None = None,
    activation: Activation = IDENTITY,
) -> Array:
    """`activation(product + bias)` in an array of this shape."""
    dtype, structs = arrays[0].dtype, (gemm.left.struct, gemm.right.struct)
    out = gpu.empty(shape, dtype)
    if not out.size:
        return out
    kernel, blocks, threads, params, splits = _plan(gpu, gemm, dtype, activation)
    arrays = gpu.contiguous(arrays[0]), gpu.contiguous(arrays[1])  # aligned for their own packs
    if splits == 1:
        gpu.launch(kernel, dtype, blocks, threads, out, *arrays, bias, *structs, params)
        return out
    partials, units = gpu.empty((splits, out.size), dtype), shape[-1]
    gpu.launch(kernel, dtype, blocks, threads, partials, *arrays, None, *structs, params)
    kernel = _reduce_splits_kernel(pack_width(units), activation)
    blocks, threads, _, config = reductions.reduce_config(
        splits, out.size, kernel.width, split_rows=False
    )
    gpu.launch(kernel, dtype, blocks, threads, out, partials, bias, divisor(units), config)
    return out


def matmul(gpu: Gpu, a: Array, b: Array, bias: Array | None) -> Array:
    """A transposed view is read where it lies."""
    transposed = not a.flags.c_contiguous, not b.flags.c_contiguous
    arrays = a.T if transposed[0] else a, b.T if transposed[1] else b
    return run(gpu, _matmul_gemm(a.shape, b.shape, *transposed), (len(a), b.shape[1]), arrays, bias)


@lru_cache(maxsize=1024)
def _matmul_gemm(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool) -> Gemm:
    return Gemm(
        operands.pixels(a[1], a[0], 1).T if transpose_a else operands.pixels(a[0], a[1], 1),
        operands.matrix(b[1], b[0], 1).T if transpose_b else operands.matrix(b[0], b[1], 1),
    )


@lru_cache(maxsize=1024)
def _plan(gpu: Gpu, gemm: Gemm, dtype: np.dtype[Any], activation: Activation) -> Plan:
    left, right, groups = gemm
    tensor_cores = gpu.tf32 and dtype.char == "f"
    problem = tiling.Problem(*gemm, dtype.itemsize, tensor_cores, gpu.properties)
    tile, splits = tiling.choose(problem)
    per_split = max(-(-problem.k_tiles // splits), 1)
    splits = max(-(-problem.k_tiles // per_split), 1)  # none of them empty
    tiles_m, tiles_n = problem.tiles(tile)
    params = Struct(
        rows=left.rows,
        columns=right.columns,
        depth=left.columns,
        k_tiles=per_split,
        tiles_n=divisor(tiles_n),
        tiles_m=divisor(tiles_m),
        groups=divisor(groups),
    )
    epilogue = activation if splits == 1 else IDENTITY
    definitions = codegen.function("activate", epilogue.forward, 1) + macros(
        **{name.upper(): value for name, value in tile._asdict().items()},
        TILE_K=tiling.TILE_K,
        BLOCKS_PER_SM=problem.blocks_per_sm(tile),
        TENSOR_CORES=int(tensor_cores),
        LEFT_TRANSPOSED=int(left.transposed),
        RIGHT_TRANSPOSED=int(right.transposed),
        LEFT_PACK=left.pack,
        RIGHT_PACK=right.pack,
    )
    kernel = Kernel(
        "gemm", "gemm", pack_width(right.columns), definitions, problem.shared_bytes(tile)
    )
    return Plan(kernel, splits * groups * tiles_m * tiles_n, 32 * tile.warps, params, splits)


@lru_cache(maxsize=1024)
def _reduce_splits_kernel(width: int, activation: Activation) -> Kernel:
    activate = codegen.function("activate", activation.forward, 1)
    return reductions.with_reduction_memory(Kernel("split_k", "reduce_splits", width, activate))
