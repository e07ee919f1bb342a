"""A rung is one way to compute a layer. Given a problem and its arrays, it gives a call per pass.

Every call does the whole job: it packs the weights as it needs them and allocates its result.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from minidl_kernels import Array, get_backend
from minidl_kernels.lab.problem import PASSES, Arrays, Convolution, Problem
from minidl_kernels.reference.convolution import padding

Calls = dict[str, Callable[[], Any]]
Rung = Callable[[Any, Arrays], Calls]  # raises NotImplementedError for a shape it cannot do


def bind_passes(problem: Convolution, arrays: Arrays, *kernels: Callable[..., Array]) -> Calls:
    """Bind up to three kernels that have the back ends' signatures."""
    (x, w, grad), geometry = arrays, (problem.window, problem.groups)
    operands = (x, w, None), (grad, w, x.shape), (grad, x)
    return {
        name: partial(k, *arguments, *geometry)
        for name, k, arguments in zip(PASSES, kernels, operands)
    }


def products(matmul: Callable[[Any, Any], Any], x: Any, w: Any, grad: Any) -> Calls:
    """A dense layer's three passes are three matrix products."""
    factors = (x, w), (grad, w.T), (x.T, grad)
    return {name: partial(matmul, *pair) for name, pair in zip(PASSES, factors)}


def of_backend(name: str, problem: Problem, arrays: Arrays) -> Calls:
    backend = get_backend(name)
    if not isinstance(problem, Convolution):
        return products(backend.matmul, *arrays)
    kernels = backend.conv2d, backend.conv2d_input_grad, backend.conv2d_weight_grad
    return bind_passes(problem, arrays, *kernels)


def evenly_padded(rung: Rung, problem: Convolution, arrays: Arrays) -> Calls:
    """For a rung that pads all sides alike: where they differ, pad the input before the timing."""
    if isinstance(problem.padding, int):
        return rung(problem, arrays)
    x = np.pad(arrays.x, padding(problem.window))
    calls = rung(replace(problem, x_shape=x.shape, padding=0), arrays._replace(x=x))
    if whole := calls.get("input-grad"):
        (top, left), (_, height, width, _) = problem.window.before, problem.x_shape
        calls["input-grad"] = lambda: whole()[:, top : top + height, left : left + width]
    return calls


def on_host(result: Any) -> Array:
    """A call's result as a NumPy array, from whichever library and device it is in.

    A library with a layout of its own gives a function that converts it, outside the timing.
    """
    result = result() if callable(result) else result
    return result if isinstance(result, np.ndarray) else np.from_dlpack(result, device="cpu")
