"""The ops whose results count as constants: no gradient flows back through them."""

import numpy as np

from minidl.core.graph import Op
from minidl_kernels import Array


class Detach(Op):
    differentiable = False

    def forward(self, x: Array) -> Array:
        return x


class Logical(Op):
    """A comparison, or one of & | ~."""

    differentiable = False

    def __init__(self, function: np.ufunc) -> None:
        self.function = function

    def forward(self, *inputs: Array) -> Array:
        result: Array = self.backend.xp.asarray(self.function(*inputs))
        return result


class ArgMax(Op):
    differentiable = False

    def __init__(self, axis: int | None) -> None:
        self.axis = axis

    def forward(self, x: Array) -> Array:
        result: Array = self.backend.xp.asarray(x.argmax(self.axis))
        return result
