"""Kernels in which a few neighbouring threads share each row: log-softmax and layer norm."""

from typing import Any

from minidl_kernels.cuda.elementwise.reductions import with_reduction_memory
from minidl_kernels.cuda.runtime.launch import Gpu, Kernel
from minidl_kernels.interface import Array


def over_rows(gpu: Gpu, name: str, x: Array, *arguments: Any) -> Array:
    """Run a kernel of `rows.cu`, and give its result, which has the shape of `x`."""
    out, width = gpu.empty(x.shape, x.dtype), x.shape[-1]
    kernel, lanes = (
        with_reduction_memory(Kernel("rows", name)),
        min(1 << (width // 8).bit_length(), 64),
    )
    gpu.launch_elementwise(
        kernel, x.dtype, x.size // width * lanes, out, x, width, lanes, *arguments
    )
    return out
