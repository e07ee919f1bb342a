"""`cupy.RawModule` on the host: g++ builds the CUDA source, and `grid.cpp` runs it."""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.kernels.cuda.device_array import ndarray

HERE = Path(__file__).parent
CHECKS = [
    "-fsanitize=kernel-address,signed-integer-overflow,integer-divide-by-zero",
    "--param=asan-instrumentation-with-call-threshold=0",
]
TYPES = {
    "float": "float32",
    "double": "float64",
    "unsigned char": "uint8",
    "int": "int32",
    "long long int": "int64",
    "long long unsigned int": "uint64",
}


class KernelFault(AssertionError):
    """What would crash a GPU, or silently give a wrong answer on one."""


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="minidl-kernels-")


def _build(code, *options):
    path = Path(_folder().name, hashlib.sha256(code.encode()).hexdigest() + ".so")
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-xc++", "-", "-xnone", *options]
    built = subprocess.run([*command, "-o", path], input=code, text=True, capture_output=True)
    assert built.returncode == 0, built.stderr
    return path


@cache
def _grid():
    path = _build((HERE / "grid.cpp").read_text(), "-O2")
    run = ctypes.PyDLL(path).run_grid  # keeps the GIL, since the grid's state is global
    pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
    run.argtypes = pointer, pointer, unsigned, unsigned, pointer, ctypes.c_size_t
    run.restype = ctypes.c_char_p
    return path, run


@cache
def _library(code):
    exports = [f"EXPORT({name})" for name in re.findall(r"^KERNEL (\w+)", code, re.MULTILINE)]
    text = "\n".join([(HERE / "host.h").read_text(), code, *exports])
    options = ["-O1", "-Wall", "-Werror", "-Wno-unused", "-nostdlib", "-Wl,-Bsymbolic", *CHECKS]
    return ctypes.CDLL(_build(text, *options, _grid()[0]))


class RawModule:
    def __init__(self, *, code, options):
        self.code = code

    def get_function(self, name):
        return RawKernel(self.code, name)


class RawKernel:
    def __init__(self, code, name):
        self.name, self.code, library = name, code, _library(code)
        self.call = ctypes.cast(library[f"call_{name}"], ctypes.c_void_p).value
        describe = library[f"signature_of_{name}"]
        describe.restype = ctypes.c_char_p
        self.parameters = re.search(r"= \{(.*)\}", describe().decode())[1].split(", ")

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        self.expect(0 < blocks < 2**31 and 0 < threads <= 1024, f"a launch of {grid} by {block}")
        self.expect(isinstance(args, tuple) and len(args) == len(self.parameters), "wrong count")
        values = [self.value(*pair) for pair in zip(self.parameters, args)]
        addresses = np.array([value.ctypes.data for value in values], np.uintp)
        arrays = [(p, x.memory) for p, x in zip(self.parameters, args) if isinstance(x, ndarray)]
        writers = [None if "const" in p else np.zeros(x.size, np.uint32) for p, x in arrays]
        buffers = [
            (x.ctypes.data, x.nbytes, x.itemsize, 0 if marks is None else marks.ctypes.data)
            for (_, x), marks in zip(arrays, writers)
        ]
        table = np.array(sorted(buffers, key=lambda row: not row[3]), np.uintp)
        run, first = _grid()[1], table.ctypes.data
        fault = run(self.call, addresses.ctypes.data, blocks, threads, first, len(table))
        self.expect(not fault, fault and fault.decode())

    def value(self, parameter, given):
        """The bytes that CuPy would pass, after the checks that it leaves out."""
        kind = parameter.removeprefix("const ").removesuffix("*")
        if parameter.endswith("*"):
            if given is None:
                return np.zeros(1, np.uintp)
            fits = isinstance(given, ndarray) and given.dtype == TYPES[kind]
            self.expect(fits and given.flags.c_contiguous, f"a wrong array for {parameter}")
            return np.array(given.memory.ctypes.data, np.uintp)
        if kind not in TYPES:
            fits = isinstance(given, np.ndarray) and given.size == 1
            self.expect(fits and given.dtype == _struct(self.code, kind), f"a wrong {kind}")
            return given
        fits = isinstance(given, np.generic | int | float) and np.array(given).dtype == TYPES[kind]
        self.expect(fits, f"{type(given).__name__} for {parameter}")
        return np.array(given)

    def expect(self, condition, otherwise):
        if not condition:
            raise KernelFault(f"{self.name}: {otherwise}")


@cache
def _struct(code, name):
    """The layout of a struct of Index fields."""
    fields = re.findall(r"(\w+)[,;]", re.search(rf"struct {name} \{{(.*?)\}}", code, re.DOTALL)[1])
    index = "int32" if "typedef int Index" in code else "int64"
    return np.dtype([(field, index) for field in fields])
