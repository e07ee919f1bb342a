"""`cupy.RawModule` on the host: g++ builds the CUDA source, and `grid.cpp` runs it."""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.kernels.cuda.device_array import device_addresses, ndarray, queue

HERE = Path(__file__).parent
SHARED = 99 << 10  # bytes for a block, as on a GeForce card
CHECKS = [
    "-fsanitize=kernel-address,signed-integer-overflow,integer-divide-by-zero,alignment",
    "--param=asan-instrumentation-with-call-threshold=0",
]
KERNEL = re.compile(r"^KERNEL (?:__launch_bounds__.*\n)?(\w+)", re.MULTILINE)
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
    path = _build((HERE / "grid.cpp").read_text(), "-O2", "-U_FORTIFY_SOURCE")
    run = ctypes.PyDLL(path).run_grid  # keeps the GIL, since the grid's state is global
    pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
    run.argtypes = pointer, pointer, unsigned, unsigned, ctypes.c_size_t, pointer, ctypes.c_size_t
    run.restype = ctypes.c_char_p
    return path, run


@cache
def _library(code):
    exports = [f"EXPORT({name})" for name in KERNEL.findall(code)]
    text = "\n".join([(HERE / "host.h").read_text(), code, *exports])
    options = ["-O1", "-Wall", "-Werror", "-Wno-unused", "-Wno-unknown-pragmas", *CHECKS]
    options += ["-fno-strict-aliasing", "-nostdlib", "-Wl,-Bsymbolic"]
    return ctypes.CDLL(_build(text, *options, _grid()[0]))


class RawModule:
    def __init__(self, *, code, options):
        self.code = code

    def get_function(self, name):
        return RawKernel(self.code, name)


class RawKernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, code, name):
        self.name, self.code, library = name, code, _library(code)
        self.call = ctypes.cast(library[f"call_{name}"], ctypes.c_void_p).value
        describe = library[f"signature_of_{name}"]
        describe.restype = ctypes.c_char_p
        self.parameters = re.search(r"= \{(.*)\}", describe().decode())[1].split(", ")

    def __call__(self, grid, block, args, *, shared_mem):
        (blocks,), (threads,) = grid, block
        self.expect(0 < blocks < 2**31 and 0 < threads <= 1024, f"a launch of {grid} by {block}")
        limit = min(self.max_dynamic_shared_size_bytes, SHARED)
        self.expect(shared_mem <= limit, f"{shared_mem} bytes of shared memory")
        self.expect(isinstance(args, tuple) and len(args) == len(self.parameters), "wrong count")
        values = [self.value(*pair) for pair in zip(self.parameters, args)]
        arrays = [
            ("const" in p, x) for p, x in zip(self.parameters, args) if isinstance(x, ndarray)
        ]
        for table in (x.base["arrays"][0] for p, x in zip(self.parameters, args) if p == "Table"):
            for *changed, grad in table[table[:, 0] != 0].tolist():
                arrays += [(a == grad, device_addresses[a]) for a in (*changed, grad)]
        memories = [(const, x.memory) for const, x in arrays]
        queue(
            lambda: self.run(values, memories, blocks, threads, shared_mem), [x for _, x in arrays]
        )

    def run(self, values, memories, *sizes):
        addresses = np.array([value.ctypes.data for value in values], np.uintp)
        writers = [None if const else np.zeros(x.size, np.uint32) for const, x in memories]
        buffers = [
            (x.ctypes.data, x.nbytes, x.itemsize, 0 if marks is None else marks.ctypes.data)
            for (_, x), marks in zip(memories, writers)
        ]
        table = np.array(sorted(buffers, key=lambda row: not row[3]), np.uintp)
        fault = _grid()[1](self.call, addresses.ctypes.data, *sizes, table.ctypes.data, len(table))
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
            self.expect(fits and given.base.dtype == _struct(self.code, kind), f"a wrong {kind}")
            return given
        fits = isinstance(given, np.generic | int | float) and np.array(given).dtype == TYPES[kind]
        self.expect(fits, f"{type(given).__name__} for {parameter}")
        return np.array(given)

    def expect(self, condition, otherwise):
        if not condition:
            raise KernelFault(f"{self.name}: {otherwise}")


@cache
def _struct(code, name):
    """The layout of a struct, from the lines that declare its fields."""
    if name == "Index":
        return np.dtype("int32" if "typedef int Index" in code else "int64")
    if name == "Real*":
        return np.dtype(np.uintp)
    numbers = {key: int(n) for key, n in re.findall(r"#define (\w+) (\d+)\n", code)}
    body = re.search(rf"struct {name} \{{\n((?:    [^(]*?;\n)+)", code)[1]
    fields = []
    for kind, names in re.findall(r"(\S+) (.*);", body):
        for field in names.split(", "):
            shape = tuple(eval(length, numbers) for length in re.findall(r"\[(.*?)\]", field))
            fields.append((field.partition("[")[0], _struct(code, kind), shape))
    return np.dtype(fields)
