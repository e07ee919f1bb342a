"""The ladder: ways to convolve, from naive to fast. Each way is a rung.

A rung takes a problem and its arrays, and gives a call for each pass that it has.

Every call does the whole job: it packs the weights as it needs them and allocates its result.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from minidl_kernels import Array, Backend, get_backend, threads
from minidl_kernels.cuda.runtime.launch import uses_tf32
from minidl_kernels.lab.problem import Arrays, Problem

PASSES = ("forward", "input-grad", "weight-grad")
Calls = dict[str, Callable[[], Any]]
Rung = Callable[[Problem, Arrays], Calls]  # raises NotImplementedError for a shape it cannot do


def bind_passes(problem: Problem, arrays: Arrays, *kernels: Callable[..., Array]) -> Calls:
    """Bind three kernels that have the back ends' signatures."""
    (x, w, grad), geometry = arrays, (problem.window, problem.groups)
    operands = (x, w, None), (grad, w, x.shape), (grad, x)
    return {
        name: partial(k, *arguments, *geometry)
        for name, k, arguments in zip(PASSES, kernels, operands)
    }


def of_backend(name: str, problem: Problem, arrays: Arrays) -> Calls:
    backend = get_backend(name)
    kernels = backend.conv2d, backend.conv2d_input_grad, backend.conv2d_weight_grad
    return bind_passes(problem, arrays, *kernels)


def naive_loops(problem: Problem, arrays: Arrays) -> Calls:
    from minidl_kernels.lab import naive

    return bind_passes(problem, arrays, naive.forward, naive.input_grad, naive.weight_grad)


def explicit_im2col(
    matmul: Callable[..., Array], transforms: Any, problem: Problem, arrays: Arrays
) -> Calls:
    """Write out the im2col matrix and multiply it. `transforms` provides im2col and col2im."""
    window, groups = problem.window, problem.groups
    x, w, grad = arrays
    part_shape = (*x.shape[:3], w.shape[2])

    def parts(array: Array) -> list[Array]:
        return list(np.split(array, groups, axis=-1))

    def matrices(array: Array) -> list[Array]:
        return parts(array.reshape(-1, array.shape[-1]))

    def joined(results: list[Array], like: Array) -> Array:
        result: Array = np.concatenate(results, axis=-1) if groups > 1 else results[0]
        return result.reshape(like.shape)

    def forward() -> Array:
        pairs = zip(parts(x), matrices(w))
        return joined([matmul(transforms.im2col(p, window), f) for p, f in pairs], grad)

    def input_grad() -> Array:
        patches = (matmul(dy, f.T) for dy, f in zip(matrices(grad), matrices(w)))
        return joined([transforms.col2im(columns, part_shape, window) for columns in patches], x)

    def weight_grad() -> Array:
        pairs = zip(parts(x), matrices(grad))
        return joined([matmul(transforms.im2col(p, window).T, dy) for p, dy in pairs], w)

    return dict(zip(PASSES, (forward, input_grad, weight_grad)))


def numba_im2col(problem: Problem, arrays: Arrays) -> Calls:
    from minidl_kernels.lab import patches

    return explicit_im2col(get_backend("cpu").matmul, patches, problem, arrays)


def with_implicit_im2col(problem: Problem, arrays: Arrays) -> Calls:
    from minidl_kernels.cpu.products import implicit_im2col

    kernels = implicit_im2col.forward, implicit_im2col.input_grad, implicit_im2col.weight_grad
    return bind_passes(problem, arrays, *kernels)


def with_winograd(problem: Problem, arrays: Arrays) -> Calls:
    from minidl_kernels.cpu.products import winograd

    if not winograd.supports(
        problem.x_shape, problem.filters, problem.window, problem.groups, arrays.x.dtype
    ):
        raise NotImplementedError("not for this shape")
    return bind_passes(problem, arrays, winograd.forward, winograd.input_grad, winograd.weight_grad)


def pytorch(problem: Problem, arrays: Arrays) -> Calls:
    """PyTorch at its best: channels-last, with as many threads, at the same precision."""
    torch = importlib.import_module("torch")  # optional, so the type checker must not need it
    if not isinstance(arrays.x, np.ndarray) and not torch.cuda.is_available():
        raise NotImplementedError("this PyTorch cannot use the GPU")
    torch.set_num_threads(threads.count())
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = uses_tf32(), True
    x, grad = (torch.from_dlpack(a).permute(0, 3, 1, 2) for a in (arrays.x, arrays.grad))
    w = torch.from_dlpack(arrays.w).permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)
    geometry = [[n, n] for n in (problem.stride, problem.padding, problem.dilation)]

    def gradient(which: int) -> Any:
        output_mask = [which == 0, which == 1, False]
        options = *geometry, False, [0, 0], problem.groups, output_mask
        return torch.ops.aten.convolution_backward(grad, x, w, None, *options)[which]

    def forward() -> Any:
        return torch.conv2d(x, w, None, *geometry, problem.groups)

    return {
        "forward": lambda: forward().permute(0, 2, 3, 1),
        "input-grad": lambda: gradient(0).permute(0, 2, 3, 1),
        "weight-grad": lambda: gradient(1).permute(2, 3, 1, 0),
    }


def rungs(backend: Backend) -> dict[str, Rung]:
    """The ladder for a device, from the bottom up."""
    ladder: dict[str, Rung] = {
        "naive": naive_loops,
        "numpy-im2col": partial(of_backend, "reference"),
        "numba-im2col": numba_im2col,
        "implicit-im2col": with_implicit_im2col,
        "winograd": with_winograd,
    }
    if backend.device != "cpu":
        ladder = {
            "cuda-im2col": partial(explicit_im2col, operator.matmul, backend),  # CuPy's is cuBLAS
            "cuda": partial(of_backend, backend.device),
        }
    return ladder | {"torch": pytorch} if find_spec("torch") else ladder


def custom_rung(target: str, backend: Backend) -> Rung:
    """From "FILE.py:FUNCTION", which is `conv(x, w, *, stride, padding, dilation, groups)`."""
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"name a kernel as FILE.py:FUNCTION, not {target!r}")
    path = Path(file).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        conv = getattr(_import(path.resolve()), name, None)
    except Exception as error:
        raise ValueError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    if not callable(conv):
        raise ValueError(f"{path} has no function {name}")

    def rung(problem: Problem, arrays: Arrays) -> Calls:
        options = {key: vars(problem)[key] for key in ("stride", "padding", "dilation", "groups")}
        # Asking for an array makes a library that defers its work do it, inside the timing.
        return {"forward": lambda: backend.xp.asarray(conv(arrays.x, arrays.w, **options))}

    return rung


def _import(path: Path) -> ModuleType:
    """Run a file as a module that stays importable, as Numba needs to load a cached function."""
    name = path.stem.replace(".", "_")
    while not _is_free(name, path):
        name += "_"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _is_free(name: str, path: Path) -> bool:
    """Whether a module of this name would hide no other, as a file called numpy.py might."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None) == str(path)
    spec = find_spec(name)
    return spec is None or spec.origin == str(path)


def on_host(result: Any) -> Array:
    """A rung's result as a NumPy array, from whichever library and device it is in."""
    return result if isinstance(result, np.ndarray) else np.from_dlpack(result, device="cpu")
