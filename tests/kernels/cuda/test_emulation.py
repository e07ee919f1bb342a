"""The emulation fails where a GPU would, and offers nothing that CuPy lacks."""

import importlib
import inspect

import numpy as np
import pytest

from minidl_kernels.cuda import CudaBackend
from minidl_kernels.cuda.runtime import launch
from tests.kernels.cuda.tour import tour


@pytest.mark.parametrize(
    ("right", "wrong", "report"),
    [
        ("y >= g.height", "y > g.height", "im2col: a load out of bounds"),
        ("if (i >= count)", "if (i > count)", "im2col: a store out of bounds"),
        ("store(columns + i,", "store(columns + i / 8 * 4,", "im2col: a race"),
        ("store(columns + i,", "store((Real*)x,", "im2col: a store to an input"),
        ("load(x + source));", "load(x + source + 1));", "im2col: a misaligned access"),
        ("out.y * g.stride_y", "out.y * (g.stride_y << 29)", "im2col: integer overflow"),
        (
            "(Index count, Real* columns",
            "(long long count, Real* columns",
            "im2col: int32 for long",
        ),
        ("Geometry g, Divisor taps", "Geometry g, Index taps", "im2col: ndarray for int"),
        ("Index top, left;", "Index left, top;", "im2col: a wrong Geometry"),
        ("tap % g.size_x", "tap % g.size_y", "Mismatched elements"),
        ("if (i >= count)", "if (i >= count - WIDTH)", "nan location mismatch"),
        ("< (Offset)height", "<= (Offset)height", "gemm: a load out of bounds"),
        ("row < rows &&", "row <= rows &&", "gemm: a (race|store out of bounds)"),
        ("wait_for_copies();\n        __sync", "__sync", "gemm: shared memory used before"),
        ("__syncthreads();  // this k-tile", "//", "gemm: (a race in shared|shared memory used)"),
        ("(k_tile & 1) *", "(k_tile & 1) * 2 *", "gemm: an access beyond shared memory"),
        ("    Sums<N> sums = {};", "Sums<N> sums = {}; if (thread_y) return;", "barrier that some"),
    ],
)
def test_a_planted_fault_is_caught(emulated, monkeypatch, right, wrong, report):
    source = launch.source
    monkeypatch.setattr(launch, "source", lambda *key: source(*key).replace(right, wrong))
    with pytest.raises(AssertionError, match=report):
        tour(CudaBackend(emulated.xp), "float32")


def test_a_view_must_not_reach_a_kernel(emulated, monkeypatch):
    backend = CudaBackend(emulated.xp)
    monkeypatch.setattr(backend.gpu, "contiguous", lambda array, width: array)
    with pytest.raises(AssertionError, match="a wrong array"):
        backend.log_softmax(backend.full((2, 3), 0, "float32").T)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: np.asarray(x),
        lambda x: x + np.ones(3),
        lambda x: np.ones(3) * x,
        lambda x: np.concatenate([x, np.ones(3)]),
        lambda x: x.__setitem__(..., np.ones(3)),
        lambda x: x.sum(where=True),
        lambda x: x.flags.writeable,
        lambda x: x.ctypes,
        lambda x: np.block([x, x]),
    ],
)
def test_arrays_refuse_what_cupy_refuses(cuda, mistake):
    with pytest.raises((TypeError, ValueError, AttributeError)):
        mistake(cuda.full((3,), 1, "float32"))


def test_what_stands_in_for_cupy_has_its_names_and_parameters(emulated):
    cupy, ours = importlib.import_module("cupy"), emulated.xp
    signature = importlib.import_module("tests.kernels.cuda.device_array").signature
    for name in vars(ours.cuda):
        assert hasattr(cupy.cuda, name)
    for name in vars(ours.cuda.runtime):
        assert hasattr(cupy.cuda.runtime, name)
    functions = ["empty", "array", "asarray", "asnumpy", "from_dlpack"]
    pairs = [(getattr(ours, name), getattr(cupy, name)) for name in functions]
    for mine, theirs in [
        (ours.ndarray, cupy.ndarray),
        (ours.RawModule, cupy.RawModule),
        (ours.cuda.Stream, cupy.cuda.Stream),
        (ours.cuda.Event, cupy.cuda.Event),
    ]:
        names = [name for name in vars(mine) if not name.startswith("_")]
        assert all(hasattr(theirs, name) for name in names)
        methods = [name for name in names if inspect.isfunction(vars(mine)[name])]
        pairs += [(vars(mine)[name], getattr(theirs, name)) for name in methods]
    for mine, theirs in pairs:
        assert set(inspect.signature(mine).parameters) <= set(signature(theirs).parameters), theirs
