"""Compile the `.cu` files, and launch their kernels."""

from functools import lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minidl_kernels.interface import Array, Shape
from minidl_kernels.window import Window

BLOCK = 256  # threads
OPTIONS = ("--std=c++17",)
C_TYPES = {"f": "float", "d": "double", "B": "unsigned char", "i": "int", "q": "long long"}

# A GPU divides 32-bit integers much faster, so they are used below this size. It leaves room for
# padding, which may triple a length.
WIDE_FROM = 2**29


class Kernel(NamedTuple):
    file: str
    name: str
    definitions: str = ""  # what the file expects its caller to define


class Geometry(NamedTuple):
    """The struct of this name in `common.cu`."""

    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    size_y: int
    size_x: int
    stride_y: int
    stride_x: int
    dilation_y: int
    dilation_x: int
    top: int
    left: int


@lru_cache(maxsize=1024)
def geometry(x_shape: Shape, window: Window) -> Geometry:
    _, height, width, channels = x_shape
    sizes = height, width, channels, window.positions(height, 0), window.positions(width, 1)
    return Geometry(*sizes, *window.size, *window.stride, *window.dilation, *window.before)


def source(kernel: Kernel, real: str, index: str) -> str:
    """The text to compile, for the types with these NumPy codes."""
    common, body = (
        files("minidl_kernels.cuda").joinpath(f"{name}.cu").read_text("utf-8")
        for name in ("common", kernel.file)
    )
    types = f"typedef {C_TYPES[real]} Real;\ntypedef {C_TYPES[index]} Index;"
    return "\n".join([types, common, kernel.definitions, body])


class Gpu:
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.compiled: dict[tuple[Kernel, str, str], Any] = {}

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        try:
            array: Array = self.cupy.empty(shape, dtype)
        except MemoryError as error:
            raise MemoryError(
                f"the GPU has no room for an array of shape {shape}: try a smaller batch. {error}"
            ) from None
        return array

    def copy(self, array: Array, dtype: DTypeLike) -> Array:
        """In C order."""
        out = self.empty(array.shape, dtype)
        out[...] = array
        return out

    def contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else self.copy(array, array.dtype)

    def launch(self, kernel: Kernel, real: np.dtype[Any], count: int, *arguments: Any) -> None:
        """Run `count` threads. An int is passed as Index, a float as Real, None as a null pointer.

        CuPy checks no argument and ignores strides. So views are copied here, and an array that
        the kernel writes to must be contiguous.
        """
        if not count:
            return
        arguments = count, *arguments
        index = "q" if max(map(_extent, arguments)) >= WIDE_FROM else "i"
        key = kernel, real.char, index
        if key not in self.compiled:
            module = self.cupy.RawModule(code=source(*key), options=OPTIONS)
            self.compiled[key] = module.get_function(kernel.name)
        values = tuple(self._argument(value, real, index) for value in arguments)
        self.compiled[key]((-(-count // BLOCK),), (BLOCK,), values)

    def _argument(self, value: Any, real: np.dtype[Any], index: str) -> Any:
        if isinstance(value, self.cupy.ndarray):
            return self.contiguous(value)
        if isinstance(value, Geometry):
            return _struct(value, index)
        if isinstance(value, int):
            return np.int32(value) if index == "i" else np.int64(value)
        return real.type(value) if isinstance(value, float) else value


def _extent(value: Any) -> int:
    if isinstance(value, Geometry):
        return max(*value, value.size_y * value.size_x)
    return value if isinstance(value, int) else getattr(value, "size", 0)


@lru_cache(maxsize=1024)
def _struct(fields: Geometry, index: str) -> Array:
    """CuPy passes a NumPy array of one record by value."""
    return np.array([tuple(fields)], [(name, index) for name in fields._fields])
