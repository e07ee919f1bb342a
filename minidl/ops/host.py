"""Python that belongs to every training step: checking labels, or drawing a random number.

It is an op, though one with no gradient, so that whatever watches the hook knows that it has to
run each time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.core.graph import Op
from minidl.runtime.devices import backend_for
from minidl_kernels import Array, Shape


class HostCall(Op):
    """`function(*arguments)`, with each as a NumPy array. Errors call them `what`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, what: str = "labels") -> None:
        self.function, self.arguments, self.what = function, arguments, what

    def call(self) -> Any:
        return self.function(*map(np.asarray, self.arguments))

    def forward(self) -> Array:
        self.call()
        return np.empty(0)


class FromHost(HostCall):
    """A call that gives an array of a known shape, which goes to a device."""

    output_device: str

    def __init__(
        self, make: Callable[..., Any], shape: Shape, dtype: DTypeLike, device: str, *arguments: Any
    ) -> None:
        super().__init__(make, *arguments)
        self.shape, self.dtype, self.output_device = shape, dtype, device

    def forward(self) -> Array:
        return backend_for(self.output_device).upload(self.call(), self.dtype)
