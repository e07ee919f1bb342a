"""Sums over all axes but the last. `reduce.cu` says how the threads share them."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minidl_kernels.cuda.elementwise import fused_loop
from minidl_kernels.cuda.elementwise.fused_loop import Operands, Plan
from minidl_kernels.cuda.runtime.launch import BLOCK, Gpu, Kernel, width_for
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import IDENTITY, Array

BLOCKS = 512  # enough to fill a large GPU
TERMS = 4  # a thread adds at least this many, if there are that many
ALONE = 32  # or up to this many, if that saves a second launch


class Spread(NamedTuple):
    blocks: int
    threads: int
    slices: int
    struct: Struct


@lru_cache(maxsize=1024)
def spread(rows: int, columns: int, width: int, sliced: bool = True) -> Spread:
    """Unless `sliced`, one block takes all the rows of its band."""
    packs = max(columns // width, 1)
    useful = 1 << max(rows // TERMS - 1, 0).bit_length()  # levels that would have work
    bands = -(-packs // max(32 // width, BLOCK // useful))  # at least a cache line wide
    lanes = -(-packs // bands)
    levels = min(useful, 1 << (BLOCK // lanes).bit_length() - 1)
    slices = 1
    if sliced and rows > ALONE * levels:
        slices = min(rows // (levels * TERMS), -(-BLOCKS // bands))
    sizes = {"rows": rows, "columns": columns, "levels": levels, "slices": slices}
    struct = Struct(**sizes, lanes=divisor(lanes), bands=divisor(bands))
    struct.extent = max(struct.extent, rows * columns)
    return Spread(bands * slices, lanes * levels, slices, struct)


@lru_cache(maxsize=1024)
def summing(kernel: Kernel) -> Kernel:
    """The kernel, with room for each thread to hand over a pack of doubles."""
    return kernel._replace(shared=BLOCK * kernel.width * 8)


def channel_sums(gpu: Gpu, plan: Plan, operands: Operands) -> list[Array]:
    sums, channels = join_slices(gpu, _sum_slices(gpu, plan, operands, True)), plan.shape[-1]
    if plan.results == 1:
        return [sums.reshape(channels)]
    return [sums[0, r * channels : (r + 1) * channels] for r in range(plan.results)]


def join_slices(gpu: Gpu, sums: Array) -> Array:
    """Their sum, as one row."""
    plan = fused_loop.plan(IDENTITY.forward, [sums], summed=True) if len(sums) > 1 else None
    return _sum_slices(gpu, plan, [sums], sliced=False) if plan else sums


def _sum_slices(gpu: Gpu, plan: Plan, operands: Operands, sliced: bool) -> Array:
    """A row for each slice, with the formula's results side by side."""
    rows, channels = math.prod(plan.shape[:-1]), plan.shape[-1]
    blocks, threads, slices, struct = spread(rows, channels, plan.kernel.width, sliced)
    out = gpu.empty((slices, plan.results * channels), plan.dtype)
    arguments = out, struct, *plan.arguments(gpu, operands)
    gpu.launch(summing(plan.kernel), plan.dtype, blocks, threads, *arguments)
    return out


def moments(gpu: Gpu, x: Array) -> tuple[Array, Array]:
    x, channels = gpu.contiguous(x), x.shape[-1]
    rows, width = x.size // channels, width_for(channels)
    first = spread(rows, channels, width)
    second = spread(first.slices, channels, width, sliced=False)
    partial = gpu.empty((2, first.slices, channels), np.float64)
    mean, variance = gpu.empty((channels,), x.dtype), gpu.empty((channels,), x.dtype)
    kernel = summing(Kernel("moments", "moment_sums", width))
    gpu.launch(kernel, x.dtype, first.blocks, first.threads, partial, x, first.struct)
    kernel = summing(Kernel("moments", "moments", width))
    arguments = mean, variance, partial, x, second.struct, rows
    gpu.launch(kernel, x.dtype, second.blocks, second.threads, *arguments)
    return mean, variance
