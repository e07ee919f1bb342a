"""One layer's work: its shape, its cost, and data to run it on."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from minidl_kernels import Array, Pair, Shape, Window

PASSES = ("forward", "input-grad", "weight-grad")
KINDS = ("convolution", "depthwise", "dense")
PLAIN = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}  # a convolution's options


class Arrays(NamedTuple):
    x: Array
    w: Array
    grad: Array  # of the output


class Problem:
    """The kernels check nothing, so a Problem that exists must be safe to run."""

    @property
    def kind(self) -> str:
        raise NotImplementedError

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        """Of the input, the weights and the output."""
        raise NotImplementedError

    def kernel_for(self, pass_name: str) -> str:
        """Which of a rung's three kernels computes that pass of the layer."""
        return pass_name

    @property
    def flops(self) -> int:
        """Of the direct method, in any one pass: a multiplication and an addition per term."""
        _, w_shape, y_shape = self.shapes
        return 2 * math.prod(y_shape) * math.prod(w_shape[:-1])

    @property
    def bytes(self) -> int:
        """The least memory traffic: a pass reads two of the three arrays and writes the third."""
        return 4 * sum(map(math.prod, self.shapes))

    def random_arrays(self, seed: int = 0) -> Arrays:
        """Normal values, so that there are no zeros for a kernel to skip."""
        rng = np.random.default_rng(seed)
        return Arrays(*(rng.standard_normal(shape, np.float32) for shape in self.shapes))


@dataclass(frozen=True)
class Dense(Problem):
    rows: int
    inputs: int
    units: int

    def __post_init__(self) -> None:
        _check_sizes(vars(self))

    def __str__(self) -> str:
        return f"input {self.rows}x{self.inputs}, dense with {self.units} units"

    @property
    def kind(self) -> str:
        return "dense"

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        return (self.rows, self.inputs), (self.inputs, self.units), (self.rows, self.units)


@dataclass(frozen=True)
class Convolution(Problem):
    x_shape: Shape
    filters: int
    size: Pair
    stride: int | Pair = 1
    padding: int | tuple[Pair, Pair] = 0  # ((top, bottom), (left, right))
    dilation: int | Pair = 1
    groups: int = 1
    transposed: bool = False  # the layer runs this convolution backwards: `x_shape` is its output

    @classmethod
    def of(
        cls, x_shape: Shape, filters: int, window: Window, groups: int, transposed: bool = False
    ) -> "Convolution":
        sides = tuple(zip(window.before, window.after))
        geometry = map(_one_if_equal, (window.stride, sides, window.dilation))
        stride, padding, dilation = geometry
        return cls(x_shape, filters, window.size, stride, padding, dilation, groups, transposed)

    def __post_init__(self) -> None:
        if len(self.x_shape) != 4:
            raise ValueError(f"the input is batch, height, width, channels, not {self.x_shape}")
        sizes = {"the input's shape": self.x_shape, "the filter size": self.size}
        _check_sizes(sizes | {"filters": self.filters} | self.options)
        if self.x_shape[3] % self.groups or self.filters % self.groups:
            raise ValueError(
                f"{self.x_shape[3]} channels and {self.filters} filters do not both divide into "
                f"{self.groups} groups"
            )
        if min(self.y_shape) < 1:
            raise ValueError(f"the filters do not fit in the image: {self}")

    def __str__(self) -> str:
        options = {name: value for name, value in self.options.items() if value != PLAIN[name]}
        source, count, sort = self.x_shape, self.filters, "filters"
        if self.kind == "depthwise":
            sort = "depthwise filters"
            del options["groups"]
        if self.transposed:
            source, count, sort = self.y_shape, self.x_shape[3], f"transposed {sort}"
        parts = [f"input {_crossed(source)}", f"{count} {sort} of {_crossed(self.size)}"]
        parts += [f"output {_crossed(self.x_shape)}"] * self.transposed
        return ", ".join(parts + [f"{name} {value}" for name, value in options.items()])

    @property
    def kind(self) -> str:
        return "depthwise" if self.x_shape[3] == self.filters == self.groups > 1 else "convolution"

    @property
    def options(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in PLAIN}

    @property
    def window(self) -> Window:
        before, after = zip(*map(_pair, _pair(self.padding)))
        return Window(self.size, _pair(self.stride), _pair(self.dilation), before, after)

    @property
    def y_shape(self) -> Shape:
        return self.window.output_shape(self.x_shape, self.filters)

    @property
    def shapes(self) -> tuple[Shape, Shape, Shape]:
        w_shape = *self.size, self.x_shape[3] // self.groups, self.filters
        return self.x_shape, w_shape, self.y_shape

    def kernel_for(self, pass_name: str) -> str:
        swapped = {"forward": "input-grad", "input-grad": "forward"} if self.transposed else {}
        return swapped.get(pass_name, pass_name)


def _check_sizes(sizes: dict[str, Any]) -> None:
    for name, values in sizes.items():
        least = int(name != "padding")
        for value in np.array(values, object).flat:
            if not least <= value < 2**31:
                raise ValueError(f"{name} must be from {least} to {2**31 - 1}, not {value}")


def _pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


def _one_if_equal(values: Any) -> Any:
    first, *others = set(np.ravel(values).tolist())
    return values if others else first


def _crossed(lengths: Shape) -> str:
    return "x".join(map(str, lengths))
