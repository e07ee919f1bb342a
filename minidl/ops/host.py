"""Python that belongs to every training step: checking labels, or drawing a random number.

It is an op, though one with no gradient, so that whatever watches the hook knows that it has to
run each time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.core.graph import Op
from minidl.core.tensor import Tensor, apply
from minidl.runtime.devices import backend_for
from minidl_kernels import Array, Shape


class HostCall(Op):
    """`function(*values)`, with each of `reads` as a NumPy array. Its keys are for messages."""

    def __init__(self, function: Callable[..., Any], **reads: Any) -> None:
        self.function, self.reads = function, reads

    def call(self) -> Any:
        return self.function(*map(np.asarray, self.reads.values()))

    def forward(self) -> Array:
        self.call()
        return np.empty(0)


class FromHost(HostCall):
    """A call that gives an array of a known shape, which goes to a device."""

    output_device: str

    def __init__(
        self, make: Callable[..., Any], shape: Shape, dtype: DTypeLike, device: str, **reads: Any
    ) -> None:
        super().__init__(make, **reads)
        self.shape, self.dtype, self.output_device = shape, dtype, device

    def forward(self) -> Array:
        return backend_for(self.output_device).upload(self.call(), self.dtype)


def check_on_host(check: Callable[..., None], **reads: Any) -> Tensor:
    return apply(HostCall(check, **reads))
