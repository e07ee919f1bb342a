"""NVIDIA's own compiler accepts every kernel. It needs no GPU to say so."""

import importlib
import importlib.util
from importlib.resources import files

import pytest

from minidl_kernels.cuda import CudaBackend
from minidl_kernels.cuda.runtime import launch
from tests.conftest import require
from tests.kernels.cuda.tour import every_function, tour


@pytest.fixture
def nvrtc():
    require(importlib.util.find_spec("cupy"), "CuPy")
    module = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
    try:
        module.getVersion()
    except (RuntimeError, OSError, ImportError) as error:
        require(False, f"NVRTC ({error})")
    return module


def compile_for(nvrtc, architecture, code):
    program = nvrtc.createProgram(code, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*launch.OPTIONS, "-ftz=true", f"-arch={architecture}"])
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        return b"", nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize(("real", "index"), ["fi", "dq"])
def test_every_kernel_compiles(emulated, nvrtc, architecture, real, index):
    host_kernels = importlib.import_module("tests.kernels.cuda.host_kernels")
    backend = CudaBackend(emulated.xp)
    tour(backend, real)
    backend.gpu.tf32 = architecture != "sm_75"
    for shape in (40, 8), (37, 5):  # on tensor cores, with packs and without
        x = backend.full(shape, 1, real)
        backend.matmul(x, x.T), backend.matmul(x.T, x)
    backend.channel_sums(every_function, backend.full((1, 1), 1, real), 1.0)
    kernels = {kernel for kernel, _, _ in backend.gpu.compiled}
    folder = files("minidl_kernels.cuda") / "csrc"
    sources = [file for file in folder.iterdir() if file.name.endswith(".cu")]
    written = host_kernels.KERNEL.findall("".join(file.read_text() for file in sources))
    assert {kernel.name for kernel in kernels} == set(written)

    built = {launch.source(kernel, real, index): None for kernel in kernels}
    built = {code: compile_for(nvrtc, architecture, code) for code in built}
    for kernel in kernels:
        binary, log = built[launch.source(kernel, real, index)]
        assert f".text.{kernel.name}\0".encode() in binary, log


def test_it_refuses_what_only_a_host_could_run(nvrtc):
    code = 'int twice(int);\nextern "C" __global__ void k(int* x) { *x = std::abs(*x); }'
    binary, log = compile_for(nvrtc, "sm_80", code)
    assert not binary and "error" in log
