"""Compile the `.cu` files in `csrc/`, and launch their kernels."""

import os
import re
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from minidl_kernels.cuda.runtime.structs import Struct
from minidl_kernels.interface import Array, Shape

BLOCK_SIZE = 256  # threads
PACK = 4  # values in one vectorised load or store, where shapes allow it
OPTIONS = ("--std=c++17",)
C_TYPES = {"f": "float", "d": "double", "B": "unsigned char", "i": "int", "q": "long long"}

# A GPU computes much faster with 32-bit integers, so they are used below this size. It leaves room
# for padding, which may triple a length.
INT64_INDEX_FROM = 2**29


class Kernel(NamedTuple):
    file: str
    name: str
    width: int = 1  # of its packs
    definitions: str = ""  # what the file expects its caller to define
    shared_bytes: int = 0  # of dynamic shared memory


def uses_tf32() -> bool:
    """Whether a product may round its operands to 10 bits. This is CuPy's own switch."""
    return int(os.environ.get("CUPY_TF32", 0)) > 0


def pack_width(length: int) -> int:
    """The widest pack that divides this length, so that no pack crosses the end of a row."""
    return 1 if length % PACK else PACK


def macros(**values: object) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in values.items())


@cache
def _read(file: str) -> str:
    text = files("minidl_kernels.cuda").joinpath("csrc", file).read_text("utf-8")
    return re.sub(r'#include "(.+)"', lambda found: _read(found[1]), text)


def source(kernel: Kernel, real: str, index: str) -> str:
    """The text to compile, for the types with these NumPy codes."""
    types = {"Real": C_TYPES[real], "Index": C_TYPES[index], "Offset": f"unsigned {C_TYPES[index]}"}
    head = [*(f"typedef {c} {name};" for name, c in types.items()), macros(WIDTH=kernel.width)]
    return "\n".join([*head, _read("common.cu"), kernel.definitions, _read(f"{kernel.file}.cu")])


class Gpu:
    def __init__(self, cupy: Any) -> None:
        self.cupy = cupy
        self.properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        self.tf32 = uses_tf32() and self.properties["major"] >= 8  # older cards do not have it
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

    def contiguous(self, array: Any, width: int = PACK) -> Any:
        """CuPy ignores the strides of a kernel's argument, and packs must be aligned."""
        if array.flags.c_contiguous and (width == 1 or not array.data.ptr % 16):
            return array
        return self.copy(array, array.dtype)

    def launch_elementwise(
        self, kernel: Kernel, real: np.dtype[Any], count: int, *arguments: Any
    ) -> None:
        """Run a thread for each pack of `count` elements, which is the kernel's first argument."""
        self.launch(
            kernel, real, -(-count // (BLOCK_SIZE * kernel.width)), BLOCK_SIZE, count, *arguments
        )

    def launch(
        self, kernel: Kernel, real: np.dtype[Any], blocks: int, threads: int, *arguments: Any
    ) -> None:
        """An int is passed as Index, a float as Real, and None as a null pointer.

        Views are copied, so an array that the kernel writes to must be contiguous and aligned.
        """
        if not blocks:
            return
        values, max_index = self._convert(arguments, real, index := "i", kernel.width)
        if max_index >= INT64_INDEX_FROM:
            values, _ = self._convert(arguments, real, index := "q", kernel.width)
        key = kernel, real.char, index
        function = self.compiled.get(key) or self._compile(*key)
        function((blocks,), (threads,), values, shared_mem=kernel.shared_bytes)

    def _compile(self, kernel: Kernel, real: str, index: str) -> Any:
        module = self.cupy.RawModule(code=source(kernel, real, index), options=OPTIONS)
        function = self.compiled[kernel, real, index] = module.get_function(kernel.name)
        if kernel.shared_bytes > 48 << 10:  # more has to be asked for
            function.max_dynamic_shared_size_bytes = kernel.shared_bytes
        return function

    def _convert(
        self, arguments: tuple[Any, ...], real: np.dtype[Any], index: str, width: int
    ) -> tuple[tuple[Any, ...], int]:
        """The arguments in the kernel's types, which CuPy does not check, and the largest size."""
        values, max_index, on_device = [], 0, self.cupy.ndarray
        for value in arguments:
            size = 0
            if isinstance(value, on_device):
                size, value = value.size, self.contiguous(value, width)
            elif isinstance(value, Struct):
                size, value = value.max_index, value.argument(index)
            elif isinstance(value, int):  # CuPy passes Python's own as long long
                size, value = value, np.int32(value % 2**31) if index == "i" else value
            elif isinstance(value, float):
                value = real.type(value)
            values.append(value)
            if size > max_index:
                max_index = size
        return tuple(values), max_index
