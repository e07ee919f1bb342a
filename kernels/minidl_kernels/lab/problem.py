"""One convolution: its shape, its cost, and data to run it on."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from minidl_kernels import Array, Pair, Shape, Window


class Arrays(NamedTuple):
    x: Array
    w: Array
    grad: Array  # of the output


@dataclass(frozen=True)
class Problem:
    x_shape: Shape
    filters: int
    size: Pair
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    groups: int = 1

    def __post_init__(self) -> None:
        """The kernels check nothing, so a Problem that exists must be safe to run."""
        if len(self.x_shape) != 4:
            raise ValueError(f"the input is batch, height, width, channels, not {self.x_shape}")
        sizes = {"the input's shape": min(self.x_shape), "the filter size": min(self.size)}
        sizes |= {name: vars(self)[name] for name in ("filters", "stride", "dilation", "groups")}
        for name, value in [*sizes.items(), ("padding", self.padding)]:
            least = int(name != "padding")
            if not least <= value < 2**31:
                raise ValueError(f"{name} must be from {least} to {2**31 - 1}, not {value}")
        if self.x_shape[3] % self.groups or self.filters % self.groups:
            raise ValueError(
                f"{self.x_shape[3]} channels and {self.filters} filters do not both divide into "
                f"{self.groups} groups"
            )
        if min(self.y_shape) < 1:
            raise ValueError(f"the filters do not fit in the image: {self}")

    def __str__(self) -> str:
        plain = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
        options = [
            f"{name} {vars(self)[name]}" for name in plain if vars(self)[name] != plain[name]
        ]
        filters = f"{self.filters} filters of {self.size[0]}x{self.size[1]}"
        return ", ".join([f"input {'x'.join(map(str, self.x_shape))}", filters, *options])

    @property
    def window(self) -> Window:
        margin = self.padding, self.padding
        return Window(self.size, (self.stride,) * 2, (self.dilation,) * 2, margin, margin)

    @property
    def w_shape(self) -> Shape:
        return *self.size, self.x_shape[3] // self.groups, self.filters

    @property
    def y_shape(self) -> Shape:
        return self.window.output_shape(self.x_shape, self.filters)

    @property
    def flops(self) -> int:
        """Of the direct method, in any one pass: a multiplication and an addition per term."""
        return 2 * math.prod(self.y_shape) * math.prod(self.w_shape[:3])

    @property
    def bytes(self) -> int:
        """The least memory traffic: a pass reads two of the three arrays and writes the third."""
        return 4 * sum(map(math.prod, (self.x_shape, self.w_shape, self.y_shape)))

    def random_arrays(self, seed: int = 0) -> Arrays:
        """Normal values, so that there are no zeros for a kernel to skip."""
        rng = np.random.default_rng(seed)
        shapes = self.x_shape, self.w_shape, self.y_shape
        return Arrays(*(rng.standard_normal(shape, np.float32) for shape in shapes))
