"""Arrays seen as the factors of a matrix product. The structs are those of `operands.cu`."""

from typing import NamedTuple

from minidl_kernels.cuda.runtime.launch import width_for
from minidl_kernels.cuda.runtime.structs import Struct, divisor
from minidl_kernels.interface import Shape
from minidl_kernels.window import Window


class Factor(NamedTuple):
    """One group's matrix."""

    rows: int
    columns: int
    pack: int
    struct: Struct
    transposed: bool = False

    @property
    def T(self) -> "Factor":
        return Factor(self.columns, self.rows, self.pack, self.struct, not self.transposed)


def patches(x_shape: Shape, window: Window, groups: int) -> Factor:
    """The im2col matrix of images."""
    _, *positions, _ = window.output_shape(x_shape, 0)
    return _patches(x_shape, positions, window, groups)


def flipped_patches(x_shape: Shape, filters: int, window: Window, groups: int) -> Factor:
    """For each pixel of the input, the outputs that read it, tap by tap. The stride must be 1."""
    (step_y, step_x), (top, left) = window.dilation, window.before
    flipped = Window(window.size, dilation=(-step_y, -step_x), before=(-top, -left))
    return _patches(window.output_shape(x_shape, filters), list(x_shape[1:3]), flipped, groups)


def pixels(count: int, channels: int, groups: int) -> Factor:
    """A plain matrix as a left factor: the patches of a 1x1 window."""
    return patches((count, 1, 1, channels), Window((1, 1)), groups)


def matrix(rows: int, columns: int, groups: int) -> Factor:
    """A plain matrix as a right factor. Each group has its own columns."""
    return _matrix(rows, 1, columns // groups, columns)


def filters_by_channel(w_shape: Shape, groups: int) -> Factor:
    """A row for each input channel, with its weights for every tap and filter."""
    height, width, channels, filters = w_shape
    return _matrix(channels, height * width, filters // groups, filters)


def _matrix(rows: int, runs: int, run: int, row_step: int) -> Factor:
    steps = {"group_step": run, "row_step": row_step, "run_step": rows * row_step}
    struct = Struct(rows=rows, columns=runs * run, **steps, run=divisor(run))
    return Factor(rows, runs * run, width_for(run), struct)


def _patches(shape: Shape, positions: list[int], window: Window, groups: int) -> Factor:
    batch, height, width, channels = shape
    each = channels // groups
    rows, columns = batch * positions[0] * positions[1], window.taps * each
    struct = Struct(
        rows=rows,
        columns=columns,
        group_step=each,
        height=height,
        width=width,
        channels=channels,
        out_height=divisor(positions[0]),
        out_width=divisor(positions[1]),
        size_x=divisor(window.size[1]),
        each=divisor(each),
        stride_y=window.stride[0],
        stride_x=window.stride[1],
        step_y=window.dilation[0],
        step_x=window.dilation[1],
        top=window.before[0],
        left=window.before[1],
    )
    struct.extent = max(struct.extent, 16 * max(height, width, *positions))  # well short of OUTSIDE
    return Factor(rows, columns, width_for(each), struct)
