"""The ladders: for each kind of layer, its rungs from naive to fast."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from minidl_kernels import Array, Backend, get_backend
from minidl_kernels.lab import peers
from minidl_kernels.lab.problem import PASSES, Arrays, Convolution, Dense
from minidl_kernels.lab.rung import Calls, Rung, bind_passes, of_backend, products

DEPTHWISE = ("numpy-taps", "numba-taps", "numba-3x3")
FORWARD_ONLY = ("numba-3x3", "onnxruntime")
# They would multiply a matrix of one column for each channel. One im2col rung shows that enough.
NOT_FOR_DEPTHWISE = ("numba-im2col", "implicit-im2col", "winograd", "cuda-im2col")


def naive_loops(problem: Convolution, arrays: Arrays) -> Calls:
    from minidl_kernels.lab import naive

    return bind_passes(problem, arrays, naive.forward, naive.input_grad, naive.weight_grad)


def naive_dense(problem: Dense, arrays: Arrays) -> Calls:
    from minidl_kernels.lab import naive

    return products(naive.matmul, *arrays)


def blas(problem: Dense, arrays: Arrays) -> Calls:
    return products(operator.matmul, *arrays)  # CuPy's is cuBLAS


def explicit_im2col(
    matmul: Callable[..., Array], transforms: Any, problem: Convolution, arrays: Arrays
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


def numba_im2col(problem: Convolution, arrays: Arrays) -> Calls:
    from minidl_kernels.lab import patches

    return explicit_im2col(get_backend("cpu").matmul, patches, problem, arrays)


def with_implicit_im2col(problem: Convolution, arrays: Arrays) -> Calls:
    from minidl_kernels.cpu.products import implicit_im2col

    kernels = implicit_im2col.forward, implicit_im2col.input_grad, implicit_im2col.weight_grad
    return bind_passes(problem, arrays, *kernels)


def with_winograd(problem: Convolution, arrays: Arrays) -> Calls:
    from minidl_kernels.cpu.products import winograd

    if not winograd.supports(
        problem.x_shape, problem.filters, problem.window, problem.groups, arrays.x.dtype
    ):
        raise NotImplementedError("not for this shape")
    return bind_passes(problem, arrays, winograd.forward, winograd.input_grad, winograd.weight_grad)


def depthwise(name: str, problem: Convolution, arrays: Arrays) -> Calls:
    from minidl_kernels.lab import depthwise

    return depthwise.RUNGS[name](problem.window, *arrays)


def rungs(backend: Backend, kind: str = "convolution") -> dict[str, Rung]:
    """Every rung that takes this kind of layer on a device, from the bottom up."""
    ladder: dict[str, Rung]
    on_cpu = backend.device == "cpu"
    if kind == "dense":
        ladder = {"naive": naive_dense, "blas": blas} if on_cpu else {"blas": blas}
    elif on_cpu:
        ladder = {
            "naive": naive_loops,
            "numpy-im2col": partial(of_backend, "reference"),
            "numba-im2col": numba_im2col,
            "implicit-im2col": with_implicit_im2col,
            "winograd": with_winograd,
        }
    else:
        ladder = {"cuda-im2col": partial(explicit_im2col, operator.matmul, backend)}
    if kind == "depthwise" and on_cpu:
        ladder |= {name: partial(depthwise, name) for name in DEPTHWISE}
    ladder |= {backend.device: partial(of_backend, backend.device), "torch": peers.pytorch}
    return ladder | {"onnxruntime": peers.onnx_runtime} if on_cpu else ladder


def usual_rungs(backend: Backend, kind: str) -> dict[str, Rung]:
    """Those that run unless others are asked for."""
    left_out = NOT_FOR_DEPTHWISE if kind == "depthwise" else ()
    return {name: rung for name, rung in rungs(backend, kind).items() if name not in left_out}
