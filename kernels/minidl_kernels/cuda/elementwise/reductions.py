"""Sums over all axes but the last. `reduce.cu` says how the threads share them."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from minidl_kernels.cuda.elementwise import fused_loop
from minidl_kernels.cuda.elementwise.fused_loop import Operands, Plan
from minidl_kernels.cuda.runtime.launch import BLOCK_SIZE, Gpu, Kernel, pack_width
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import IDENTITY, Array

TARGET_BLOCKS = 512  # enough to fill a large GPU
MIN_ROWS_PER_THREAD = 4  # if there are that many
MAX_ROWS_PER_THREAD = 32  # beyond this, splitting the rows over blocks repays a second launch


class ReduceConfig(NamedTuple):
    blocks: int
    threads: int
    blocks_y: int
    struct: Struct


@lru_cache(maxsize=1024)
def reduce_config(rows: int, columns: int, width: int, split_rows: bool = True) -> ReduceConfig:
    """The launch for summing a matrix's rows. Each of `blocks_y` leaves a row of partial sums."""
    packs = max(columns // width, 1)
    max_threads_y = 1 << max(rows // MIN_ROWS_PER_THREAD - 1, 0).bit_length()
    packs_per_block = max(32 // width, BLOCK_SIZE // max_threads_y)  # at least a cache line wide
    blocks_x = -(-packs // packs_per_block)
    threads_x = -(-packs // blocks_x)
    threads_y = min(max_threads_y, 1 << (BLOCK_SIZE // threads_x).bit_length() - 1)
    blocks_y = 1
    if split_rows and rows > MAX_ROWS_PER_THREAD * threads_y:
        blocks_y = min(rows // (threads_y * MIN_ROWS_PER_THREAD), -(-TARGET_BLOCKS // blocks_x))
    sizes = {"rows": rows, "columns": columns, "threads_y": threads_y, "blocks_y": blocks_y}
    struct = Struct(**sizes, threads_x=divisor(threads_x), blocks_x=divisor(blocks_x))
    struct.max_index = max(struct.max_index, rows * columns)
    return ReduceConfig(blocks_x * blocks_y, threads_x * threads_y, blocks_y, struct)


@lru_cache(maxsize=1024)
def with_reduction_memory(kernel: Kernel) -> Kernel:
    """The kernel, with shared memory for each thread to pass on a pack of doubles."""
    return kernel._replace(shared_bytes=BLOCK_SIZE * kernel.width * 8)


def channel_sums(gpu: Gpu, plan: Plan, operands: Operands) -> list[Array]:
    sums, channels = sum_partials(gpu, _partial_sums(gpu, plan, operands, True)), plan.shape[-1]
    if plan.results == 1:
        return [sums.reshape(channels)]
    return [sums[0, r * channels : (r + 1) * channels] for r in range(plan.results)]


def sum_partials(gpu: Gpu, sums: Array) -> Array:
    """Add up rows of partial sums into one."""
    plan = fused_loop.plan(IDENTITY.forward, [sums], summed=True) if len(sums) > 1 else None
    return _partial_sums(gpu, plan, [sums], split_rows=False) if plan else sums


def _partial_sums(gpu: Gpu, plan: Plan, operands: Operands, split_rows: bool) -> Array:
    """Rows of partial sums, with the formula's results side by side."""
    rows, channels = math.prod(plan.shape[:-1]), plan.shape[-1]
    blocks, threads, blocks_y, struct = reduce_config(rows, channels, plan.kernel.width, split_rows)
    out = gpu.empty((blocks_y, plan.results * channels), plan.dtype)
    arguments = out, struct, *plan.arguments(gpu, operands)
    gpu.launch(with_reduction_memory(plan.kernel), plan.dtype, blocks, threads, *arguments)
    return out


def moments(gpu: Gpu, x: Array) -> tuple[Array, Array]:
    x, channels = gpu.contiguous(x), x.shape[-1]
    rows, width = x.size // channels, pack_width(channels)
    first = reduce_config(rows, channels, width)
    second = reduce_config(first.blocks_y, channels, width, split_rows=False)
    partial = gpu.empty((2, first.blocks_y, channels), np.float64)
    mean, variance = gpu.empty((channels,), x.dtype), gpu.empty((channels,), x.dtype)
    kernel = with_reduction_memory(Kernel("moments", "moment_sums", width))
    gpu.launch(kernel, x.dtype, first.blocks, first.threads, partial, x, first.struct)
    kernel = with_reduction_memory(Kernel("moments", "moments", width))
    arguments = mean, variance, partial, x, second.struct, rows
    gpu.launch(kernel, x.dtype, second.blocks, second.threads, *arguments)
    return mean, variance
