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

BLOCK = 256  # threads
PACK = 4  # values that a thread moves at once, where shapes allow it
OPTIONS = ("--std=c++17",)
C_TYPES = {"f": "float", "d": "double", "B": "unsigned char", "i": "int", "q": "long long"}

# A GPU computes much faster with 32-bit integers, so they are used below this size. It leaves room
# for padding, which may triple a length.
WIDE_FROM = 2**29


class Kernel(NamedTuple):
    file: str
    name: str
    width: int = 1  # of its packs
    definitions: str = ""  # what the file expects its caller to define
    shared: int = 0  # bytes of shared memory


def uses_tf32() -> bool:
    """Whether a product may round its factors to 10 bits. This is CuPy's own switch."""
    return int(os.environ.get("CUPY_TF32", 0)) > 0


def width_for(length: int) -> int:
    """The widest pack that never straddles runs of this length."""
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
        self.card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        self.tf32 = uses_tf32() and self.card["major"] >= 8  # older cards do not have it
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

    def each(self, kernel: Kernel, real: np.dtype[Any], count: int, *arguments: Any) -> None:
        """Run a thread for each pack of `count` elements, which is the kernel's first argument."""
        self.launch(kernel, real, -(-count // (BLOCK * kernel.width)), BLOCK, count, *arguments)

    def launch(
        self, kernel: Kernel, real: np.dtype[Any], blocks: int, threads: int, *arguments: Any
    ) -> None:
        """An int is passed as Index, a float as Real, and None as a null pointer.

        Views are copied, so an array that the kernel writes to must be contiguous and aligned.
        """
        if not blocks:
            return
        values, extent = self._convert(arguments, real, index := "i", kernel.width)
        if extent >= WIDE_FROM:
            values, _ = self._convert(arguments, real, index := "q", kernel.width)
        key = kernel, real.char, index
        function = self.compiled.get(key) or self._compile(*key)
        function((blocks,), (threads,), values, shared_mem=kernel.shared)

    def _compile(self, kernel: Kernel, real: str, index: str) -> Any:
        module = self.cupy.RawModule(code=source(kernel, real, index), options=OPTIONS)
        function = self.compiled[kernel, real, index] = module.get_function(kernel.name)
        if kernel.shared > 48 << 10:  # more has to be asked for
            function.max_dynamic_shared_size_bytes = kernel.shared
        return function

    def _convert(
        self, arguments: tuple[Any, ...], real: np.dtype[Any], index: str, width: int
    ) -> tuple[tuple[Any, ...], int]:
        """The arguments as CuPy must get them, for it checks none; and their largest size."""
        values, extent, on_device = [], 0, self.cupy.ndarray
        for value in arguments:
            size = 0
            if isinstance(value, on_device):
                size, value = value.size, self.contiguous(value, width)
            elif isinstance(value, Struct):
                size, value = value.extent, value.argument(index)
            elif isinstance(value, int):  # CuPy passes Python's own as long long
                size, value = value, np.int32(value % 2**31) if index == "i" else value
            elif isinstance(value, float):
                value = real.type(value)
            values.append(value)
            if size > extent:
                extent = size
        return tuple(values), extent
